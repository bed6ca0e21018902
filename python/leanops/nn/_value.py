"""`leanops.nn.Value`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanops._checks import checked_dtype
from leanops._ops.value import value

if TYPE_CHECKING:
    from typing_extensions import Self

    Shape = Sequence[int]
else:
    Shape = list[int]  # TorchScript knows no Sequence, and takes a tuple for a list.


class Value(torch.nn.Module):
    """A layer with no input, whose output is the parameter `value`; see `leanops.value`.

    Args:
        data: A tensor, a number or nested lists of numbers. The module takes a copy.
        frozen: Whether the value is kept out of training.
        dtype: The parameter's dtype. Defaults to a tensor's own, else to torch's default dtype.
        device: The parameter's device. Defaults to a tensor's own, else to torch's default device.
    """

    __jit_ignored_attributes__ = ("_initial",)

    def __init__(
        self,
        data: Tensor | float | Sequence[Any],
        *,
        frozen: bool = True,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        dtype = checked_dtype("nn.Value", "dtype", dtype)
        if isinstance(data, Tensor):
            device = data.device if device is None else device
            dtype = dtype or checked_dtype("nn.Value", "data", data.dtype)
            self._initial = data.detach().to("meta" if data.is_meta else "cpu", dtype, copy=True)
        else:
            try:
                self._initial = torch.tensor(data, dtype=dtype or torch.get_default_dtype(), device="cpu")
            except (TypeError, ValueError) as error:
                message = f"leanops.nn.Value: data must be a tensor, a number or nested lists of numbers ({error})"
                raise type(error)(message) from None
        storage = torch.empty(self._initial.shape, dtype=self._initial.dtype, device=device)
        self.value = torch.nn.Parameter(storage, requires_grad=not frozen)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the value back to the data that the module was built from."""
        if self._initial.is_meta and not self.value.is_meta:
            raise ValueError(
                "leanops.nn.Value: data was a meta tensor, which has no numbers; load a state dict instead"
            )
        initial = self._initial
        if hasattr(self.value, "placements"):  # A DTensor, as under FSDP2. Its module is slow to import.
            from torch.distributed.tensor import distribute_tensor

            sharded: Any = self.value
            initial = distribute_tensor(initial, sharded.device_mesh, sharded.placements, src_data_rank=None)
        with torch.no_grad():
            self.value.copy_(initial)

    def forward(self, batch_shape: Shape = ()) -> Tensor:
        """Returns a fresh tensor of shape `batch_shape + value.shape`."""
        return value(self.value, batch_shape)

    @torch.jit.export
    def freeze(self) -> None:
        """Keeps the value out of training."""
        self.value.requires_grad_(False)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self.value.grad = None  # An optimizer steps every parameter that has a gradient.

    @torch.jit.export
    def unfreeze(self) -> None:
        """Lets the value train: its gradient is the sum over the batch."""
        self.value.requires_grad_(True)

    def to_json(self) -> str:
        """The value, its shape, its dtype and whether it is frozen, as JSON that `from_json` reads back exactly."""
        return str(torch.ops.leanops._value_to_json(self.value, not self.value.requires_grad))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Self":
        """Builds a module on the CPU from JSON in UTF-8, such as `{"value": [[1, 2], [3, 4]], "precision": "half"}`."""
        if not isinstance(text, str | bytes):
            raise TypeError(f"leanops.nn.Value.from_json: text must be a string of JSON, but got {type(text).__name__}")
        data, frozen = torch.ops.leanops._value_from_json(text)
        return cls(data, frozen=frozen)

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        return f"shape={tuple(self.value.shape)}, frozen={not self.value.requires_grad}"
