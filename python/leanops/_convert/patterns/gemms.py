"""A GEMM with a weight: `Linear`, `Conv1D`'s `addmm`, or `x @ weight`."""

from typing import Any

from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import RESHAPES, call, first, name_of, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import LinearEpilogue
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, is_float, runs_along, same, shape_of
from leanops._torch.graphs import example_of, set_example


def find_gemms(graph: Graph) -> None:
    """Makes a step of each GEMM, which its epilogue can join."""
    for node in named(graph, "linear", "leanops.linear", "addmm", "matmul"):
        x, weight, bias = _operands(node)
        if not (is_float(node) and is_float(x) and is_float(weight) and len(shape_of(weight)) == 2):
            continue
        if bias is not None and not runs_along(bias, node):
            continue
        if name_of(node) in ("addmm", "matmul"):
            weight = _transposed(weight, node)
        # Autocast would only undo this cast.
        if dtype_of(source := effects.before_upcast_at(x, node)) == dtype_of(node):
            x = source
        _without_flattening(LinearEpilogue(x, weight, bias, dtype=dtype_of(node)).replace(node))


def _operands(node: Node) -> tuple[Any, Any, Any]:
    name = name_of(node)
    if name == "linear" or (name == "leanops.linear" and _is_only_a_gemm(node)):
        return first(node), operand(node, 1, "weight"), operand(node, 2, "bias")
    if name == "addmm" and len(node.args) == 3 and not node.kwargs:
        return node.args[1], node.args[2], node.args[0]
    if name == "matmul" and len(node.args) == 2 and not node.kwargs and _is_weight(node.args[1]):
        return node.args[0], node.args[1], None
    return None, None, None


def _is_only_a_gemm(node: Node) -> bool:
    return not node.kwargs and operand(node, 3, "residual") is None and bool(operand(node, 4, "p", 0) == 0)


def _is_weight(node: Any) -> bool:
    while is_cast(node) or _is_transpose(node):
        node = first(node)
    return isinstance(node, Node) and node.op == "placeholder"


def _is_transpose(node: Node) -> bool:
    name = name_of(node)
    if name == "transpose":
        return len(node.args) == 3 and node.args[1:] in ((0, 1), (1, 0), (-1, -2), (-2, -1))
    return name == "t" or (name == "getattr" and node.args[1] == "T")


def _transposed(matrix: Node, before: Node) -> Node:
    if _is_transpose(matrix):
        source: Node = first(matrix)
        return source
    return call(before, "t", matrix, like=example_of(matrix).mT)


def _without_flattening(gemm: Node) -> None:
    """`Conv1D` multiplies a matrix, and gives the result x's shape again."""
    rows, after = first(gemm), only_user(gemm)
    if after is None or name_of(rows) not in RESHAPES or name_of(after) not in RESHAPES:
        return
    x = first(rows)
    if first(after) is not gemm or dtype_of(after) != dtype_of(gemm) or dtype_of(rows) != dtype_of(x):
        return
    is_undone = same(shape_of(x)[-1:], shape_of(rows)[-1:]) and same(shape_of(x)[:-1], shape_of(after)[:-1])
    if is_undone and effects.is_undisturbed(rows, gemm):
        gemm.update_arg(0, x)
        set_example(gemm, example_of(after))
        replace(after, gemm)
