"""`torch.nn.Dropout`. TorchScript compiles it."""

# For torch.jit.is_scripting. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._checks import no_rows
from leanops._convert.dropout.condition import MASK_SETTINGS, MaskSettings, is_portable_or_sharded, read_settings
from leanops._convert.dropout.functions import is_supported
from leanops._convert.dropout.keys import key_for
from leanops._convert.dropout.mode import DropoutMode, call_routed, is_exporting_onnx
from leanops._convert.dropout.multi_head import Drop, is_on_our_device
from leanops._convert.layers.replacing import replace_forward
from leanops._convert.state import ModuleState, Replacement
from leanops._masks import window_of
from leanops._ops.dropout import dropout, dropout_
from leanops._patches import is_intact, originals
from leanops._torch.modules import script_only_method

STOCK_CODE = originals(nn.Dropout, "forward") + originals(F, "dropout")


def forward(self, input: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    """Drops as `nn.Dropout` does, with a leanops mask. What our op does not take goes to torch's."""
    if torch.jit.is_scripting():
        is_dense = not (input.is_sparse or input.is_sparse_csr or input.is_nested or input.is_mkldnn)
        if not (input.is_floating_point() and is_dense and is_on_our_device(input)):
            return F.dropout(input, float(self.p), self.training, bool(self.inplace))
    else:
        if is_patched(self) or "_shard_count" not in self.__dict__:
            return _stock(self, input)
        if not isinstance(input, Tensor) or isinstance(self.p, Tensor) or not 0 <= self.p <= 1:
            return _stock(self, input)
        if not self.training or self.p == 0:
            return input
        if not is_supported(input) or is_exporting_onnx():
            return _stock(self, input)
    p = float(self.p)
    size, offset = window_of(input, self._shard_dim, self._shard_index, self._shard_count)
    key = key_for(input, p, self.portable) if self.training else None
    if self.inplace:
        return dropout_(input, p, self.training, key=key, global_size=size, global_offset=offset)
    return dropout(input, p, self.training, key=key, global_size=size, global_offset=offset)


def is_patched(module: nn.Module) -> bool:
    """Whether `nn.Dropout`'s code has been changed, or the module given a class with other code."""
    cls = type(module)
    return not is_intact(STOCK_CODE) or (cls is not nn.Dropout and cls.forward is not nn.Dropout.forward)


def _stock(module: Any, x: Tensor) -> Tensor:
    """The mode routes patched code, and warns of a mask that is torch's. A restored module has no settings."""
    is_routed = "_shard_count" in module.__dict__ and (is_patched(module) or is_portable_or_sharded(module))
    stock = type(module).forward
    output: Tensor = call_routed(DropoutMode(module, "Dropout"), stock, module, x) if is_routed else stock(module, x)
    return output


def drop_of(self) -> Drop:  # type: ignore[no-untyped-def]
    """What a dropout module would do at present, for a fused op to do in its place."""
    p = float(self.p) if self.training else 0.0
    return Drop(p, self.portable, self._shard_index, self._shard_count, self._shard_dim)


class _Dropout(Replacement):
    """The module holds its own mask settings, as a keyed one does, so that a script has them too."""

    stock = nn.Dropout
    forward = staticmethod(forward)
    attributes = (*MASK_SETTINGS, "_drop")

    def refusal(self, module: Any) -> str | None:
        if isinstance(module.p, Tensor):
            return "its p is a tensor"
        dropout(no_rows(), float(module.p))  # It raises for a rate that no call could use.
        return None

    def is_patched(self, module: Any) -> bool:
        return is_patched(module)

    def adopt(self, module: Any, state: ModuleState) -> None:
        vars(module).update(read_settings(state))

    def script_source(self, module: Any) -> Callable[..., Any]:
        vars(module)["_drop"] = script_only_method(drop_of)
        return forward


DROPOUT = _Dropout()


def convert_dropout(module: nn.Dropout, like: MaskSettings) -> None:
    """Converts one dropout that came after `convert`, and gives it the mask settings of `like`."""
    replace_forward(module, DROPOUT, ModuleState(**read_settings(like)))
