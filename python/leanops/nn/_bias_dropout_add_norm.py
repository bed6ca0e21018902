"""`leanops.nn.BiasDropoutAddNorm`."""

import torch
from torch import Tensor

from leanops._checks import checked_dtype, checked_float, checked_int, checked_str, no_rows
from leanops._ops.bias_dropout_add_norm import bias_dropout_add_norm
from leanops.nn._keyed import KeyedModule
from leanops.nn._parameters import empty_vector


class BiasDropoutAddNorm(KeyedModule):
    """`total = residual + dropout(x + bias)` and its norm, in one pass; see `leanops.bias_dropout_add_norm`.

    The parameters are `bias`, `norm_weight` and, for LayerNorm, `norm_bias`.

    Args:
        features: The size of the input's last dimension.
        p: The probability of dropping an element, in [0, 1].
        norm: "layer" for LayerNorm, or "rms" for RMSNorm.
        eps: Added to the variance or the mean square.
        bias: Whether to have the parameter `bias`. It has no bearing on `norm_bias`.
        out_dtype: The dtype of `normed`, if not that of `total`.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
        device: The parameters' device.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        features: int,
        p: float = 0.0,
        *,
        norm: str = "layer",
        eps: float = 1e-5,
        bias: bool = True,
        out_dtype: torch.dtype | None = None,
        portable: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        owner = "nn.BiasDropoutAddNorm"
        self._init_mask(owner, p, portable)
        self.features = checked_int(owner, "features", features, minimum=0)
        self.norm = checked_str(owner, "norm", norm)
        self.eps = checked_float(owner, "eps", eps)
        self.out_dtype = checked_dtype(owner, "out_dtype", out_dtype)
        bias_dropout_add_norm(no_rows(), None, None, no_rows().new_ones(1), norm=norm, eps=self.eps)
        self.bias = empty_vector(owner, self.features, device, dtype) if bias else None
        self.norm_weight = empty_vector(owner, self.features, device, dtype)
        self.norm_bias = empty_vector(owner, self.features, device, dtype) if norm == "layer" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the norm's weight to one and the biases to zero."""
        torch.nn.init.ones_(self.norm_weight)
        for bias in (self.bias, self.norm_bias):
            if bias is not None:
                torch.nn.init.zeros_(bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns `(normed, total)`. Drops only in training."""
        size, offset = self._window(x)
        return bias_dropout_add_norm(
            x,
            self.bias,
            residual,
            self.norm_weight,
            self.norm_bias,
            self.p,
            self.training,
            norm=self.norm,
            eps=self.eps,
            out_dtype=self.out_dtype,
            key=self._key(x),
            global_size=size,
            global_offset=offset,
        )

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        text = f"{self.features}, {self._mask_repr()}, norm={self.norm!r}, eps={self.eps}, bias={self.bias is not None}"
        return text if self.out_dtype is None else f"{text}, out_dtype={self.out_dtype}"
