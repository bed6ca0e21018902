"""What an op does with DTensors: it runs on the local shards, with the mask index of their place in the whole.

The rules sit below autograd, on the private ops, so backward ops have their own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from leanops._ops import OPS
from leanops._ops.description import Arguments, Broadcast, Elements, Key, Local, Op, Result, Vector
from leanops._torch import dtensor
from leanops.distributed._shortcut import follow
from leanops.distributed._split import Along, Split, row_major_strides

_library = torch.library.Library("leanops", "IMPL")


def register() -> None:
    """Gives every op its rule."""
    for description in OPS:
        _register(description.name, _decompose)
        for name in description.private_ops:
            _register(name, _dispatcher(description))


def _register(name: str, dispatch: Callable[..., object]) -> None:
    torch.library.register_torch_dispatch(f"leanops::{name}", DTensor, dispatch, lib=_library)


def _decompose(cls: type, op: Any, types: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """In inference mode a public op arrives whole, and DTensor must not guess a rule for it."""
    return op.decompose(*args, **kwargs)


def _dispatcher(description: Op) -> Callable[..., object]:
    def refuse(*_: object) -> NoReturn:
        raise TypeError(f"leanops.{description.name}: {description.dtensor_refusal}")

    if description.dtensor_refusal:
        return refuse
    rule_for = functools.cache(functools.partial(_Rule, description))

    def dispatch(cls: type, op: Any, types: object, args: Sequence[object], kwargs: object) -> object:
        rule = rule_for(op)
        # The dispatcher leaves out the last arguments if they have their defaults.
        return follow(rule, (*args, *rule.defaults[len(args) :]))

    return dispatch


class _Rule:
    """The rule of one private op, whose arguments all come by position."""

    def __init__(self, description: Op, op: Any) -> None:
        self._description, self._roles = description, description.roles
        self._names = [argument.name for argument in dtensor.schema_of(op).arguments]
        self.defaults = [argument.default_value for argument in dtensor.schema_of(op).arguments]
        self._is_backward = op.name().endswith("_backward")
        self.owner = description.name
        keys = [
            name for name, role in self._roles.items() if isinstance(role, Key) and name not in description.references
        ]
        self.key_at = next((at for at, name in enumerate(self._names) if name in keys), None)
        # The global strides of a result that is like no operand are row-major, whatever the kernel would choose.
        is_unlike = any(isinstance(each, Result) and each.like is None for each in description.results)
        self.op = (lambda *args: op(*args).contiguous()) if is_unlike and not self._is_backward else op

    def __call__(self, op: Any, args: Sequence[Any]) -> object:
        arguments = dict(zip(self._names, args, strict=True))
        references = {name: arguments[name] for name in self._description.references if arguments.get(name) is not None}
        split = self._split(arguments, references)
        if self._description.is_in_place:
            self._check_stays(split, self._names[0], args[0])
        local = dict(arguments)
        for name, argument in arguments.items():
            if isinstance(argument, Tensor):
                local |= self._localised(split, name, arguments)
        results = op(*local.values())
        if results is None:
            return None
        each = [results] if isinstance(results, Tensor) else results
        if self._is_backward:
            reference = next(iter(references.values()))
            wanted = zip(self._wanted_gradients(arguments), each, strict=True)
            joined = [self._gradient(split, name, result, arguments, reference) for name, result in wanted]
        else:
            described = zip(self._description.results, each, strict=True)
            joined = [_result(self.owner, split, role, result, arguments) for role, result in described]
        return joined[0] if isinstance(results, Tensor) else type(results)(joined)

    def _split(self, arguments: Arguments, references: dict[str, Tensor]) -> Split:
        shape = next(iter(references.values())).shape
        whole = {dim % len(shape) for dim in self._description.whole}
        split = Split(self.owner, references, whole)
        # A group must land on the rank that has the entry which serves it.
        torn = {
            dim
            for name, role in self._roles.items()
            if isinstance(role, Broadcast) and arguments.get(name) is not None
            for dim, size in _last_dims(arguments[name], len(shape))
            if dim in split.dims and size not in (1, shape[dim]) and size % split.parts(dim) != 0
        }
        return Split(self.owner, references, whole | torn) if torn else split

    def _check_stays(self, split: Split, name: str, tensor: DTensor) -> None:
        if not split.holds(tensor):
            raise ValueError(
                f"leanops.{self.owner}: {name} must be placed by Shard and Replicate to be changed in place, but got "
                f"{tensor.placements}; use leanops.{self.owner.removesuffix('_')}, which redistributes it"
            )

    def _localised(self, split: Split, name: str, arguments: Arguments) -> dict[str, object]:
        """The arguments that stand for a tensor on this rank."""
        role, tensor = self._roles[name], arguments[name]
        if isinstance(role, Local):
            return {}
        if not isinstance(role, Key):
            return {name: split.local(name, tensor, self._along(split, name, arguments))}
        if name in self._description.references:  # Every rank then makes the whole mask.
            return {name: split.whole_key(tensor)}
        shape = split.shape if role.mask_shape is None else role.mask_shape(arguments)
        return {name: split.agreed_key(tensor), "index_map": split.index_map(arguments["index_map"], shape)}

    def _along(self, split: Split, name: str, arguments: Arguments) -> Along:
        match self._roles[name]:
            case Elements():
                return None
            case Vector() as vector:
                return [vector.dim(arguments) % len(split.shape)]
            case Broadcast():
                sizes = _last_dims(arguments[name], len(split.shape))
                return [None if size == 1 and split.shape[dim] != 1 else dim for dim, size in sizes]
            case role:
                raise TypeError(f"leanops.{self.owner}: {name} cannot be split, as its role is {type(role).__name__}")

    def _wanted_gradients(self, arguments: Arguments) -> list[str]:
        """The operands that a backward op returns gradients for."""
        if not any(name.endswith("_dtype") for name in arguments):
            return [self._description.references[0]]
        dtypes = [name for name, dtype in arguments.items() if name.endswith("_dtype") and dtype is not None]
        stems = [name.removesuffix("_dtype") for name in dtypes]
        return [self._description.gradient_names.get(stem, stem) for stem in stems]

    def _gradient(self, split: Split, name: str, local: Tensor, arguments: Arguments, reference: Tensor) -> Tensor:
        role = self._roles[name]
        if isinstance(role, Vector):
            return split.sums(local, role.dim(arguments) % len(split.shape))
        like = reference if arguments.get(name) is None else arguments[name]
        along = self._along(split, name, arguments)
        return split.joined(local, like, along, row_major=self._description.row_major_gradients)


def _last_dims(tensor: Tensor, rank: int) -> Iterable[tuple[int, int]]:
    """Each of a tensor's sizes, after the dimension of the work that it broadcasts to."""
    return enumerate(tensor.shape, rank - tensor.dim())


def _result(op: str, split: Split, role: Result | Local, local: Tensor, arguments: Arguments) -> Tensor:
    if isinstance(role, Local):
        return local
    like: Any = role.like and arguments[role.like]
    shape = like.shape if role.shape is None else role.shape(arguments)
    if local.dim() != len(shape):
        raise TypeError(f"leanops.{op}: a graph that was traced on ordinary tensors cannot sum the rows of a DTensor")
    if like is not None and tuple(shape) == tuple(like.shape):
        return split.joined(local, like)
    rank = len(split.shape)
    along = [dim if dim >= 0 else None for dim in range(rank - len(shape), rank)]
    return split.wrapped(local, split.placements(along), shape, row_major_strides(shape))
