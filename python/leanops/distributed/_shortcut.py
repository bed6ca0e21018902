"""Repeats what a rule did for an earlier call of the same kind, since working it out takes longer than a GPU kernel."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.distributed.tensor import DTensor

from leanops._torch import dtensor
from leanops.distributed._mesh_keys import agreement_of


class Rule(Hashable, Protocol):
    """What an op does with DTensors. It must only call the op once, arguments in order, and wrap its results."""

    op: Any
    """Computes on local tensors."""
    owner: str
    """The public op's name, for errors."""
    key_at: int | None
    """The position of the mask's key among the arguments."""

    def __call__(self, op: Any, args: Sequence[Any]) -> object: ...


def follow(rule: Rule, args: Sequence[Any]) -> object:
    """Returns `rule(rule.op, args)`."""
    first = args[0] if isinstance(args[0], DTensor) else next(each for each in args if isinstance(each, DTensor))
    local = dtensor.local_of(first)
    if type(local) is not Tensor and dtensor.is_fake(local):
        return rule(rule.op, args)
    # By identity too, as meshes of two worlds can be equal. The specs keep the mesh alive.
    shortcut = _shortcut_for(rule, id(first.device_mesh), *map(_kind_of, args))
    return shortcut.take(rule, args) if shortcut.is_known else shortcut.learn(rule, args, first)


def _kind_of(argument: object) -> object:
    if isinstance(argument, Tensor):
        return dtensor.spec_of(argument) if isinstance(argument, DTensor) else Tensor
    return tuple(argument) if isinstance(argument, list) else argument


def _local(argument: object) -> object:
    return dtensor.local_of(argument) if isinstance(argument, DTensor) else argument


class _Shortcut:
    """The local op's other arguments, and how to wrap its results, for a call whose operands need not move."""

    is_known = False

    def learn(self, rule: Rule, args: Sequence[Any], first: DTensor) -> object:
        passed: list[object] = []

        def noting_op(*local_args: object) -> object:
            passed.extend(local_args)
            return rule.op(*local_args)

        results = rule(noting_op, args)
        stayed = all(
            local is _local(each) for each, local in zip(args, passed, strict=True) if isinstance(each, Tensor)
        )
        # Outside implicit_replication(), the same call may have to be refused.
        if not stayed or dtensor.replicates_implicitly(DTensor):
            return results

        self._constants = [None if isinstance(each, Tensor) else each for each in passed]
        self._tensors = [(at, isinstance(each, DTensor)) for at, each in enumerate(args) if isinstance(each, Tensor)]
        outputs = results if isinstance(results, list | tuple) else [results]
        self._specs = [dtensor.spec_of(each) if isinstance(each, DTensor) else None for each in outputs]
        self._agreement = agreement_of(first.device_mesh)
        self.is_known = True
        return results

    def take(self, rule: Rule, args: Sequence[Any]) -> object:
        passed: list[Any] = self._constants.copy()
        for at, is_distributed in self._tensors:
            passed[at] = dtensor.local_of(args[at]) if is_distributed else args[at]
        if rule.key_at is not None and passed[rule.key_at] is not None:
            self._agreement.check_if_due(rule.owner, passed[rule.key_at])
        results = rule.op(*passed)
        several = isinstance(results, list | tuple)
        # DTensor's __init__ is slow, and serves only tracers.
        wrapped = [
            local if spec is None else DTensor.__new__(DTensor, local, spec, requires_grad=False)
            for local, spec in zip(results if several else [results], self._specs, strict=True)
        ]
        return type(results)(wrapped) if several else wrapped[0]


@functools.lru_cache(maxsize=1024)
def _shortcut_for(*kind: object) -> _Shortcut:
    return _Shortcut()
