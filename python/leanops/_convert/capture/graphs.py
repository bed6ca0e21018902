"""The fused graphs of a class's `forward`, which serve its blocks of one size in every model."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.nn import Module

from leanops._convert.capture.allow_list import Inspector, Refusal
from leanops._convert.capture.blocks import shape_of
from leanops._convert.capture.callees import Callees
from leanops._convert.capture.guards import CodeGuard
from leanops._convert.capture.integration import Call
from leanops._convert.log import Summary
from leanops._convert.padding import skipping
from leanops._torch.call_sites import CallSite, Untraceable
from leanops._torch.capture import Trace, Tracer, Wrapper, reason_for
from leanops._torch.isolation import capture_lock
from leanops._torch.symbols import Symbols

NOTHING_TO_FUSE = "leanops has no op for anything in it"
_MOST_GRAPHS = 64
"""For one class and size, over all models. Past that, the oldest is dropped."""
_MOST_SIZES = 256


class Graph(NamedTuple):
    """A fused graph, with its guards."""

    trace: Trace
    code: CodeGuard
    summary: Summary
    is_functional: bool
    callees: Callees

    def supports(self, call: Call) -> bool:
        """Whether the graph computes what the stock code would."""
        return self.trace.supports(*call) and self.code.holds() and self.callees.hold(call)


class Failure(NamedTuple):
    """Why a capture gave no graph."""

    reason: str
    patched_code: CodeGuard | None = None
    """If the reason is a patch of torch, this holds for as long as that lasts."""


class Fuser(Inspector):
    """Follows one capture, and fuses its graph."""

    summary = Summary((), ())
    is_functional = False

    def __init__(self) -> None:
        super().__init__()
        self.callees = Callees()

    def route(self, site: CallSite, changed: Callable[[], list[object]]) -> Any:
        """Takes a call as `Callees` does."""
        try:
            return self.callees.route(site, changed)
        except Untraceable as error:
            self._refuse(None, str(error))

    def edit(self, graph: fx.Graph, inputs: Sequence[object]) -> Wrapper:
        """Checks the graph, and puts plans in it."""
        # Only a program that captures needs the patterns.
        from leanops._convert import patterns
        from leanops._convert.patterns.ir.effects import is_functional
        from leanops._convert.patterns.ir.opaque import move_hooks_last

        self.check_graph(graph, inputs)
        move_hooks_last(graph)
        self.is_functional = is_functional(graph)
        self.summary, twin = patterns.fuse(graph)
        if not self.summary.fused:
            raise Refusal(NOTHING_TO_FUSE)
        return functools.partial(skipping.entry_of, twin)


class Graphs:
    """The graphs of one class and size, newest first."""

    def __init__(self) -> None:
        self._tracer = Tracer()
        self._graphs: tuple[Graph, ...] = ()

    def find(self, call: Call, tried: Graph | None) -> Graph | None:
        """A graph that supports the call, other than the one that has been tried."""
        for graph in self._graphs:
            if graph is not tried and graph.supports(call):
                return graph
        return None

    def capture(self, call: Call) -> Graph | Failure:
        """Makes and keeps a graph for the call, without running it."""
        with capture_lock():
            graph = self.find(call, None) or self._capture(call)  # Another thread may just have made one.
            if isinstance(graph, Graph):
                valid = (each for each in self._graphs if each is not graph and each.trace.is_valid())
                self._graphs = (graph, *valid)[:_MOST_GRAPHS]
        return graph

    def remove(self, graph: Graph) -> None:
        """Drops a graph that does not work."""
        self._graphs = tuple(each for each in self._graphs if each is not graph)

    def _capture(self, call: Call, fixes_rates: bool = False) -> Graph | Failure:
        fuser, symbols = Fuser(), Symbols((*call[2], *call[3].values()), fixes_rates)
        made = captured(self._tracer, fuser, call, symbols)
        # Dynamo can do less with a symbol.
        if isinstance(made, Failure) and symbols.has_rates and fuser.refusal is None:
            return self._capture(call, fixes_rates=True)
        return made


def captured(tracer: Tracer, fuser: Fuser, call: Call, symbols: Symbols) -> Graph | Failure:
    """Makes a graph for the call, inside the capture lock."""
    try:
        trace, cause = tracer.capture(fuser, *call, symbols=symbols), None
    except Exception as error:
        trace, cause = None, fuser.refusal or reason_for(error)
    code = CodeGuard(fuser.reads)
    if patched := fuser.reads.patched():
        return Failure(f"{patched} has been patched", code)
    if trace is None:
        return Failure(NOTHING_TO_FUSE if cause == NOTHING_TO_FUSE else f"it could not be captured: {cause}")
    graph = Graph(trace, code, fuser.summary, fuser.is_functional, fuser.callees)
    return (
        graph if graph.supports(call) else Failure("its guards do not hold even for the call that they were made for")
    )


_by_class: weakref.WeakKeyDictionary[type, Callable[[object], Graphs]] = weakref.WeakKeyDictionary()


def graphs_for(block: Module) -> Graphs:
    """Blocks of other widths get their own. Shared graphs would have symbols for sizes, and take far longer."""
    by_size = _by_class.get(type(block))
    if by_size is None:
        by_size = _by_class.setdefault(type(block), functools.lru_cache(_MOST_SIZES)(lambda _shapes: Graphs()))
    return by_size(tuple(map(shape_of, block.parameters())))
