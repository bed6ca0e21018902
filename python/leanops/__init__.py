"""Dropout, bias and the ops around them, fused and at the speed of memory."""

from leanops import distributed, nn
from leanops._convert import convert, register_rule
from leanops._cudnn_dropout_state import CudnnDropoutState
from leanops._functions import (
    bias_add,
    bias_dropout_add,
    bias_dropout_add_norm,
    cudnn_dropout,
    dropout,
    dropout_,
    dropout_mask,
    new_key,
    scaled_dot_product_attention,
    value,
)
from leanops._loader import __version__, cmake_prefix_path

__all__ = [
    "CudnnDropoutState",
    "__version__",
    "bias_add",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "cmake_prefix_path",
    "convert",
    "cudnn_dropout",
    "distributed",
    "dropout",
    "dropout_",
    "dropout_mask",
    "new_key",
    "nn",
    "register_rule",
    "scaled_dot_product_attention",
    "value",
]
