"""ReLU, GELU and SiLU, by torch's functions or decomposed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from leanops._convert.patterns.ir import effects, formulas
from leanops._convert.patterns.ir.nodes import first, name_of, named, operand
from leanops._convert.patterns.ir.steps import LinearEpilogue
from leanops._convert.patterns.ir.tensors import dtype_of, holds, is_float, shape_of

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_CURVES = {"tanh", "erf", "erfc", "sigmoid", "exp"}


def find_activations(graph: Graph) -> None:
    """Makes an epilogue of each activation."""
    for node in named(graph, "relu", "gelu", "silu"):
        if _has_rows(first(node)) and not effects.writes(node):
            by_tanh = name_of(node) == "gelu" and operand(node, 1, "approximate") == "tanh"
            LinearEpilogue(first(node), activation="gelu_tanh" if by_tanh else name_of(node)).replace(node)
    if any(named(graph, *_CURVES)):
        for x in list(graph.nodes):
            if x.users and _has_rows(x):
                _find_decomposed(x)


def _has_rows(x: Node) -> bool:
    return is_float(x) and len(shape_of(x)) > 0


def _find_decomposed(x: Node) -> None:
    # A term that is tiny shows only at points that are tiny, or huge.
    points = [*(0.36 * index - 7.1 for index in range(41)), 0, 1e-20, -1e-20, 40, -40, 1e4]
    inputs = torch.tensor(points, dtype=torch.float64, device="cpu")
    for calls in formulas.formulas_of(x, formulas.POINTWISE, lambda _: False):
        if _CURVES.isdisjoint(map(name_of, calls)) or not holds(dtype_of(calls[-1]), dtype_of(x)):
            continue
        actual = formulas.evaluate(calls, {x: inputs})
        for name, function in _FUNCTIONS.items():
            if formulas.agree(actual, function(inputs), inputs.abs().clamp(max=1)):
                LinearEpilogue(x, activation=name).replace(calls[-1])
                effects.remove_unused(x.graph)
                return
