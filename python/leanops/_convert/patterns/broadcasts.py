"""Dynamo takes sizes that were equal in the example to be equal always. In a later call of a trace, some may be 1.

A *probe* runs the graph without data, with some of those sizes at 1. The fused graph must pass each probe that the
stock one passes. Our ops do not broadcast, so a call that fails one gets its operands broadcast. No other call pays.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

import leanops
from leanops._convert.capture.allow_list import Refusal
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import name_of, named, operand
from leanops._convert.patterns.ir.tensors import shape_of
from leanops._torch.graphs import example_of, set_probed_sizes
from leanops._torch.tracers import empty_in_order_of, example_size, formula_of, own_symbol_of, without_data

_Ones = frozenset[Hashable]
"""The symbols that a probe sets to 1."""
_MOST_TIED_SIZES = 10
"""Each subset of them is a probe."""
_ATTENTIONS = ("scaled_dot_product_attention", "leanops.scaled_dot_product_attention")


class Probes:
    """Made from the stock graph. It notes what each size is in them, so that none is read from the wrong tensor."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._results: dict[tuple[Node, object, str], Any] = {}
        self._outputs: dict[_Ones, object] = {}
        if not (probes := dict.fromkeys(_subsets_of_ties(graph))):
            return
        passed = []
        with without_data(graph):
            for ones in (_Ones(), *probes):
                if (values := self._run(ones, self._call)) is not None:
                    passed.append(values)
                    self._outputs[ones] = _shapes(values[graph.output_node()])
        if _Ones() not in self._outputs:
            raise Refusal("it cannot be tried at other sizes")
        for node in graph.nodes:
            if isinstance(example_of(node), torch.SymInt):
                set_probed_sizes(node, tuple(values[node] for values in passed))

    def mend(self) -> None:
        """Has the calls of public ops broadcast where they must. Raises a refusal if that is not enough."""
        with without_data(self._graph):
            for ones, expected in self._outputs.items():
                with contextlib.suppress(_OddRope):
                    values = self._run(ones, self._call_or_mend)
                    if values is None or _shapes(values[self._graph.output_node()]) != expected:
                        raise Refusal("its fused ops would not broadcast as its code does")

    def _run(self, ones: _Ones, call: Callable[[Node, dict[Node, Any]], Any]) -> dict[Node, Any] | None:
        """What each node gives. None if a call fails."""
        values: dict[Node, Any] = {}
        for node in self._graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                values[node] = _input(example_of(node), ones)
            elif node.op == "output":
                values[node] = map_arg(node.args, values.__getitem__)
            else:
                values[node] = call(node, values)
                if isinstance(values[node], Exception):
                    return None
        return values

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        """The result, or the error. Most calls get the same operands in many probes."""
        key = node, node.target, repr([_layouts(values[each]) for each in node.all_input_nodes])
        if key not in self._results:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if effects.writes(node):  # It may reshape a tensor in place that other probes share.
                args = map_aggregate(args, lambda x: x.detach() if isinstance(x, Tensor) else x)
            try:
                self._results[key] = _function_of(node)(*args, **kwargs)
            except Exception as error:
                self._results[key] = error
        return self._results[key]

    def _call_or_mend(self, node: Node, values: dict[Node, Any]) -> Any:
        result = self._call(node, values)
        if not isinstance(result, Exception) or node.target not in _BROADCASTING:
            return result
        if node.target is leanops.rotary:
            cos, sin = (values[operand(node, index, "")] for index in (2, 3))
            if cos.shape != sin.shape or cos.size(-2) == 1:
                raise _OddRope
        node.target = _BROADCASTING[node.target]
        return self._call(node, values)


class _OddRope(Exception):
    """Cos and sin differ in shape, or give all tokens one position. To allow for that would slow every RoPE."""


def _subsets_of_ties(graph: Graph) -> Iterator[_Ones]:
    given = [example_of(node) for node in graph.find_nodes(op="placeholder")]
    sizes = [size for each in given for size in (each.shape if isinstance(each, Tensor) else [each])]
    formulas = {own_symbol_of(size): formula_of(size) for size in sizes if isinstance(size, torch.SymInt)}
    ties = [{each} for each in formulas.values()]
    for node in named(graph, *_ATTENTIONS):  # It broadcasts too, but its guards were left out.
        heads = (operand(node, index, name) for index, name in enumerate(("query", "key", "value")))
        ties.append({formula_of(size) for x in heads for size in shape_of(x)[:-2] if isinstance(size, torch.SymInt)})
    for tie in ties:
        symbols = [symbol for symbol, formula in formulas.items() if formula in tie]
        if len(symbols) > _MOST_TIED_SIZES:
            raise Refusal(f"any of {len(symbols)} sizes of its inputs may broadcast")
        is_computed = not tie <= formulas.keys()  # Such as `batch * length`, which stays when all of these are 1.
        for count in range(1, len(symbols) + is_computed):
            yield from map(frozenset, itertools.combinations(symbols, count))


def _input(example: Any, ones: _Ones) -> Any:
    if isinstance(example, Tensor):
        return empty_in_order_of(example, [_input(size, ones) for size in example.shape])
    if isinstance(example, torch.SymInt):
        return 1 if own_symbol_of(example) in ones else example_size(example)
    return example


def _function_of(node: Node) -> Any:
    if name_of(node) in _ATTENTIONS:  # Only without data would torch's let a mask widen the batch.
        return leanops.scaled_dot_product_attention
    if isinstance(name := node.target, str):
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    return node.target


def _shapes(value: Any) -> object:
    return map_aggregate(value, lambda x: x.shape if isinstance(x, Tensor) else x)


def _layouts(value: Any) -> object:
    return map_aggregate(value, lambda x: (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x)


# The rest runs in the graph. As in the stock code, dropout draws before its result is broadcast.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, p: float, **options: Any) -> Tensor:
    return _add(leanops.linear(x, weight, bias, None, p, **options), residual)


def _bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, p: float, **options: Any) -> Tensor:
    return _add(leanops.bias_dropout_add(x, bias, None, p, **options), residual)


def _add(x: Tensor, residual: Tensor) -> Tensor:
    x, residual = _broadcast(x, residual)
    return leanops.bias_dropout_add(x, None, residual, 0.0)


def _add_norm(x: Tensor, bias: Tensor | None, residual: Tensor, *others: Any, key: Any, **options: Any) -> Any:
    norm_weight, norm_bias, p = others
    if p:
        x, bias = leanops.bias_dropout_add(x, bias, None, p, key=key), None
    x, residual = _broadcast(x, residual)
    return leanops.bias_dropout_add_norm(x, bias, residual, norm_weight, norm_bias, 0.0, **options)


def _gated(gate: Tensor, up: Tensor, p: float, **options: Any) -> Tensor:
    gate, up = _broadcast(gate, up)
    return leanops.gated(gate, up, p, **options)


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Any:
    cos, sin = _broadcast(cos, sin)
    query, key = (_broadcast(x, cos[..., :1])[0] for x in (query, key))
    cos, sin, _ = _broadcast(cos, sin, query[:, :1, :, :1])
    return leanops.rotary(query, key, cos, sin, **options)


_broadcast: Callable[..., tuple[Tensor, ...]] = torch.broadcast_tensors
_BROADCASTING: dict[object, Callable[..., Any]] = {
    leanops.linear: _linear,
    leanops.bias_dropout_add: _bias_dropout_add,
    leanops.bias_dropout_add_norm: _add_norm,
    leanops.gated: _gated,
    leanops.rotary: _rotary,
}
