"""Where 0.1 kept the functions, and so where its pickles look for them."""

from leanops import (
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

__all__ = [
    "bias_add",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "cudnn_dropout",
    "dropout",
    "dropout_",
    "dropout_mask",
    "new_key",
    "scaled_dot_product_attention",
    "value",
]
