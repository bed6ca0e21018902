"""What PEFT's LoRA layers need besides capture: for adapters that come late, and for a base that cannot be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS, Call, Integration
from leanops._convert.dropout.keys import key_for
from leanops._convert.layers import fusible
from leanops._convert.layers.dropout import DROPOUT, convert_dropout
from leanops._convert.state import mask_settings_of
from leanops._masks import window_of
from leanops._patches import home_of
from leanops._plans import Dropout, Plan


def is_lora_layer(module: nn.Module) -> bool:
    """Whether the module runs PEFT's own code, which adds `scaling * lora_B(lora_A(lora_dropout(x)))` to its base."""
    cls = type(module)
    is_pefts = home_of(cls.forward).startswith("peft.tuners.lora.")
    return is_pefts and "Linear" in cls.__name__ and hasattr(module, "lora_variant")


class Peft(Integration):
    """PEFT's part in the capture of a block."""

    def prepare(self, block: nn.Module) -> None:
        """Converts the dropouts of adapters that came after `convert`, with the block's `portable` and shard."""
        tables = (layer.get_submodule("lora_dropout") for layer in filter(is_lora_layer, block.modules()))
        late = [each for table in tables for each in table.children() if type(each) is nn.Dropout]
        for dropout in (each for each in late if "forward" not in vars(each) and not DROPOUT.refusal(each)):
            if settings := mask_settings_of(block):
                convert_dropout(dropout, settings)

    def shortcut(self, call: Call) -> tuple[str, Callable[..., Any]] | None:
        """Fuses the adapters of a LoRA layer, if nothing has to see their parts."""
        layer: Any = call[1]
        args, kwargs = call[2:]
        if len(args) != 1 or kwargs or type(x := args[0]) is not Tensor or x.is_nested or not is_lora_layer(layer):
            return None
        active = _active_adapters(layer)
        if layer.disable_adapters or layer.merged or not active or not all(_is_fusible(layer, name) for name in active):
            return None
        # Nothing scales the gradients of a wider adapter, and they would vanish in float16.
        is_unscaled_half = x.dtype == torch.float16 and not torch.is_autocast_enabled(x.device.type)
        if is_unscaled_half and any(layer.lora_A[name].weight.dtype != x.dtype for name in active):
            return None
        return "LoRA", _run_adapters


INTEGRATIONS.append(Peft())


def _active_adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _run_adapters(_stock: object, layer: Any, args: tuple[Tensor], _kwargs: object) -> Any:
    (x,) = args
    output, plan = layer.base_layer(x), Plan()
    for name in _active_adapters(layer):
        down, up, dropout = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
        drop = None
        if type(dropout) is not nn.Identity and dropout.training:
            size, offset = window_of(x, dropout._shard_dim, dropout._shard_index, dropout._shard_count)
            drop = Dropout(dropout.p, key_for(x, dropout.p, dropout.portable), size, offset)
        output = plan.lora(x, down, up, layer.scaling[name], drop, base=output)
    return plan.run(output)[0]


def _is_fusible(layer: Any, name: str) -> bool:
    dropout = layer.lora_dropout[name]
    is_absent = type(dropout) is nn.Identity and methods.is_unhooked(dropout)
    gemms = (layer.lora_A[name], layer.lora_B[name])
    has_gemms = all(fusible.is_linear(each) and each.bias is None for each in gemms)
    is_usual = name not in layer.lora_variant and isinstance(layer.scaling[name], int | float)
    return is_usual and has_gemms and (is_absent or fusible.is_dropout(dropout))
