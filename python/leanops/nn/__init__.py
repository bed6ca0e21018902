"""The ops as modules. All of them script, trace, save and load."""

from leanops.nn._bias import Bias
from leanops.nn._bias_dropout_add import BiasDropoutAdd
from leanops.nn._bias_dropout_add_norm import BiasDropoutAddNorm
from leanops.nn._cudnn_dropout import CudnnDropout
from leanops.nn._dropout import Dropout
from leanops.nn._scaled_dot_product_attention import ScaledDotProductAttention
from leanops.nn._value import Value

__all__ = [
    "Bias",
    "BiasDropoutAdd",
    "BiasDropoutAddNorm",
    "CudnnDropout",
    "Dropout",
    "ScaledDotProductAttention",
    "Value",
]
