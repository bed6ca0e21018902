"""`leanops.nn.CudnnDropout`."""

from collections.abc import Callable

from torch import Tensor

from leanops._checks import checked_float, checked_int, no_rows
from leanops._cudnn_dropout_state import CudnnDropoutState
from leanops._ops.cudnn_dropout import cudnn_dropout
from leanops._torch import state_dict_entries
from leanops._torch.modules import ModuleWithEntries


class CudnnDropout(ModuleWithEntries):
    """Dropout by cuDNN; see `leanops.cudnn_dropout`.

    Args:
        p: The probability of dropping an element, in [0, 1].
        seed: With a seed, the module owns a `CudnnDropoutState`, which is its attribute `state` and the entry
            "state" of its state dict. Without one, each call is seeded from torch's CPU generator.
    """

    def __init__(self, p: float = 0.5, seed: int | None = None) -> None:
        super().__init__()
        self.p = checked_float("nn.CudnnDropout", "p", p)
        cudnn_dropout(no_rows(), self.p)
        if seed is not None:
            state_dict_entries.check()
        self.state = None if seed is None else CudnnDropoutState(_as_int64(seed))

    def forward(self, x: Tensor) -> Tensor:
        """Drops in training, and returns x itself in eval."""
        return cudnn_dropout(x, self.p, self.training, state=self.state)

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        return f"p={self.p}" if self.state is None else f"p={self.p}, seed={self.state.initial_seed()}"

    # Not get_extra_state: it would add an entry without a seed too, and torch.nn.Dropout's checkpoints would not load.
    def _entries(self) -> dict[str, Tensor]:
        return {} if self.state is None else {"state": self.state.get_state()}

    def _entry_setters(self) -> dict[str, Callable[[Tensor], None]]:
        return {} if self.state is None else {"state": self.state.set_state}


def _as_int64(seed: int) -> int:
    """Seeds range as torch's do, and `torch.seed()` gives unsigned ones; TorchScript has only signed integers."""
    seed = checked_int("nn.CudnnDropout", "seed", seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"leanops.nn.CudnnDropout: seed must fit in 64 bits, but got {seed}")
    return seed - 2**64 if seed >= 2**63 else seed
