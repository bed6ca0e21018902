"""Our form of `F.cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from leanops._ops.front import ops
from leanops._torch.modules import fake_tensor_types

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def keywords_of(
    weight: object = None,
    size_average: object = None,
    ignore_index: object = -100,
    reduce: object = None,
    reduction: object = "mean",
    label_smoothing: object = 0.0,
) -> dict[str, Any] | None:
    """From the arguments after torch's target to our op's keywords. None if the op does not support them."""
    if weight is not None or size_average is not None or reduce is not None or type(ignore_index) is not int:
        return None
    if reduction not in ("none", "sum", "mean") or not isinstance(label_smoothing, int | float):
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": float(label_smoothing)}
    return options if 0 <= label_smoothing <= 1 else None


def options_of(input: Any, target: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    """From torch's arguments to our op's keywords. None for a call that the op does not support, or an invalid one."""
    if any(type(each) not in (Tensor, *fake_tensor_types()) or each.is_nested for each in (input, target)):
        return None
    if input.dtype not in FLOATS or target.dtype != torch.int64 or input.dim() != 2 or target.dim() != 1:
        return None
    if not (input.is_cpu or input.is_cuda) or input.device != target.device or input.layout != torch.strided:
        return None
    return keywords_of(*args, **kwargs)


def in_torchs_dtype(loss: Tensor, input: Tensor) -> Tensor:
    """Our loss is at least float32. Only under autocast is torch's."""
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def routed_cross_entropy(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """The loss in the dtype that torch gives it, or NotImplemented."""
    options = options_of(input, target, *args, **kwargs)
    if options is None or input.size(0) != target.size(0) or input.size(1) == 0:
        return NotImplemented
    return in_torchs_dtype(ops._cross_entropy_for_convert.default(input, target, **options), input)
