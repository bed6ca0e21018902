"""Tells what a run of arithmetic computes by evaluating it, so that its spelling does not matter.

Only analytic functions are followed. Two formulas made of those that agree at many points agree everywhere, which a
clamp or a comparison would spoil. Casts are passed over, unless they round to a dtype that neither the input nor the
result has.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import first, name_of
from leanops._convert.patterns.ir.tensors import dtype_of, holds, is_cast, is_complex, is_float, shape_of
from leanops._torch.graphs import example_of

POINTWISE = {
    *("add", "sub", "mul", "div", "pow", "neg", "square", "sqrt", "rsqrt", "reciprocal"),
    *("tanh", "erf", "erfc", "sigmoid", "exp"),
}
_SIZED = ("reshape", "view")
_TOLERANCE = 2e-7
"""Admits a constant with eight digits, and none that float32 could tell from the right one."""


def formulas_of(x: Node, names: set[str], is_parameter: Callable[[Node], object]) -> Iterator[list[Node]]:
    """Each set of calls that makes one tensor from x and parameters alone, longest first.

    The last call gives that tensor. No other is read from outside, and nothing is written among them.
    """
    found: list[Node] = []
    node = x.next
    while node.op != "output":
        if (name_of(node) in names and "rounding_mode" not in node.kwargs) or is_cast(node):
            inputs = operands_of(node)
            outside = [each for each in inputs if each is not x and each not in found]
            if _holds_floats(node) and len(outside) < len(inputs) and all(map(is_parameter, outside)):
                found.append(node)
        node = node.next
    for end in reversed(found):
        calls = _needed_for(end, found)
        is_closed = all(user in calls for each in calls[:-1] for user in each.users)
        if is_closed and is_float(end) and _rounds_as_usual(x, calls) and effects.is_undisturbed(calls[0], end):
            yield calls


def _rounds_as_usual(x: Node, calls: list[Node]) -> bool:
    """Whether the calls work in x's dtype or in float32, and round to no other but the result's."""
    end, floats = calls[-1], [each for each in calls if is_float(each)]
    upcasts = [each for each in floats if is_cast(each) and holds(dtype_of(each), dtype_of(first(each)))]
    if any(each is end or (first(each) in calls and is_cast(first(each))) for each in upcasts):
        return False
    may_round = dtype_of(end).itemsize < dtype_of(x).itemsize
    return all(
        dtype_of(each) in (dtype_of(x), torch.float32)
        or (may_round and dtype_of(each) == dtype_of(end) and first(each) is not x)
        for each in floats
    )


def operands_of(node: Node) -> list[Node]:
    """The operands whose values the call reads."""
    return node.all_input_nodes[:1] if is_cast(node) or name_of(node) in _SIZED else node.all_input_nodes


def _holds_floats(node: Node) -> bool:
    return is_float(node) or is_complex(node) or isinstance(example_of(node), tuple | list)


def _needed_for(end: Node, found: list[Node]) -> list[Node]:
    needed = {end}
    for node in reversed(found):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in found if node in needed]


def evaluate(calls: list[Node], given: dict[Node, Tensor], batch_rank: int = 0) -> Tensor:
    """The last call's value, from float64 values of the inputs. A reshape must keep the first `batch_rank` sizes."""
    values = dict(given)
    for node in calls:
        if is_cast(node):
            values[node] = values[first(node)]
            continue
        if name_of(node) in _SIZED:
            value = values[first(node)]
            values[node] = value.reshape(*value.shape[:batch_rank], *shape_of(node)[batch_rank:])
            continue
        args, kwargs = map_arg(node.args, values.__getitem__), dict(map_arg(node.kwargs, values.__getitem__))
        kwargs.pop("dtype", None)
        function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        values[node] = function(*args, **kwargs)
    return values[calls[-1]]


def agree(actual: Tensor, expected: Tensor, scale: Tensor | float = 1) -> bool:
    """Whether they are equal to the digits that people write. `scale` is the size of the terms that may cancel."""
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= _TOLERANCE * (expected.abs() + scale)).all())


def irregular(*shape: int, phase: float = 0) -> Tensor:
    """Numbers in [-1, 1] with no pattern, made without a generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device="cpu")
    return (steps.square() * 0.7 + steps * 1.3 + phase + 0.4).sin().view(shape)
