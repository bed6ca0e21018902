"""The quantised linear layers of bitsandbytes and torchao. Each is one call in its block's graph."""

from typing import Any

from torch import Tensor, nn

from leanops._convert.capture.integration import INTEGRATIONS, Integration, Opaque, Result
from leanops._convert.integrations import four_bit_layers, linear_calls
from leanops._convert.integrations.linear_calls import in_autocasts_dtype, in_inputs_dtype, opaque_linear
from leanops._patches import home_of
from leanops._torch.modules import own_parameter

_BITSANDBYTES = "bitsandbytes.nn.modules"


class QuantisedLayers(Integration):
    """Knows a layer by the code of its `forward`, so that a subclass or a patch with other code is not taken for it."""

    def opaque(self, callee: Any) -> Opaque | None:
        """Is asked of each such layer in each call."""
        if not linear_calls.is_linear_leaf(callee):
            return None
        if linear_calls.has_torchs_forward(callee):
            return _of_torchao(callee)
        if home_of(forward := type(callee).forward) != _BITSANDBYTES:
            return None
        if forward.__qualname__ == "Linear4bit.forward":
            opaque = opaque_linear("4-bit", callee, in_inputs_dtype, is_row_wise=True)
            return opaque if opaque.has_trained_weights else opaque._replace(four_bit=four_bit_layers.describe(callee))
        if forward.__qualname__ == "Linear8bitLt.forward":
            # A column is an outlier if it is large in any row.
            return opaque_linear("8-bit", callee, _of_8_bits, is_row_wise=vars(callee)["state"].threshold == 0)
        return None


INTEGRATIONS.append(QuantisedLayers())


def _of_torchao(layer: nn.Module) -> Opaque | None:
    weight = own_parameter(layer, "weight")
    if not type(weight).__module__.startswith("torchao.") or not linear_calls.is_function_torchs():
        return None
    kind = type(weight).__name__
    is_dequantised = kind in ("NF4Tensor", "IntxUnpackedToInt8Tensor")
    # An input that is quantised too may have one scale for all rows.
    keeps_input = kind in ("Int8Tensor", "Float8Tensor") and getattr(weight, "act_quant_kwargs", True) is None
    # Float8 adds its bias after the GEMM, which undoes autocast's downcast.
    ends_with_gemm = is_dequantised or (keeps_input and kind == "Float8Tensor" and layer.bias is None)
    predict = in_autocasts_dtype if ends_with_gemm else in_inputs_dtype
    return opaque_linear("quantised", layer, predict, is_row_wise=is_dequantised or keeps_input)


def _of_8_bits(layer: nn.Linear, x: Tensor, /) -> Result:
    """To train on the CPU, it dequantises the weight for torch's GEMM."""
    return (in_autocasts_dtype if layer.training and x.is_cpu else in_inputs_dtype)(layer, x)
