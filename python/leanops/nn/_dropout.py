"""`leanops.nn.Dropout`."""

# For torch.jit.is_scripting. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from leanops._checks import checked_int
from leanops._ops.dropout import dropout, dropout_
from leanops.nn._keyed import KeyedModule


class Dropout(KeyedModule, torch.nn.Dropout):
    """A `torch.nn.Dropout` that runs `leanops.dropout`, and so keeps no mask for backward.

    Args:
        p: The probability of dropping an element, in [0, 1].
        inplace: Whether to overwrite the input.
        shared_dims: Dimensions along which the mask repeats. `(2, 3)` drops whole channels of an NCHW tensor.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, shared_dims: Sequence[int] = (), portable: bool = False
    ) -> None:
        super().__init__(inplace=bool(inplace))
        self._is_converted = False  # In a pickle, tells it from the converted dropouts of 0.1 and 0.2.
        self._init_mask("nn.Dropout", p, portable)
        if not isinstance(shared_dims, Sequence):
            raise TypeError(f"leanops.nn.Dropout: shared_dims must be a list or tuple, but got {shared_dims!r}")
        # A tuple, because TorchScript cannot tell the type of an empty list.
        self.shared_dims = tuple(checked_int("nn.Dropout", "each of shared_dims", dim) for dim in shared_dims)

    def forward(self, input: Tensor) -> Tensor:
        """Drops in training, and returns the input itself in eval."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
            if isinstance(input, Proxy) and input.tracer.root is not self:
                return _call_in_graph(self, input)
        size, offset = self._window(input)
        key, dims = self._key(input), self.shared_dims
        if self.inplace:
            return dropout_(
                input, self.p, self.training, key=key, shared_dims=dims, global_size=size, global_offset=offset
            )
        return dropout(input, self.p, self.training, key=key, shared_dims=dims, global_size=size, global_offset=offset)

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        shared_dims = f", shared_dims={self.shared_dims}" if self.shared_dims else ""
        return f"{self._mask_repr()}, inplace={self.inplace}{shared_dims}"


def _call_in_graph(module: Dropout, x: Any) -> Tensor:
    """`torch.fx` records torch's own dropout as one call. Traced into, a module would no longer follow `eval()`."""
    output: Tensor = x.tracer.create_proxy("call_module", x.tracer.path_of_module(module), (x,), {})
    return output
