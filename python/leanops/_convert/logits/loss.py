"""The cross entropy of deferred logits, from their source."""

import math
from typing import Any

import torch
from torch import Tensor

from leanops._convert.logits.deferred import DIVIDE, MULTIPLY, TANH, Deferred
from leanops._torch.wrappers import VIEWS


def loss_of(logits: Deferred, class_dim: int, target: Tensor, options: dict[str, Any]) -> Tensor | None:
    """The loss, or None if it needs the logits' values. `options` are the keywords of `leanops.cross_entropy`."""
    source, calls = logits.family.source, logits.lineage()
    if source is None or logits.family.is_watched:
        return None
    if type(target) is not Tensor or target.dtype != torch.int64 or target.device != source.device or target.is_nested:
        return None
    # The op computes in float32, and rounds to nothing on the way.
    if any(
        call.template.dtype not in (source.dtype, torch.promote_types(source.dtype, torch.float32)) for call in calls
    ):
        return None
    if (transform := _transform_of(calls)) is None:
        return None
    classes, count = source.shape[-1], source.shape[:-1].numel()
    if classes < 2:  # Any dimension of length 1 could pass for them.
        return None
    in_memory = _rows_in_memory(calls, torch.arange(count, device=source.device), classes)
    rows = None if in_memory is None else _rows_of(logits.template, class_dim, in_memory, classes)
    if rows is None or rows.shape != target.shape:
        return None
    # A row that a slice has left out is ignored, which spares a copy of the hidden states.
    every_target = target.new_full([count], options["ignore_index"]).scatter_(0, rows.flatten(), target.flatten())
    loss = source.loss(every_target.view(source.shape[:-1]), **options, **transform)
    logits.family.is_bypassed |= loss is not None and loss.requires_grad
    if loss is None or options["reduction"] != "none":
        return loss
    return loss.flatten().gather(0, rows.flatten()).reshape(target.shape).clone()


def _transform_of(calls: list[Deferred]) -> dict[str, Any] | None:
    """The op's `scale` and `softcap`, if the calls amount to `inner * z` or to `outer * tanh(inner * z)`."""
    factors = [1.0]
    for call in calls:
        if call.op is TANH:
            factors.append(1.0)
        elif call.op is MULTIPLY:
            factors[-1] *= call.args[0]
        elif call.op is DIVIDE:
            factors[-1] /= call.args[0] or math.nan
    scale, softcap = math.prod(factors), factors[1] if len(factors) > 1 else None
    is_supported = len(factors) <= 2 and math.isfinite(scale) and (softcap is None or softcap > 0)
    return {"scale": scale, "softcap": softcap} if is_supported else None


def _rows_in_memory(calls: list[Deferred], rows: Tensor, classes: int) -> Tensor | None:
    """Which of the source's rows each run of `classes` elements would hold, in the memory of the last call's result."""
    for call in calls:
        if call.op.name() in VIEWS or call.parent is None:
            continue
        before, after = call.parent.template, call.template
        class_dim = next((dim for dim in range(after.dim()) if _holds_classes(after, dim, classes)), 0)
        copied = rows.new_empty(after.numel() // classes)
        read, written = _rows_of(before, class_dim, rows, classes), _rows_of(after, class_dim, copied, classes)
        if read is None or written is None:
            return None
        written.copy_(read)
        rows = copied
    return rows


def _holds_classes(template: Tensor, dim: int, classes: int) -> bool:
    return -template.dim() <= dim < template.dim() and template.size(dim) == classes and template.stride(dim) == 1


def _rows_of(template: Tensor, class_dim: int, in_memory: Tensor, classes: int) -> Tensor | None:
    """Views `in_memory` as `template` views its own memory, less the classes. None unless those are whole rows."""
    if not _holds_classes(template, class_dim, classes) or template.numel() == 0:
        return None
    dims = [dim for dim in range(template.dim()) if dim != class_dim % template.dim()]
    offset, strides = int(template.storage_offset()), [template.stride(dim) * (template.size(dim) > 1) for dim in dims]
    if any(each % classes for each in (offset, *strides)):
        return None
    return in_memory.as_strided(
        [template.size(dim) for dim in dims], [each // classes for each in strides], offset // classes
    )
