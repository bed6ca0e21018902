"""Runs an op on a jagged nested tensor as the same op on its `values()`, whose mask it therefore gets."""

import functools
from typing import Any

import torch
from torch import Tensor

from leanops._ops import OPS
from leanops._ops.description import Dims, Elements, Op, Vector
from leanops._ops.front import ops
from leanops._torch import jagged

_WINDOW = "global_size", "global_offset"


def register(library: torch.library.Library) -> None:
    """Adds a kernel for nested tensors to each op that can take them."""
    for description in OPS:
        if description.keeps_shape:
            library.impl(
                description.name, functools.partial(_kernel, description), "CompositeImplicitAutogradNestedTensor"
            )


def _kernel(description: Op, /, *args: Any, **kwargs: object) -> object:
    given = dict(zip(description.defaults, args, strict=False)) | kwargs
    if not description.is_in_place:
        return _Call(description, given).run()
    # Autograd cannot follow a write to a nested tensor whose `values()` it has recorded.
    x = args[0]
    source = x.clone() if x.requires_grad else x
    y = _Call(description, given | {next(iter(given)): source}).run()
    return x if y is source else x.copy_(y)


class _Call:
    """One call, out of place, whose first operand is x: translates arguments to `values()`, and results back."""

    def __init__(self, description: Op, given: dict[str, Any]) -> None:
        self._description, self._given = description, given
        self._op = getattr(ops, description.name.removesuffix("_")).default
        self._prefix = f"leanops.{description.name}:"
        self._name, self._x = next(iter(given.items()))

    def run(self) -> object:
        roles = self._description.roles
        may_nest = [name for name in self._description.defaults if isinstance(roles.get(name), Elements)]
        for name, argument in self._given.items():
            if isinstance(argument, Tensor) and argument.is_nested and name not in may_nest:
                raise TypeError(f"{self._prefix} only {' and '.join(may_nest)} may be nested, but {name} is")
        if self._description.takes_strided_nested and self._x.is_nested and self._x.layout == torch.strided:
            return self._run_strided()
        self._check_jagged()
        dense = self._dense_arguments()
        results = self._op(**dense)
        if results is dense[self._name]:
            return self._x
        return self._nested(results) if isinstance(results, Tensor) else tuple(map(self._nested, results))

    def _run_strided(self) -> object:
        """The parts may differ in every dimension, so the op sees them flat."""
        self._refuse(*_WINDOW, *(name for name, role in self._description.roles.items() if isinstance(role, Dims)))
        parts = self._x.unbind()
        flat = torch.cat([part.flatten() for part in parts])
        result = self._op(**self._given | {self._name: flat})
        if result is flat:
            return self._x
        pieces = result.split([part.numel() for part in parts])
        return torch.nested.as_nested_tensor([piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)])

    def _refuse(self, *names: str) -> None:
        for name in names:
            if self._given.get(name):
                raise ValueError(f"{self._prefix} a nested {self._name} has no {name}, but got {self._given[name]}")

    def _check_jagged(self) -> None:
        x, name = self._x, self._name
        if x.layout != torch.jagged:
            raise TypeError(f"{self._prefix} with nested tensors, {name} must be jagged, but its layout is {x.layout}")
        if x.lengths() is not None:
            raise ValueError(f"{self._prefix} {name} must have no holes, but it has lengths; call {name}.contiguous()")
        self._refuse(*_WINDOW)
        for dim in self._description.whole:
            self._dim("the dim that it works along", dim)

    def _dense_arguments(self) -> dict[str, Any]:
        arguments = self._description.defaults | self._given
        dense = dict(self._given)
        for name, argument in self._given.items():
            role = None if argument is None else self._description.roles.get(name)
            if isinstance(role, Elements):
                dense[name] = self._values_of(name, argument)
            elif isinstance(role, Dims):
                dense[name] = [self._dim(f"each of {name}", dim) for dim in argument]
            elif isinstance(role, Vector):
                dim = self._dim(role.along or f"the dim of {name}", role.dim(arguments))
                dense |= {role.along: dim} if role.along else {}
        return dense

    def _dim(self, name: str, dim: int) -> int:
        """The dimension of the values that is x's `dim`."""
        rank = self._x.dim()
        if not -rank <= dim < rank or dim % rank in (0, jagged.ragged_dim_of(self._x)):
            raise ValueError(
                f"{self._prefix} {name} must be a regular dimension of the jagged {self._name} {list(self._x.shape)}, "
                f"neither the batch nor the ragged one, but got {dim}"
            )
        return int(dim % rank - 1)

    @staticmethod
    def _rows(tensor: Tensor) -> tuple[int, int]:
        """The ragged dimension, and its size, which stands for the offsets. The op checks the other sizes itself."""
        dim = jagged.ragged_dim_of(tensor)
        return dim, tensor.size(dim)

    def _values_of(self, name: str, tensor: Tensor) -> Tensor:
        if tensor is not self._x and (tensor.layout != torch.jagged or self._rows(tensor) != self._rows(self._x)):
            raise ValueError(
                f"{self._prefix} {name} must be jagged with {self._name}'s own offsets, as in {list(self._x.shape)}, "
                f"but got {'another nested tensor' if tensor.is_nested else list(tensor.shape)}"
            )
        # In inference mode, `values()` fails on a tensor that was made outside it.
        values: Tensor = jagged.values_of(tensor) if torch.is_inference_mode_enabled() else tensor.values()
        return values

    def _nested(self, values: Tensor) -> Tensor:
        if values.dim() == 0:  # A sum over all rows.
            return values
        # Not torch.nested.nested_tensor_from_jagged, which refuses to be traced.
        x = self._x
        nested: Tensor = jagged.view(
            values, x.offsets(), None, jagged.ragged_dim_of(x), jagged.min_length_of(x), jagged.max_length_of(x)
        )
        return nested
