"""Rotary embeddings (RoPE): `x * cos + rotated(x) * sin`, in either pairing, on whole heads or on their first channels.

Multiplying by complex numbers is RoPE too.
"""

import functools
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from leanops._convert.patterns.ir import effects, formulas, memory, views
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import call, first, name_of, named, replace
from leanops._convert.patterns.ir.steps import Rope
from leanops._convert.patterns.ir.tensors import (
    dtype_of,
    is_cast,
    is_complex,
    is_float,
    is_tensor,
    requires_grad,
    same,
    shape_of,
)
from leanops._ops.rotary import rotary
from leanops._torch.graphs import example_of, set_example

_CALLS = {"mul", "add", "sub", "neg", "getitem", "chunk", "split", "unbind", "cat", "stack", "flatten", "unflatten"}
_CALLS |= {"reshape", "view", "view_as_complex", "view_as_real"}
_PREPARATIONS = {"cat", "cos", "expand", "mul", "repeat", "repeat_interleave", "sin", "view_as_complex"}
_BATCH = (2, 3, 5)


class _CosSin(NamedTuple):
    cos: Node
    sin: Node
    """If it is complex, so is `cos`: the two are one tensor."""
    interleaved: bool
    heads_dim: int
    is_per_pair: bool
    """Whether they have an entry for each pair of channels, rather than for each channel."""


def find_rope(graph: Graph) -> None:
    """Makes one step of a query and a key that share cos and sin."""
    if not any(named(graph, "cat", "stack", "view_as_real")):
        return
    found: dict[_CosSin, list[tuple[Node, Node]]] = defaultdict(list)
    twins: dict[str, Node] = {}
    taken: set[Node] = set()
    for x in list(graph.nodes):
        if x in taken or not is_float(x) or len(shape_of(x)) != 4 or not isinstance(shape_of(x)[-1], int):
            continue
        for calls in formulas.formulas_of(x, _CALLS, functools.partial(_heads_dim, x=x)):
            if cos_sin := _cos_sin_of(x, calls, twins):
                found[cos_sin].append((x, calls[-1]))
                taken.update(calls)
                break
    gradients = StockGradients(graph)
    for cos_sin, rotations in found.items():
        for query, key in zip(rotations[::2], rotations[1::2], strict=False):
            of_query, of_key = ((requires_grad(y), gradients.reached_but_for_cache(y)) for _, y in (query, key))
            _fuse(cos_sin, query, key, is_apart=of_query != of_key)


def _first_twin(factor: Node, twins: dict[str, Node], depth: int = 5) -> Node:
    """A helper that is called for the query and again for the key prepares the same cos and sin twice."""
    is_pure = is_cast(factor) or views.is_view(factor) or name_of(factor) in _PREPARATIONS
    if not (depth and is_pure and (is_float(factor) or is_complex(factor))):
        return factor
    arguments = map_arg((factor.args, factor.kwargs), lambda each: _first_twin(each, twins, depth - 1))
    traits = dtype_of(factor), requires_grad(factor), effects.last_write_before(factor)
    return twins.setdefault(repr((factor.target, arguments, traits)), factor)


def _heads_dim(factor: Node, x: Node) -> int | None:
    """The dimension of x along which cos or sin repeats, if it can be one of x's."""
    if not (is_float(factor) or is_complex(factor)) or len(shape_of(factor)) not in (2, 3, 4):
        return None
    if example_of(factor).device != example_of(x).device:
        return None
    *batch, width = (1, 1, *shape_of(factor))[-4:]
    if (
        not isinstance(width, int)
        or width > shape_of(x)[-1]
        or not (same(batch[:1], [1]) or same(batch[:1], shape_of(x)[:1]))
    ):
        return None
    return next((dim for dim in (1, 2) if same([batch[dim], batch[3 - dim]], [1, shape_of(x)[3 - dim]])), None)


def _cos_sin_of(x: Node, calls: list[Node], twins: dict[str, Node]) -> _CosSin | None:
    inputs = {
        each: None for node in calls for each in formulas.operands_of(node) if each is not x and each not in calls
    }
    if not inputs or not same(shape_of(calls[-1]), shape_of(x)):
        return None
    if not all(effects.is_undisturbed(each, calls[-1]) for each in inputs if name_of(each) == "neg"):
        return None
    sources = {each: _first_twin(first(each) if name_of(each) == "neg" else each, twins) for each in inputs}
    cos_sin = list(dict.fromkeys(sources.values()))
    if [is_complex(each) for each in cos_sin] not in ([False, False], [True]):
        return None
    heads_dim, width = _heads_dim(cos_sin[0], x), shape_of(cos_sin[0])[-1]
    if heads_dim is None or not same(shape_of(cos_sin[0]), shape_of(cos_sin[-1])):
        return None
    if not all(_keeps_to_channels(node, x) for node in calls):
        return None
    heads = formulas.irregular(*_BATCH, shape_of(x)[-1])
    sizes = [1 if dim == heads_dim else size for dim, size in enumerate(_BATCH)]
    trials = [formulas.irregular(*sizes, width, phase=phase) for phase in (1, 2)]
    values = dict(zip(cos_sin, trials if len(cos_sin) == 2 else [torch.complex(*trials)], strict=True))
    given = {each: -values[source] if name_of(each) == "neg" else values[source] for each, source in sources.items()}
    try:
        actual = formulas.evaluate(calls, {x: heads, **given}, len(_BATCH))
    except (RuntimeError, IndexError):  # It names the sizes of the real call.
        return None
    for order, interleaved, per_pair in itertools.product((1, -1)[: len(cos_sin)], (False, True), (False, True)):
        rotated_width = width * (2 if per_pair else 1)
        if rotated_width % 2 == 0 and rotated_width <= heads.size(-1):
            wide = [_for_each_channel(each, interleaved) if per_pair else each for each in trials[::order]]
            query, *by_head = (each.transpose(1, heads_dim) for each in (heads, *wide))
            expected, _ = rotary(query, query, *by_head, interleaved=interleaved)
            if formulas.agree(actual.transpose(1, heads_dim), expected):
                return _CosSin(cos_sin[::order][0], cos_sin[::order][-1], interleaved, heads_dim, per_pair)
    return None


def _keeps_to_channels(node: Node, x: Node) -> bool:
    """A slice of another dimension might leave the trial's small tensor whole, but not a real one."""
    shape = shape_of(node) if is_tensor(node) else shape_of(x)
    return all(isinstance(size, int) for size in shape[3:]) and same(shape[:3], shape_of(x)[:3])


def _fuse(cos_sin: _CosSin, query: tuple[Node, Node], key: tuple[Node, Node], is_apart: bool) -> None:
    """Replaces the RoPE of query and key, each given as its input and its result."""
    inputs, results = zip(query, key, strict=True)
    fences = [user for result in results for user in result.users if memory.is_fence(user)]
    first_reader = min(user for result in (*results, *fences) for user in result.users if user not in fences)
    other_sizes = [[size for dim, size in enumerate(shape_of(x)) if dim != cos_sin.heads_dim] for x in inputs]
    if max(*inputs, cos_sin.cos, cos_sin.sin) >= first_reader or not same(*other_sizes):
        return
    place = min(first_reader, max(*results, *fences, cos_sin.cos, cos_sin.sin).next)
    if not effects.is_undisturbed(min(results), place):
        return
    cos, sin = cos_sin[:2]
    if is_complex(cos):
        cos, sin = (call(place, part, cos, like=part(example_of(cos))) for part in (torch.real, torch.imag))
    if len(shape_of(cos)) == 3 or (len(shape_of(cos)) == 2 and cos_sin.heads_dim == 2):
        index = (None,) * (4 - len(shape_of(cos)))
        cos, sin = (call(place, operator.getitem, each, index, like=example_of(each)[index]) for each in (cos, sin))
    if cos_sin.is_per_pair:
        cos, sin = (
            call(place, _for_each_channel, each, cos_sin.interleaved, like=_for_each_channel(example_of(each), False))
            for each in (cos, sin)
        )
    operands = [*inputs, cos, sin]
    if cos_sin.heads_dim == 2:
        operands = [call(place, "transpose", each, 1, 2, like=example_of(each).transpose(1, 2)) for each in operands]
    rope = Rope(operands[0], operands[1], operands[2], operands[3], cos_sin.interleaved, is_apart=is_apart)
    both = rope.insert(place, like=())
    rotated = []
    for side, (x, result) in enumerate((query, key)):
        new = call(place, operator.getitem, both, side, like=example_of(operands[side]).clone())
        if cos_sin.heads_dim == 2:
            new = call(place, "transpose", new, 1, 2, like=example_of(new).transpose(1, 2))
        rotated.append(
            new if dtype_of(x) == dtype_of(result) else call(place, "to", new, dtype_of(result), like=result)
        )
    for result, new in zip(results, rotated, strict=True):
        set_example(new, example_of(result))
        replace(result, new)
    for fence in fences:
        place.prepend(fence)


def _for_each_channel(factor: Tensor, interleaved: bool) -> Tensor:
    return factor.repeat_interleave(2, -1) if interleaved else torch.cat([factor, factor], -1)
