"""The key of a converted dropout. TorchScript compiles this."""

# For torch.jit.is_scripting. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from typing import Any

import torch
from torch import Tensor

from leanops._masks import portable_key
from leanops._ops.new_key import new_key


def key_for(x: Tensor, p: float, portable: bool) -> Tensor | None:
    """The key to drop x with, or None for the op to draw its own."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
        if type(x) is not Tensor and hasattr(x, "device_mesh") and 0 < p < 1 and x.numel() > 0:
            return _of_first_rank(new_key() if portable else new_key(x.device), x.device_mesh)
    return portable_key(x, p) if portable else None


def _of_first_rank(key: Tensor, mesh: Any) -> Tensor:
    """A DTensor has one mask, but torch's dropout lets each rank have a seed of its own."""
    placements = [torch.distributed.tensor.Shard(0)] * mesh.ndim
    keys = torch.distributed.tensor.DTensor.from_local(key[None], mesh, placements, run_check=False)
    return keys.full_tensor()[0]
