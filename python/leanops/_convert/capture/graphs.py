"""The fused graphs of a class's `forward`, which serve its blocks of one size in every model."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Module

from leanops._convert.capture.watched_code import WatchedCode
from leanops._convert.log import Summary
from leanops._torch.capture import Tracer
from leanops._torch.graphs import has_subgraph

NOTHING_TO_FUSE = "leanops has no op for anything in it"
_MOST_GRAPHS = 64
"""For one method, over all models. Past that, the oldest is dropped."""

Call = tuple[Callable[..., Any], Module, tuple[Any, ...], dict[str, Any]]
"""A block's wrapped `forward`, the block, and the arguments."""


class Graph:
    """Captures the call, without running it, or raises."""

    summary: Summary
    is_functional: bool

    def __init__(self, tracer: Tracer, code: WatchedCode, call: Call) -> None:
        self._code = code
        self.trace = tracer.capture(self._fuse, *call)
        self.run = self.trace.run

    def serves(self, call: Call) -> bool:
        """Whether it computes what the stock code would."""
        return self._code.is_unchanged() and self.trace.serves(*call)

    def _fuse(self, module: GraphModule) -> None:
        from leanops._convert import patterns  # Only a program that captures needs them.
        from leanops._convert.patterns.ir.effects import is_functional

        if any(map(has_subgraph, module.graph.nodes)):
            raise NotImplementedError("it calls a checkpoint or an autograd Function")
        self._code.watch_graph(module.graph)
        self.is_functional = is_functional(module.graph)
        self.summary = Summary(*patterns.fuse(module.graph))
        if not self.summary.fused:
            raise NotImplementedError(NOTHING_TO_FUSE)


class Graphs:
    """Newest first."""

    def __init__(self) -> None:
        self.tracer = Tracer()
        self._graphs: tuple[Graph, ...] = ()

    def find(self, call: Call, tried: Graph | None) -> Graph | None:
        """One that serves the call."""
        for graph in self._graphs:
            if graph is not tried and graph.serves(call):
                return graph
        return None

    def add(self, graph: Graph) -> None:
        """Also drops those that can never serve again."""
        self._graphs = (graph, *(each for each in self._graphs if each.trace.is_valid()))[:_MOST_GRAPHS]

    def remove(self, graph: Graph) -> None:
        """One that does not work."""
        self._graphs = tuple(each for each in self._graphs if each is not graph)


def graphs_for(forward: Callable[..., Any], block: Module) -> Graphs:
    """Blocks of other widths get their own. Shared graphs would have symbols for sizes, and take far longer."""
    return _graphs_by_size(weakref.ref(type(block)), tuple(map(_shape_of, block.parameters())))


@functools.lru_cache(maxsize=256)
def _graphs_by_size(_forward: object, _shapes: object) -> Graphs:
    return Graphs()


def _shape_of(parameter: Tensor) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
