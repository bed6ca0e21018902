"""The device, dtype and shape of a measurement, and the ways to lay x out in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Setting:
    """Where and at what size a case runs."""

    device: str
    dtype: str
    rows: int
    width: int
    threads: int = 1
    batch: tuple[int, ...] = ()
    """The sizes before the rows, for an op on many matrices."""

    @property
    def shape(self) -> str:
        """The shape as the command line and the reports spell it."""
        return "x".join(map(str, (*self.batch, self.rows, self.width)))

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of x."""
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def x_bytes(self) -> int:
        """The bytes of one pass over x."""
        return math.prod(self.batch) * self.rows * self.width * self.torch_dtype.itemsize

    def random(self, *size: int) -> Tensor:
        """Normal noise, since zeros can run faster than real data."""
        return torch.randn(size, dtype=self.torch_dtype, device=self.device)


Layout = Callable[[Setting], Tensor]


def dense(setting: Setting) -> Tensor:
    """A row-major matrix."""
    return setting.random(setting.rows, setting.width)


def transposed(setting: Setting) -> Tensor:
    """A column-major matrix."""
    return setting.random(setting.width, setting.rows).t()


def aligned_view(setting: Setting) -> Tensor:
    """The right half of a wider matrix."""
    return setting.random(setting.rows, 2 * setting.width)[:, setting.width :]


def unaligned_view(setting: Setting) -> Tensor:
    """Columns of a matrix of odd width, so that rows start at every alignment."""
    return setting.random(setting.rows, 2 * setting.width + 1)[:, 1 : setting.width + 1]


def padded_rows(setting: Setting) -> Tensor:
    """Rows that each start a multiple of 64 elements after the last, as those of a padded GEMM do."""
    return setting.random(setting.rows, 64 * math.ceil(setting.width / 64))[:, : setting.width]


def odd_width(setting: Setting) -> Tensor:
    """A row-major matrix with one column more."""
    return setting.random(setting.rows, setting.width + 1)


def nchw(setting: Setting) -> Tensor:
    """As many elements, as images of up to 256 channels and 32 x 32 pixels."""
    channels, side = math.gcd(setting.width, 256), 32 if setting.rows % 1024 == 0 else 2
    return dense(setting).view(-1, channels, side, side)


def channels_last(setting: Setting) -> Tensor:
    """Those images with the channels innermost."""
    return nchw(setting).contiguous(memory_format=torch.channels_last)
