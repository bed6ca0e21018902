"""LayerNorm and RMSNorm over the last dimension, by torch's functions or decomposed."""

import itertools
import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional as F

from leanops._convert.patterns.ir import effects, formulas
from leanops._convert.patterns.ir.nodes import call, first, is_number, name_of, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import Norm
from leanops._convert.patterns.ir.tensors import (
    before_upcast,
    dtype_of,
    is_cast,
    is_contiguous,
    is_float,
    runs_along,
    shape_of,
)
from leanops._torch.graphs import example_of, set_example

_SUMS = {"mean", "sum", "var", "norm"}
_KINDS: dict[str, Any] = {"layer": F.layer_norm, "rms": F.rms_norm}
_MOST_DIMENSIONS = 6


def find_norms(graph: Graph) -> None:
    """Makes one step of each norm, with an upcast before it and a downcast after it."""
    for node in named(graph, "layer_norm", "rms_norm"):
        _take_call(node)
    if any(named(graph, *_SUMS)):
        for x in list(graph.nodes):
            if x.users and is_float(x) and 1 < len(shape_of(x)) <= _MOST_DIMENSIONS:
                _find_decomposed(x)
    for node, _ in Norm.all_in(graph):
        while (user := only_user(node)) and is_cast(user) and first(user) is node:
            if dtype_of(user).itemsize >= dtype_of(node).itemsize or not effects.is_undisturbed(node, user):
                break
            set_example(node, example_of(user))
            replace(user, node)


def _take_call(node: Node) -> None:
    x, shape, weight = first(node), operand(node, 1, "normalized_shape"), operand(node, 2, "weight")
    if not is_float(x) or not isinstance(shape, tuple | list) or len(shape) != 1:
        return
    if name_of(node) == "layer_norm":
        kind, bias, eps = "layer", operand(node, 3, "bias"), operand(node, 4, "eps", 1e-5)
    else:
        kind, bias, eps = "rms", None, operand(node, 3, "eps")
        eps = torch.finfo(torch.promote_types(dtype_of(x), torch.float32)).eps if eps is None else eps
    if not _is_eps(eps) or not all(each is None or runs_along(each, x) for each in (weight, bias)):
        return
    x = effects.before_upcast_at(x, node)
    if kind == "layer" and not is_contiguous(x):  # As torch's result is.
        x = call(node, "contiguous", x, like=node)
        set_example(x, example_of(node).to(dtype_of(first(x))))
    _normalise(node, x, kind, eps, weight, bias)


def _is_eps(eps: Any) -> bool:
    return is_number(eps) and bool(0 <= eps < math.inf)


def _normalise(result: Node, x: Node, kind: str, eps: float, weight: Node | None, bias: Node | None) -> None:
    offset = 0.0
    if weight is not None and effects.is_functional(result.graph):
        weight, offset = _without_offset(before_upcast(weight))
    Norm(x, weight, bias, kind, float(eps), offset).replace(result)


def _without_offset(weight: Node) -> tuple[Node, float]:
    """Gemma stores its weight less one."""
    if name_of(weight) == "add" and len(weight.args) == 2 and not weight.kwargs:
        operands: Any = weight.args
        for stored, offset in (operands, reversed(operands)):
            if is_number(offset) and math.isfinite(offset) and is_float(stored):
                return before_upcast(stored), float(offset)
    return weight, 0.0


def _find_decomposed(x: Node) -> None:
    if not isinstance(width := shape_of(x)[-1], int) or width < 2:
        return
    names = formulas.POINTWISE | _SUMS | {"unsqueeze"}
    for calls in formulas.formulas_of(x, names, lambda node: runs_along(node, x)):
        if not _SUMS.isdisjoint(map(name_of, calls)) and _take_formula(x, calls):
            effects.remove_unused(x.graph)
            return


def _take_formula(x: Node, calls: list[Node]) -> bool:
    inputs = [each for node in calls if not is_cast(node) for each in node.all_input_nodes]
    vectors = list(dict.fromkeys(each for each in inputs if each is not x and each not in calls))
    addends = [each for node in calls if name_of(node) == "add" for each in (*node.args, node.kwargs.get("other"))]
    addends = list(filter(is_number, addends))
    eps: Any = addends[0] if addends else 0.0
    if len(vectors) > 2 or len(addends) > 1 or not _is_eps(eps):
        return False
    width, batch = shape_of(x)[-1], [2] * (len(shape_of(x)) - 1)
    given = {vector: formulas.irregular(width, phase=index + 1) for index, vector in enumerate(vectors)}
    # A term that is tiny shows only in rows that are tiny, or huge.
    trials = [(formulas.irregular(*batch, width) + 0.3) * scale for scale in (1, math.sqrt(eps) or 1, 1e-100, 1e6)]
    try:
        results = [formulas.evaluate(calls, {x: rows, **given}) for rows in trials]
    except (RuntimeError, IndexError):  # A formula for other dimensions need not fit these rows.
        return False
    roles: list[Any] = [*vectors, None, None][:2]
    for (kind, norm), (weight, bias) in itertools.product(_KINDS.items(), (roles, roles[::-1])):
        expected = (norm(rows, [width], eps=eps) * given.get(weight, 1) + given.get(bias, 0) for rows in trials)
        if all(formulas.agree(ours, each, each.abs().max()) for ours, each in zip(results, expected, strict=True)):
            _normalise(calls[-1], x, kind, eps, weight, bias)
            return True
    return False
