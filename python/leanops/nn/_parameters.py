"""Parameters that run along the features."""

import torch

from leanops._checks import checked_dtype


def empty_vector(
    owner: str, features: int, device: torch.device | str | None, dtype: torch.dtype | None
) -> torch.nn.Parameter:
    """A parameter of one element a feature, for `reset_parameters` to fill."""
    return torch.nn.Parameter(torch.empty(features, device=device, dtype=checked_dtype(owner, "dtype", dtype)))
