"""One call of a head, whose GEMM is deferred."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from leanops._convert.dropout.losses import FLOATS
from leanops._convert.logits.tensor import may_defer, result_of
from leanops._ops.linear import linear
from leanops._ops.linear_cross_entropy import linear_cross_entropy
from leanops._torch import lazy_tensors
from leanops._torch.checkpoints import current_checkpoint


def lazy_linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    """`F.linear` with a lazy result. None for a call that must run now, or an invalid one."""
    given = [x, weight] if bias is None else [x, weight, bias]
    if not may_defer(*given) or x.dim() == 0 or x.numel() == 0 or weight.shape[1:] != x.shape[-1:]:
        return None
    dtype = _gemm_dtype(x)
    if dtype not in FLOATS or any(_gemm_dtype(each) != dtype for each in given):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    # The loss saves all three. What the stock code does not save may still be edited before backward.
    x = x.to(dtype, copy=not weight.requires_grad)
    operands = x, weight.to(dtype), None if bias is None else bias.to(dtype, copy=True)
    logits: Tensor = _LazyLinear.apply(*operands, _Head(operands, [x, *given[1:]]))
    return logits


def _gemm_dtype(operand: Tensor) -> torch.dtype:
    device, is_eligible = operand.device.type, operand.is_floating_point() and operand.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_eligible and torch.is_autocast_enabled(device) else operand.dtype


class _Steps:
    """Notices the step of any optimiser. A fused one changes a weight and leaves its version."""

    def __init__(self) -> None:
        self.last = object()
        register_optimizer_step_pre_hook(self._note)
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self.last = object()  # A count would have a compiled step recompile.


_steps = functools.cache(_Steps)


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    return lazy_tensors.version_of(tensor), tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.shape


class _Head:
    """The source of lazy logits. It refuses to serve once they could differ from those of its forward pass."""

    def __init__(self, operands: tuple[Tensor, Tensor, Tensor | None], watched: list[Tensor]) -> None:
        x, weight, _ = self._operands = operands
        self.shape, self.dtype, self.device = torch.Size([*x.shape[:-1], len(weight)]), x.dtype, x.device
        self._stamps = [(each, _stamp(each)) for each in watched]
        self._step, self.backward_has_begun = _steps().last, False
        checkpoint, _ = current_checkpoint()
        self._checkpoint = None if checkpoint is None else weakref.ref(checkpoint)

    def logits(self) -> Tensor:
        self._check()
        return linear(*self._operands)

    def loss(self, target: Tensor, **options: Any) -> Tensor | None:
        # Any other checkpoint would repeat the loss in backward, on logits that are by then computed or refused.
        if current_checkpoint()[0] not in (None, self._checkpoint and self._checkpoint()):
            return None
        self._check()
        x, weight, bias = self._operands
        try:
            with torch.autocast(self.device.type, enabled=False):
                loss = linear_cross_entropy(x, weight, target, bias, **options)
        except ValueError:  # The stock code has an error of its own for a bad target.
            return None
        if loss.requires_grad:
            loss.register_hook(functools.partial(_note_backward, weakref.ref(self)))
        return loss

    def _check(self) -> None:
        if self.backward_has_begun:
            event = "backward has begun"
        elif self._step is not _steps().last:
            event = "an optimiser has stepped"
        elif any(_stamp(tensor) != stamp for tensor, stamp in self._stamps):
            event = "the head's weight, bias or input has been changed or freed"
        else:
            return
        raise RuntimeError(
            f"leanops.convert: with lazy_logits=True, logits are computed when they are first read, but {event} since "
            "their forward pass. Read them earlier, as `logits.detach()` does, or convert without lazy_logits"
        )


def _note_backward(reference: "weakref.ref[_Head]", _: Tensor) -> None:
    if (head := reference()) is not None:
        head.backward_has_begun = True


class _LazyLinear(torch.autograd.Function):
    """Takes the gradient of whatever reads the logits."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, _bias: Tensor | None, head: _Head) -> Tensor:
        for_x, for_weight, *_ = context.needs_input_grad
        context.save_for_backward(x if for_weight else None, weight if for_x else None)
        context.set_materialize_grads(False)
        return result_of(context, head)

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), rows = context.saved_tensors, grad.reshape(-1, grad.size(-1))
        return (
            None if weight is None else grad @ weight,
            None if x is None else rows.T @ x.reshape(len(rows), -1),
            rows.sum(0) if context.needs_input_grad[2] else None,
            None,
        )
