"""What a node of a captured graph computes, however its author spelled the call."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from leanops._torch.graphs import example_of, is_always, leanops_name, set_example

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
RESHAPES = {"view", "reshape", "flatten", "unflatten"}

_HOMES = (torch, F, torch.special, torch.linalg, operator, math)
_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "linalg_vector_norm": "norm",
    "mm": "matmul",
    "bmm": "matmul",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "and_": "and",
    "or_": "or",
    "not_": "not",
    **{f"i{name}": f"{name}_" for name in ("pow", "mod", "floordiv", "and", "or", "xor", "matmul", "lshift", "rshift")},
}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double"}


def name_of(node: object) -> str:
    """One name for a function of torch's, its method and its operator. Empty for what is not known."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    target = node.target
    if isinstance(target, str):
        return _plain(target)
    if name := leanops_name(target):
        return f"leanops.{name}"
    name = getattr(target, "__name__", "")
    short = name.removeprefix("special_").removeprefix("linalg_").removeprefix("_")
    is_builtin = isinstance(target, BuiltinFunctionType) and str(target.__module__).startswith("torch")
    if (
        is_builtin
        or getattr(Tensor, name, None) is target
        or target is getattr
        or any(vars(home).get(each) is target for home in _HOMES for each in (name, short))
    ):
        return _plain(name)
    return ""


def _plain(name: str) -> str:
    name = name[2:-2] if name.startswith("__") else name
    return _ALIASES.get(name, name)


def is_helper(node: Node) -> bool:
    """Whether it calls a function that a pattern put in the graph. Those have no effects."""
    return str(getattr(node.target, "__module__", "")).startswith("leanops._convert.patterns.")


def operand(node: Node, position: int | None, name: str, default: Any = None) -> Any:
    """An argument, given by position or by name."""
    if position is not None and position < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, default)


def first(node: Node) -> Any:
    """The tensor that the call works on."""
    return operand(node, 0, "input")


def is_tensor(node: object) -> bool:
    """Whether it is a node that gives one tensor."""
    return isinstance(node, Node) and isinstance(example_of(node), Tensor)


def is_float(node: object) -> bool:
    """Whether it gives a tensor that our kernels take."""
    if not isinstance(node, Node) or not isinstance(value := example_of(node), Tensor):
        return False
    return value.dtype in FLOATS and value.layout == torch.strided and (value.is_cpu or value.is_cuda)


def is_complex(node: object) -> bool:
    """Whether it gives one tensor, of complex numbers."""
    return isinstance(node, Node) and is_tensor(node) and dtype_of(node).is_complex


def is_number(value: object) -> bool:
    """Whether it is a constant of the code."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def dtype_of(node: Node) -> torch.dtype:
    """That of the stock code."""
    dtype: torch.dtype = example_of(node).dtype
    return dtype


def requires_grad(node: object) -> bool:
    """Whether it gives a tensor that requires a gradient in the stock code."""
    return isinstance(node, Node) and is_tensor(node) and bool(example_of(node).requires_grad)


def shape_of(node: Node) -> Any:
    """Its sizes may be symbols, so compare them with `same`."""
    return example_of(node).shape


def same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether they are equal for every input that the graph serves."""
    return len(sizes) == len(others) and all(is_always(a == b) for a, b in zip(sizes, others, strict=True))


def is_contiguous(node: Node, order: Sequence[int] | None = None) -> bool:
    """In the stock code, for every input that the graph serves. The dimensions may be taken in another order."""
    value, step = example_of(node).permute(order) if order else example_of(node), 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (same([size], [1]) or same([stride], [step])):
            return False
        step *= size
    return True


def runs_along(vector: object, x: Node) -> bool:
    """Whether it has one entry for each index of x's last dimension."""
    if not isinstance(vector, Node) or not is_float(vector) or example_of(vector).device != example_of(x).device:
        return False
    return same(shape_of(vector), shape_of(x)[-1:]) and len(shape_of(x)) > 0


def is_cast(node: object) -> bool:
    """Whether it changes a floating dtype, and nothing else."""
    if not isinstance(node, Node) or name_of(node) not in _CASTS or not (is_float(node) and is_float(first(node))):
        return False
    is_plain = node.kwargs.keys() <= {"dtype", "device", "non_blocking"} and len(node.args) <= 3
    is_plain = is_plain and not any(isinstance(each, bool) for each in node.args)
    return is_plain and example_of(node).device == example_of(first(node)).device


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether a cast to this floating dtype from the other rounds nothing."""
    return torch.promote_types(dtype, other) == dtype


def before_widening(node: Node) -> Node:
    """The tensor that it is an exact float32 copy of, or else itself."""
    is_exact = is_cast(node) and dtype_of(node) == torch.float32 and dtype_of(first(node)).itemsize == 2
    source: Node = first(node) if is_exact else node
    return source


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
