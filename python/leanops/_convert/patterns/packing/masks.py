"""Makes the small graph that gives a block's masks before the block runs, from as few of its inputs as will do."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, map_arg

from leanops._convert.padding.packings import Masks
from leanops._convert.patterns import mask_copies
from leanops._convert.patterns.ir import effects, memory
from leanops._convert.patterns.ir.nodes import call, first, is_number, name_of
from leanops._convert.patterns.ir.steps import Step
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, is_float, is_tensor, requires_grad, same, shape_of
from leanops._convert.patterns.planning import size_from_inputs
from leanops._torch.graphs import example_of

_HIDDEN = -9000
"""As in `ops/packing/packing.cpp`."""


class MaskReader:
    """What it cannot get at, it leaves out. That can only make more positions real."""

    def __init__(self, graph: Graph, tokens: Collection[Node]) -> None:
        edited = {each for node in graph.nodes for x in memory.edited_by(node) for each in memory.storages_of(x)}
        self._calls: dict[Node, tuple[Any, ...]] = {}
        """Each node that can be computed first, as it is before the graph is rewritten."""
        self._sizes: dict[Node, Any] = {}
        for node in graph.nodes:
            example = example_of(node)
            if isinstance(example, torch.SymInt) and (size := size_from_inputs(graph, example)) not in (None, node):
                self._sizes[node] = size
            elif not (node in tokens or isinstance(example, nn.Parameter) or edited & memory.storages_of(node)):
                is_pure = not (Step.at(node) or effects.writes(node) or effects.draws(node))
                if is_pure and all(map(self._has, node.all_input_nodes)):
                    self._calls[node] = node.op, node.target, node.args, node.kwargs

    def masks_of(self, attention: Node, x: Node) -> Masks:
        """x is the block's input."""
        step: Any = Step.at(attention)
        if step.masking.fill is not None and step.masking.fill > _HIDDEN:  # Such a score still has a weight.
            return Masks()
        (mask, mask_fills, is_mask_cut), (padding, _, is_padding_cut) = map(self._source, (step.mask, step.padding))
        is_shared = mask is not None and not same(shape_of(mask)[-4:-3], shape_of(x)[:1])
        if padding and is_float(mask) and (is_shared or requires_grad(mask)):
            mask, is_mask_cut = None, True  # It is a bias, and would only make the reading large.
        is_known = not isinstance(step.is_causal, Node) or self._has(step.is_causal)
        has_fill = mask_fills or step.masking.fill is not None
        is_partial = is_mask_cut or is_padding_cut or not is_known
        return Masks(mask, padding, is_known and step.is_causal, has_fill, is_partial=is_partial)

    def finish(self, masks: Sequence[Sequence[Masks]]) -> tuple[list[tuple[Node, bool]], Graph, str]:
        """The inputs that the small graph takes, each with whether it is a tensor; that graph; and its code."""
        graph, copies, sources = Graph(), dict[Node, Any](), []

        def copied(node: Node) -> Any:
            if node in self._sizes:
                return map_arg(self._sizes[node], copied)
            if node not in copies and node.op == "placeholder":
                sources.append((node, is_tensor(node)))
                copies[node] = graph.placeholder(f"source{len(sources)}")
            elif node not in copies:
                op, target, *arguments = self._calls[node]
                copies[node] = graph.create_node(op, target, *map_arg(arguments, copied))
            return copies[node]

        graph.output(map_arg([list(map(tuple, each)) for each in masks], copied))  # Its code cannot name `Masks`.
        return sources, graph, graph.python_code("self").src

    def _has(self, node: Node) -> bool:
        return node in self._calls or node in self._sizes

    def _source(self, mask: Any) -> tuple[Node | None, bool, bool]:
        """What hides the same keys or fewer, whether that has a finite fill, and whether a bias was left out."""
        if mask is None:
            return None, False, False
        name = name_of(mask)
        is_copy = mask.target is mask_copies.shared_copy or memory.is_fence(mask) or name in ("clone", "contiguous")
        if is_copy or is_cast(mask):
            return self._source(first(mask))
        if name == "where" and mask.op == "call_function" and len(mask.args) == 3:
            seen, bias, fill = mask.args
            if is_number(fill) and fill <= _HIDDEN and dtype_of(seen) == torch.bool and is_tensor(bias):
                return self._source(seen)[0], fill > -math.inf, True
        if self._has(mask):
            return mask, False, False
        if name == "masked_fill" and len(mask.args) == 3 and is_float(mask):
            _, hidden, fill = mask.args
            if is_number(fill) and fill <= _HIDDEN and self._has(hidden):
                seen = call(mask, "logical_not", hidden, like=~example_of(hidden))
                self._calls[seen] = seen.op, seen.target, seen.args, seen.kwargs
                return seen, fill > -math.inf, True
        if name == "add" and not mask.kwargs:
            sides = (self._source(each) for each in mask.args if is_float(each))
            return next(((side, fills, True) for side, fills, _ in sides if side), (None, False, True))
        return None, False, True
