"""`leanops.nn.BiasDropoutAdd`."""

import torch
from torch import Tensor

from leanops._checks import checked_int, checked_str, no_rows
from leanops._ops.bias_dropout_add import bias_dropout_add
from leanops.nn._keyed import KeyedModule
from leanops.nn._parameters import empty_vector


class BiasDropoutAdd(KeyedModule):
    """`residual + dropout(activation(x + bias))` in one pass; see `leanops.bias_dropout_add`.

    Args:
        features: The size of the input's last dimension.
        p: The probability of dropping an element, in [0, 1].
        activation: "none", "relu", "gelu", "gelu_tanh" or "silu".
        bias: Whether to have the parameter `bias`, zero at first.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
        device: The parameter's device.
        dtype: The parameter's dtype.
    """

    def __init__(
        self,
        features: int,
        p: float = 0.0,
        *,
        activation: str = "none",
        bias: bool = True,
        portable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        owner = "nn.BiasDropoutAdd"
        self._init_mask(owner, p, portable)
        self.features = checked_int(owner, "features", features, minimum=0)
        self.activation = checked_str(owner, "activation", activation)
        bias_dropout_add(no_rows(), activation=activation)
        self.bias = empty_vector(owner, self.features, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Zeroes the bias."""
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the result in the residual's dtype, else in x's. Drops only in training."""
        size, offset = self._window(x)
        return bias_dropout_add(
            x,
            self.bias,
            residual,
            self.p,
            self.training,
            activation=self.activation,
            key=self._key(x),
            global_size=size,
            global_offset=offset,
        )

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        return f"{self.features}, {self._mask_repr()}, activation={self.activation!r}, bias={self.bias is not None}"
