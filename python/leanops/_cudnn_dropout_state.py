"""`torch.classes.leanops.CudnnDropoutState`, and its interface for type checkers and editors."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from leanops._loader import load

load()

if TYPE_CHECKING:

    class CudnnDropoutState:
        """A random stream for `cudnn_dropout` that is seeded once and goes on from there."""

        def __init__(self, seed: int) -> None: ...

        def manual_seed(self, seed: int) -> None:
            """Starts the stream again from `seed`."""

        def initial_seed(self) -> int:
            """The seed that the stream started from."""

        def get_state(self) -> Tensor:
            """The position in the stream, as a uint8 tensor on the CPU."""

        def set_state(self, state: Tensor) -> None:
            """Goes back to a position that `get_state` gave."""

        def state_bytes(self) -> int:
            """The device memory that cuDNN's generators take: 0 until the state meets a CUDA tensor."""

        def reserve_bytes(self, numel: int) -> int:
            """The memory that a CUDA call on `numel` elements saves for backward."""

else:
    # The class itself rather than a wrapper, so that TorchScript can construct it and read it in annotations.
    CudnnDropoutState = torch.classes.leanops.CudnnDropoutState
