"""The loss of real logits that are `cap * tanh(...)`, as Gemma's are.

The caller may edit logits, so the loss would save a copy. But the tanh saves its result, which nobody may edit, and
from which the logits follow. The loss saves that same tensor.
"""

from typing import Any

import torch
from torch import Tensor

from leanops._convert.dropout.losses import FLOATS
from leanops._convert.logits.tensor import may_defer, result_of
from leanops._ops.front import ops
from leanops._torch import lazy_tensors

_REDUCTIONS = ("none", "mean", "sum")


class Capped:
    """The source of logits that are `cap * bounded`, where `bounded` is the result of a tanh."""

    def __init__(self, logits: Tensor, bounded: Tensor, cap: float) -> None:
        self._logits, self._bounded, self._cap = logits, bounded, cap
        self.shape, self.dtype, self.device = logits.shape, logits.dtype, logits.device

    def stand_in(self, logits: object) -> Tensor | None:
        """A lazy alias for a loss function, if these are its logits, and neither tensor has been edited."""
        tensors = self._logits, self._bounded
        if logits is not self._logits or not may_defer(*tensors) or any(map(lazy_tensors.version_of, tensors)):
            return None
        if not (self.shape and self.dtype in FLOATS and self._logits.is_contiguous()):
            return None
        alias: Tensor = _Alias.apply(logits, self)
        return alias

    def logits(self) -> Tensor:
        return self._logits.detach()

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        if options["scale"] != 1 or options["softcap"] is not None:
            return None
        reduction = _REDUCTIONS.index(options["reduction"])
        settings = options["ignore_index"], reduction, options["label_smoothing"], self._cap, 0.0
        try:
            loss: Tensor = _Loss.apply(self._logits, self._bounded, target, settings)
        except ValueError:  # The stock code has an error of its own for a bad target.
            return None
        return loss


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _logits: Tensor, source: Capped) -> Tensor:
        return result_of(context, source)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None


class _Loss(torch.autograd.Function):
    """Its gradient goes to the logits, where a hook may expect it. `settings` end with the cap, as the op's scale."""

    @staticmethod
    def forward(context: Any, _logits: Tensor, bounded: Tensor, target: Tensor, settings: tuple[Any, ...]) -> Any:
        loss, softmax_stats = ops._cross_entropy.default(bounded, target, *settings)
        context.save_for_backward(bounded, target, softmax_stats)
        context.settings = settings
        return loss

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *_, cap, _ = context.settings
        of_logits = ops._cross_entropy_backward.default(grad / cap, *context.saved_tensors, *context.settings)
        return of_logits, None, None, None
