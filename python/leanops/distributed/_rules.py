"""What each op does with DTensors: it runs on the local shards, with the mask index of their place in the whole.

The rules sit below autograd, so backward ops have their own.
Importing this module registers them.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from leanops.distributed._registry import rule
from leanops.distributed._split import Split, row_major_strides

_Wanted = torch.dtype | None


@rule(
    "bias_add",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "cudnn_dropout",
    "dropout",
    "dropout_",
    "dropout_mask",
    "scaled_dot_product_attention",
    "value",
    remember=False,
)
def _public_op(op: Any, /, *args: object, **kwargs: object) -> object:
    """In inference mode a public op arrives whole, and DTensor must not guess a rule for it."""
    return op.decompose(*args, **kwargs)


@rule("_cudnn_dropout_replay", "_cudnn_dropout_with_seed", "_cudnn_dropout_with_state", remember=False)
def _cudnn_dropout(op: Any, *args: object) -> NoReturn:
    raise TypeError(
        "leanops.cudnn_dropout: x must not be a DTensor, as cuDNN's mask cannot be split; use leanops.dropout"
    )


@rule("_dropout")
def _dropout(op: Any, x: Tensor, *mask: Any) -> Tensor:
    split = Split("dropout", {"x": x})
    return split.joined(op(split.local("x", x), *split.mask(*mask)), x)


@rule("_dropout_")
def _dropout_in_place(op: Any, x: DTensor, *mask: Any) -> None:
    split = Split("dropout_", {"x": x})
    if not split.holds(x):
        raise ValueError(
            f"leanops.dropout_: x must be placed by Shard and Replicate to be changed in place, but got "
            f"{x.placements}; use leanops.dropout, which redistributes it"
        )
    op(split.local("x", x), *split.mask(*mask))


@rule("_dropout_mask", remember=False)
def _dropout_mask(op: Any, key: DTensor, size: Sequence[int], *rest: object) -> Tensor:
    split = Split("dropout_mask", {"key": key}, whole=[0])
    return split.wrapped(op(split.plain_key(key), size, *rest), split.placements(), size, row_major_strides(size))


@rule("_value", remember=False)
def _value(op: Any, data: DTensor, batch_shape: Sequence[int], dtype: int) -> Tensor:
    split = Split("value", {"data": data})
    shape = [*batch_shape, *data.shape]
    local = op(split.local("data", data).contiguous(), batch_shape, dtype)
    placements = split.placements([*(None for _ in batch_shape), *range(data.dim())])
    return split.wrapped(local, placements, shape, row_major_strides(shape))


@rule("_bias_add")
def _bias_add(op: Any, x: Tensor, bias: Tensor, dim: int, cublas: bool) -> Tensor:
    split = Split("bias_add", {"x": x})
    local_bias = split.local("bias", bias, [dim])
    return split.joined(op(split.local("x", x), local_bias, dim, cublas), x)


@rule("_bias_add_backward")
def _bias_add_backward(op: Any, grad: Tensor, dim: int, *rest: object) -> Tensor:
    split = Split("bias_add", {"the gradient": grad})
    return split.sums(op(split.local("the gradient", grad), dim, *rest), dim)


def _addends(
    split: Split, x: Tensor, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return split.local("x", x), split.local("bias", bias, [x.dim() - 1]), split.local("residual", residual)


@rule("_bias_dropout_add")
def _bias_dropout_add(op: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any) -> Tensor:
    *mask, activation = rest
    # The residual leads, so that a partial x is scattered straight to a sharded stream.
    split = Split("bias_dropout_add", {"residual": residual, "x": x})
    return split.joined(op(*_addends(split, x, bias, residual), *split.mask(*mask), activation), x)


@rule("_bias_dropout_add_backward")
def _bias_dropout_add_backward(
    op: Any, grad: Tensor, x: Tensor | None, bias: Tensor | None, *rest: Any
) -> list[Tensor]:
    *mask, activation, x_dtype, bias_dtype = rest
    split, last = Split("bias_dropout_add", {"x": x, "the gradient": grad}), grad.dim() - 1
    operands = split.local("the gradient", grad), split.local("x", x), split.local("bias", bias, [last])
    results = op(*operands, *split.mask(*mask), activation, x_dtype, bias_dtype)
    return _gradients(split, results, grad if x is None else x, [(x_dtype, False), (bias_dtype, True)])


@rule("_bias_dropout_add_norm")
def _bias_dropout_add_norm(
    op: Any, x: Tensor, bias: Tensor | None, residual: Tensor | None, weight: Tensor, shift: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *mask, centred, eps, out_dtype = rest
    last = x.dim() - 1
    split = Split("bias_dropout_add_norm", {"residual": residual, "x": x}, whole=[last])
    parameters = split.local("norm_weight", weight, [last]), split.local("norm_bias", shift, [last])
    operands = *_addends(split, x, bias, residual), *parameters
    normed, total, statistics = op(*operands, *split.mask(*mask), centred, eps, out_dtype)
    # No placement describes the statistics of flattened rows. They stay local: backward follows `total`'s split.
    return split.joined(normed, x), split.joined(total, x), statistics


@rule("_bias_dropout_add_norm_backward")
def _bias_dropout_add_norm_backward(
    op: Any,
    grad_normed: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    statistics: Tensor,
    weight: Tensor,
    *rest: Any,
) -> list[Tensor]:
    mask, eps, dtypes = rest[:3], rest[3], rest[4:]
    split = Split("bias_dropout_add_norm", {"total": total})
    rows = [split.local("the gradient", tensor) for tensor in (grad_normed, grad_total, total)]
    local_weight = split.local("norm_weight", weight, [total.dim() - 1])
    results = op(*rows, statistics, local_weight, *split.mask(*mask), eps, *dtypes)
    is_sum = False, True, False, True, True  # x, bias, residual, norm_weight, norm_bias
    return _gradients(split, results, total, list(zip(dtypes, is_sum, strict=True)), row_major=True)


def _gradients(
    split: Split, results: list[Tensor], like: Tensor, kinds: list[tuple[_Wanted, bool]], row_major: bool = False
) -> list[Tensor]:
    """Joins a backward op's results. `kinds` has each gradient's dtype if wanted, and whether it sums over rows."""
    are_sums = [is_sum for dtype, is_sum in kinds if dtype is not None]
    return [
        split.sums(result, like.dim() - 1) if is_sum else split.joined(result, like, row_major=row_major)
        for result, is_sum in zip(results, are_sums, strict=True)
    ]
