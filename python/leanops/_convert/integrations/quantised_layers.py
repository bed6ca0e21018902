"""The quantised linear layers of bitsandbytes and torchao. Each is one opaque call in its block's graph."""

from typing import Any

import torch
from torch import Tensor, nn

from leanops._convert.capture.integration import INTEGRATIONS, Integration, Opaque, Result
from leanops._patches import home_of
from leanops._torch.modules import ORDINARY_TENSORS, children_of, weight_and_bias

_BITSANDBYTES = "bitsandbytes.nn.modules"


class QuantisedLayers(Integration):
    """Knows a layer by the code of its `forward`, so that a subclass or a patch with other code is not taken for it."""

    def opaque(self, callee: Any) -> Opaque | None:
        """Is asked of each such layer in each call."""
        if not isinstance(callee, nn.Linear) or children_of(callee):
            return None
        forward = type(callee).forward
        weight, bias = weight_and_bias(callee)
        if forward is nn.Linear.forward:
            if type(weight) in ORDINARY_TENSORS or not type(weight).__module__.startswith("torchao."):
                return None
            # NF4 is dequantised for torch's GEMM. Other kinds may quantise the input, with one scale for all rows.
            is_row_wise = type(weight).__name__ == "NF4Tensor"
            name, predict = "quantised", _in_autocasts_dtype if is_row_wise else _in_inputs_dtype
        elif home_of(forward) != _BITSANDBYTES:
            return None
        elif forward.__qualname__ == "Linear4bit.forward":
            name, predict, is_row_wise = "4-bit", _in_inputs_dtype, True
        elif forward.__qualname__ == "Linear8bitLt.forward":
            # A column is an outlier if it is large in any row.
            name, predict, is_row_wise = "8-bit", _of_8_bits, vars(callee)["state"].threshold == 0
        else:
            return None
        is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        traits = callee.in_features, callee.out_features, callee.training
        return Opaque(f"{name} linear layer", predict, traits, is_trained, is_row_wise)


INTEGRATIONS.append(QuantisedLayers())


def _in_inputs_dtype(layer: nn.Linear, x: Tensor, /) -> Result:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1 and x.shape[-1] == layer.in_features):
        raise NotImplementedError
    return Result((*x.shape[:-1], layer.out_features), x.dtype)


def _in_autocasts_dtype(layer: nn.Linear, x: Tensor, /) -> Result:
    result, device = _in_inputs_dtype(layer, x), x.device.type
    return Result(result.shape, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else result


def _of_8_bits(layer: nn.Linear, x: Tensor, /) -> Result:
    """To train on the CPU, it dequantises the weight for torch's GEMM."""
    return (_in_autocasts_dtype if layer.training and x.is_cpu else _in_inputs_dtype)(layer, x)
