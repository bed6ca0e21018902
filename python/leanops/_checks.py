"""Checks of Python types. Ranges and choices are the ops' to check: a module tries its op on `no_rows()`."""

from numbers import Integral, Real

import torch
from torch import Tensor


def checked_float(owner: str, name: str, number: object) -> float:
    """Returns `number` as the built-in float that TorchScript needs."""
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"leanops.{owner}: {name} must be a number, but got {number!r}")
    return float(number)


def checked_int(owner: str, name: str, number: object, *, minimum: int | None = None) -> int:
    """Returns `number` as the built-in int that TorchScript needs."""
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"leanops.{owner}: {name} must be an integer, but got {number!r}")
    if minimum is not None and int(number) < minimum:
        raise ValueError(f"leanops.{owner}: {name} must be at least {minimum}, but got {number}")
    return int(number)


def checked_str(owner: str, name: str, text: object) -> str:
    """Returns `text`, which must be a string."""
    if not isinstance(text, str):
        raise TypeError(f"leanops.{owner}: {name} must be a string, but got {text!r}")
    return text


def checked_dtype(owner: str, name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """Returns `dtype`, which must be None or one that the ops take."""
    if dtype not in (None, torch.float32, torch.float64, torch.float16, torch.bfloat16):
        raise TypeError(f"leanops.{owner}: {name} must be float32, float64, float16 or bfloat16, but got {dtype!r}")
    return dtype


def no_rows() -> Tensor:
    """A batch of no rows of width 1, on which an op checks its arguments, and computes and draws nothing."""
    return torch.empty(0, 1, device="cpu")
