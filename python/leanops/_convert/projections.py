"""Several linear layers on one input, such as attention's query, key and value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert.epilogues import autocast_dtype
from leanops._torch import fusion

LARGE = 2**21
"""The elements of x from which a leaner backward pays for the host's time in a Python autograd Function."""


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """`F.linear` for each weight and bias, as matrices with a row for each of x's.

    x is flattened, and under autocast cast and saved, once rather than for each.
    """
    x = x.flatten(0, -2)
    dtype = autocast_dtype(x)
    if dtype is not None:
        x = x.to(dtype)
    if _is_transformed() or not x.requires_grad or x.numel() < LARGE:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if dtype is not None:
        weights = [weight.to(dtype) for weight in weights]
    outputs: Sequence[Tensor] = _Projections.apply(x, *weights, *biases)
    return outputs


def _is_transformed() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(fusion.is_transformed())


class _Projections(torch.autograd.Function):
    """Backward sums x's gradient inside the matrix products, and takes each bias's with leanops' kernel.

    The arguments are a matrix x, then the weights, then as many biases. There is no `setup_context`, since torch would
    then inspect `forward`'s signature on every call.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = _halves(parameters)
        weights_are_tuned = any(_halves(ctx.needs_input_grad[1:])[0])
        ctx.save_for_backward(x if weights_are_tuned else None, *weights)
        ctx.save_for_forward(x, *weights)
        ctx.bias_dtypes = [None if bias is None else bias.dtype for bias in biases]
        return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        wants_weights, wants_biases = _halves(ctx.needs_input_grad[1:])
        grad_x = grads[0].mm(weights[0])
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            grad_x.addmm_(grad, weight)
        grad_weights = (
            _weight_gradient(x, weight, grad) if wanted else None
            for wanted, weight, grad in zip(wants_weights, weights, grads, strict=True)
        )
        grad_biases = (
            torch.ops.leanops._bias_add_backward.default(grad, 1, dtype, False) if wanted else None
            for wanted, dtype, grad in zip(wants_biases, ctx.bias_dtypes, grads, strict=True)
        )
        return grad_x, *grad_weights, *grad_biases

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, *tangents: Any) -> tuple[Tensor, ...]:
        x, *weights = ctx.saved_tensors
        return tuple(
            F.linear(x_tangent, weight) + F.linear(x, weight_tangent, bias_tangent)
            for weight, weight_tangent, bias_tangent in zip(weights, *_halves(tangents), strict=True)
        )


def _halves(items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _weight_gradient(x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    """In the weight's own layout, or autograd would copy it."""
    return grad.t().mm(x) if weight.is_contiguous() else x.t().mm(grad).t()
