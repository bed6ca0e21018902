"""The calls that have been made on logits which are yet to be computed."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from leanops._torch.wrappers import COPIES, VIEWS

aten = torch.ops.aten
MULTIPLY, DIVIDE, TANH = aten.mul.Tensor, aten.div.Tensor, aten.tanh.default


class Source(Protocol):
    """Where logits come from. They are row-major, with the classes last."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def logits(self) -> Tensor:
        """Their values, outside autograd."""

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        """Their cross entropy, by the keywords of `linear_cross_entropy`. None if it needs their values."""


class Family:
    """One source's logits, and all that has been derived from them."""

    def __init__(self, source: Source) -> None:
        self.source: Source | None = source
        """None once they have been computed."""
        self.is_watched = False
        """Whether the gradient of a member is hooked or kept, so that a loss must flow through it."""
        self.is_bypassed = False
        """Whether a loss has gone straight to the source, so that no member gets its gradient."""
        self.members: list[weakref.ref[Deferred]] = []

    def compute(self) -> None:
        """Gives every member its value at once, since a later edit of one must not reach a copy that came before it."""
        if (source := self.source) is None:
            return
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(source.device.type, enabled=False):
            for member in filter(None, (each() for each in self.members)):
                if member.value is None:
                    parent = member.parent
                    member.value = source.logits() if parent is None else member.call(parent.value)
                    member.parent = parent = None
        self.source = None


class Deferred:
    """The logits, or the result of one call on its parent. `template` has its sizes, strides and dtype."""

    def __init__(self, family: Family, template: Tensor) -> None:
        self.family, self.template = family, template
        self.value: Tensor | None = None
        self.parent: Deferred | None = None
        self.op: Any = None
        self.args: Sequence[Any] = ()
        self.kwargs: Mapping[str, Any] = {}
        family.members.append(weakref.ref(self))

    @staticmethod
    def of(source: Source) -> "Deferred":
        """The source's own logits."""
        return Deferred(Family(source), torch.empty(source.shape, dtype=source.dtype, device="meta"))

    def call(self, operand: Tensor | None) -> Tensor:
        """Makes the deferred call."""
        result: Tensor = self.op(operand, *self.args, **self.kwargs)
        return result

    def then(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Deferred | None":
        """The result of `op(self, *args, **kwargs)`, or None if that cannot wait."""
        if (source := self.family.source) is None or torch.is_inference_mode_enabled():
            return None
        if op.name() in VIEWS:
            template = op(self.template, *args, **kwargs)
        elif op is TANH or (op in (MULTIPLY, DIVIDE) and type(args[0]) in (int, float)):
            template = torch.empty_like(self.template)
        elif op.name() in COPIES and _stays_on(source.device, **kwargs):
            layout = kwargs.get("memory_format") or torch.preserve_format
            template = torch.empty_like(self.template, dtype=kwargs.get("dtype"), memory_format=layout)
        else:
            return None
        child = Deferred(self.family, template)
        child.parent, child.op, child.args, child.kwargs = self, op, args, kwargs
        return child

    def lineage(self) -> list["Deferred"]:
        """The calls that lead from the source's logits to these, in order."""
        calls, member = [], self
        while member.parent is not None:
            calls.append(member)
            member = member.parent
        return calls[::-1]


def _stays_on(home: torch.device, device: object = None, dtype: torch.dtype | None = None, **others: object) -> bool:
    is_strided = others.get("layout") in (None, torch.strided) and not others.get("pin_memory")
    return is_strided and device in (None, home) and (dtype is None or dtype.is_floating_point)
