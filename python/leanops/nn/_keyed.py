"""What the modules that drop by key have in common."""

import torch
from torch import Tensor

from leanops._checks import checked_float, no_rows
from leanops._masks import portable_key, window_of
from leanops._ops.dropout import dropout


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
        return portable_key(x, self.p) if self.portable and self.training else None

    def _window(self, x: Tensor) -> tuple[list[int] | None, list[int] | None]:
        """The `global_size` and `global_offset` that place x in the whole batch."""
        if self._shard_count == 1:
            return None, None
        return window_of(x, self._shard_dim, self._shard_index, self._shard_count)

    def _mask_repr(self) -> str:
        return f"p={self.p}, portable=True" if self.portable else f"p={self.p}"
