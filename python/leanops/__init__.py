"""Fused transformer ops with reproducible dropout, and `convert`, which puts them in a model."""

from leanops import _compat, _pickles, distributed, nn
from leanops._convert.capture.tracing import fused_tracing
from leanops._convert.conversion import convert
from leanops._convert.explanation import explain
from leanops._convert.restoration import restore
from leanops._convert.rules import register_rule
from leanops._cudnn_dropout_state import CudnnDropoutState
from leanops._loader import __version__, cmake_prefix_path
from leanops._ops.bias_add import bias_add
from leanops._ops.bias_dropout_add import bias_dropout_add
from leanops._ops.bias_dropout_add_norm import bias_dropout_add_norm
from leanops._ops.cross_entropy import cross_entropy
from leanops._ops.cudnn_dropout import cudnn_dropout
from leanops._ops.dropout import dropout, dropout_
from leanops._ops.dropout_mask import dropout_mask
from leanops._ops.gated import gated
from leanops._ops.linear import linear
from leanops._ops.linear_cross_entropy import linear_cross_entropy
from leanops._ops.lora_linear import lora_linear
from leanops._ops.new_key import new_key
from leanops._ops.norm import norm
from leanops._ops.rotary import rotary
from leanops._ops.scaled_dot_product_attention import scaled_dot_product_attention
from leanops._ops.value import value
from leanops._ops.varlen_attention import varlen_attention

__all__ = [
    "CudnnDropoutState",
    "__version__",
    "bias_add",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "cmake_prefix_path",
    "convert",
    "cross_entropy",
    "cudnn_dropout",
    "distributed",
    "dropout",
    "dropout_",
    "dropout_mask",
    "explain",
    "fused_tracing",
    "gated",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "new_key",
    "nn",
    "norm",
    "register_rule",
    "restore",
    "rotary",
    "scaled_dot_product_attention",
    "value",
    "varlen_attention",
]

_compat.register()
_pickles.register()
