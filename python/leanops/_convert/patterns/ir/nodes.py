"""Reads and edits the calls of a captured graph, however their author wrote them."""

import math
import operator
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._torch.graphs import example_of, leanops_name, set_example

RESHAPES = {"view", "reshape", "flatten", "unflatten"}

_HOMES = (torch, F, torch.special, torch.linalg, operator, math)
_ALIASES = {
    **dict.fromkeys(["truediv", "true_divide", "divide"], "div"),
    **dict.fromkeys(["mm", "bmm"], "matmul"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "swapaxes": "transpose",
    "itruediv": "div_",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "linalg_vector_norm": "norm",
    **{f"{name}_": name for name in ("and", "or", "not")},
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow", "mod", "floordiv", "matmul")},
    **{f"i{name}": f"{name}_" for name in ("and", "or", "xor", "lshift", "rshift")},
}


def name_of(node: object) -> str:
    """The one name of a torch function, its method and its operator. It is empty for any other call."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    target = node.target
    if isinstance(target, str):
        return _canonical(target)
    if name := leanops_name(target):
        return f"leanops.{name}"
    name = getattr(target, "__name__", "")
    short = name.removeprefix("special_").removeprefix("linalg_").removeprefix("_")
    is_builtin = isinstance(target, BuiltinFunctionType) and str(target.__module__).startswith("torch")
    is_at_home = any(vars(home).get(each) is target for home in _HOMES for each in (name, short))
    is_known = is_builtin or is_at_home or target is getattr or getattr(Tensor, name, None) is target
    return _canonical(name) if is_known else ""


def _canonical(name: str) -> str:
    name = name[2:-2] if name.startswith("__") else name
    return _ALIASES.get(name, name)


def is_helper(node: Node) -> bool:
    """Whether it calls a function that a pattern put in the graph. Those have no effects."""
    home = str(getattr(node.target, "__module__", ""))
    return home.startswith("leanops._convert.patterns.") and not OpaqueCall.at(node)


def operand(node: Node, position: int | None, name: str, default: Any = None) -> Any:
    """The call's argument, whether it is given by position or by name."""
    if position is not None and position < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, default)


def first(node: Node) -> Any:
    """The tensor that the call works on."""
    return operand(node, 0, "input")


def is_number(value: object) -> bool:
    """Whether the value is a number that the code has as a constant."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_rate(value: object) -> bool:
    """Whether the value is a number, or a node that gives a float. A plan takes either as a probability or a scale."""
    return is_number(value) or (isinstance(value, Node) and isinstance(example_of(value), torch.SymFloat))


def only_user(node: object) -> Node | None:
    """The one node that reads it, if there is just one."""
    return next(iter(node.users)) if isinstance(node, Node) and len(node.users) == 1 else None


def surviving(graph: Graph, is_wanted: Callable[[Node], object]) -> Iterator[Node]:
    """The wanted nodes, as far as they are still in the graph when their turn comes."""
    return (node for node in list(filter(is_wanted, graph.nodes)) if node in set(graph.nodes))


def named(graph: Graph, *names: str) -> Iterator[Node]:
    """The surviving calls of these names."""
    return surviving(graph, lambda node: name_of(node) in names)


def call(before: Node, target: Callable[..., Any] | str, /, *args: Any, like: Any = None, **kwargs: Any) -> Node:
    """Inserts a call of a function or a method, whose result is `like` that of a node, or like a tensor.

    That example must share memory with an operand's if the result may, and only then.
    """
    graph = before.graph
    with graph.inserting_before(before):
        node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    set_example(node, example_of(like) if isinstance(like, Node) else like)
    return node


def replace(old: Node, new: Node) -> None:
    """Has the readers of `old` read `new`."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    if not old.users:
        old.graph.erase_node(old)


def rewrite(old: Node, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Node:
    """Computes the value of `old` by another call."""
    new = call(old, target, *args, like=old, **kwargs)
    replace(old, new)
    return new
