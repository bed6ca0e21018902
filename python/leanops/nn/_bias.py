"""`leanops.nn.Bias`."""

import torch
from torch import Tensor

from leanops._checks import checked_int, checked_str, no_rows
from leanops._ops.bias_add import bias_add
from leanops.nn._parameters import empty_vector


class Bias(torch.nn.Module):
    """Adds the parameter `bias`, zero at first, along one dimension; see `leanops.bias_add`.

    Args:
        features: The length of the bias.
        dim: The dimension of the input that it runs along.
        backend: "auto", "native" or "cublas".
        device: The parameter's device.
        dtype: The parameter's dtype.
    """

    def __init__(
        self,
        features: int,
        dim: int = -1,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        owner = "nn.Bias"
        self.features = checked_int(owner, "features", features, minimum=0)
        self.dim = checked_int(owner, "dim", dim)
        self.backend = checked_str(owner, "backend", backend)
        bias_add(no_rows(), no_rows().new_zeros(1), backend=backend)
        self.bias = empty_vector(owner, self.features, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Zeroes the bias."""
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns `x + bias`, in x's dtype."""
        return bias_add(x, self.bias, self.dim, backend=self.backend)

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        return f"{self.features}, dim={self.dim}, backend={self.backend!r}"
