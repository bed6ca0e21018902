"""What the modules that drop by key have in common."""

# For torch.jit.is_tracing. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import torch
from torch import Tensor

from leanops._checks import checked_float, no_rows
from leanops._ops.dropout import dropout
from leanops._ops.new_key import new_key


class KeyedModule(torch.nn.Module):
    """Holds `p`, where keys are drawn, and the part of the batch that `distributed.shard_batch` has assigned."""

    def _init_mask(self, owner: str, p: float, portable: bool) -> None:
        self.p = checked_float(owner, "p", p)
        dropout(no_rows(), self.p)
        self.portable = bool(portable)
        self._shard_index = 0
        self._shard_count = 1
        self._shard_dim = 0

    def _key(self, x: Tensor) -> Tensor | None:
        """A key from the CPU's generator if the module is portable and the op would draw one, else None."""
        if not (self.portable and self.training and 0 < self.p < 1):
            return None
        # A trace must not depend on the size of its example.
        if torch.jit.is_tracing() or x.numel() > 0:
            return new_key()
        return None

    def _window(self, x: Tensor) -> tuple[list[int] | None, list[int] | None]:
        """The `global_size` and `global_offset` that place x in the whole batch."""
        if self._shard_count == 1:
            return None, None
        dim = self._shard_dim
        if not -x.dim() <= dim < x.dim():
            raise ValueError(f"leanops.distributed.shard_batch: dim is {dim}, but x has {x.dim()} dimensions")
        size, offset = list(x.shape), [0] * x.dim()
        offset[dim] = x.size(dim) * self._shard_index
        size[dim] = x.size(dim) * self._shard_count
        return size, offset

    def _mask_repr(self) -> str:
        return f"p={self.p}, portable=True" if self.portable else f"p={self.p}"
