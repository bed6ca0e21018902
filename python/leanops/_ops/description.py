"""The terms in which an op describes itself.

An op does its *work* over the elements of its first operand. Every other tensor has a role in that work, under the
name that it has in the schemas: of the public op, of the private `_<name>` and of `_<name>_backward`. The last returns
one gradient for each of its arguments `<operand>_dtype` that is not None. Without such arguments it returns the first
reference operand's.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from leanops._ops.front import ops

Arguments = Mapping[str, Any]
"""A call's arguments, by name."""
ShapeOf = Callable[[Arguments], Sequence[int]]


class Elements:
    """Has the work's shape, but perhaps for its `whole` dimensions, and for a length that the op leaves free."""


class Broadcast:
    """Runs along the work's last dimensions. Where it is shorter, each of its entries covers a group of the work's."""


class Vector(NamedTuple):
    """1-D, along the work's last dimension, or the one in the argument named `along`. Its gradient sums the others."""

    along: str | None = None

    def dim(self, arguments: Arguments) -> int:
        """The dimension that it runs along in this call."""
        return -1 if self.along is None else int(arguments[self.along])


class Matrix:
    """Multiplies the work along its last dimension, which takes on another length."""


class Key(NamedTuple):
    """The key of a mask, which the argument `index_map` places. The mask has the work's shape, or `mask_shape`."""

    mask_shape: ShapeOf | None = None


class Local:
    """Goes from forward to backward, as each rank made it. Backward must then repeat forward's split."""


class Dims:
    """No tensor, but a list of the work's dimensions."""


class Result(NamedTuple):
    """Has the shape and layout of the operand named `like`.

    If `shape` gives another shape, it is row-major, and its last dimensions run along the work's last.
    """

    like: str | None = None
    shape: ShapeOf | None = None


Role = Elements | Broadcast | Vector | Matrix | Key | Local | Dims


@dataclass(frozen=True, eq=False)
class Op:
    """All that the rules for DTensors, nested tensors and torch's tools know of an op."""

    function: Callable[..., object]
    roles: Mapping[str, Role] = field(default_factory=dict)
    references: Sequence[str] = ()
    """The reference operands, whose shards the work follows, best first. A gradient is laid out like its operand, if
    backward gets that, and else like the first reference operand that it gets."""
    whole: Sequence[int] = ()
    """The dimensions of the work that cannot be divided."""
    results: Sequence[Result | Local] = ()
    """Those of the private op."""
    row_major_gradients: bool = False
    gradient_names: Mapping[str, str] = field(default_factory=dict)
    """The operand for each `<name>_dtype` that does not name it."""
    drops_if: Sequence[str] = ()
    """The public arguments that must all be true, or above zero, for it to drop."""
    flops: Mapping[str, Callable[[Arguments], int]] = field(default_factory=dict)
    """For each private op with matmuls, their FLOPs. The formula gets shapes in place of tensors."""
    more_private_ops: Sequence[str] = ()
    dtensor_refusal: str | None = None
    takes_strided_nested: bool = False

    @property
    def name(self) -> str:
        """In `leanops` and in `torch.ops.leanops`."""
        return self.function.__name__

    @property
    def is_in_place(self) -> bool:
        """Whether it writes to its first operand. Without the underscore, its name is that of a form that does not."""
        return self.name.endswith("_")

    @property
    def keeps_shape(self) -> bool:
        """Whether its public results have the work's rows, or sum them all, so that it can run on jagged values."""
        return bool(self.results) and all(isinstance(each, Local) or each.shape is None for each in self.results)

    @property
    def private_ops(self) -> list[str]:
        """Their names in `torch.ops.leanops`."""
        usual = f"_{self.name}", f"_{self.name}_backward"
        return [*(name for name in usual if hasattr(ops, name)), *self.more_private_ops]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Every argument of the public op, in order, with its default or `inspect.Parameter.empty`."""
        return {name: each.default for name, each in inspect.signature(self.function).parameters.items()}
