"""A file for each op: its typed function, and the description from which its rules in Python follow."""

from leanops._ops import (
    bias_add,
    bias_dropout_add,
    bias_dropout_add_norm,
    cudnn_dropout,
    dropout,
    dropout_mask,
    linear,
    new_key,
    norm,
    scaled_dot_product_attention,
    value,
)

OPS = (
    bias_add.OP,
    bias_dropout_add.OP,
    bias_dropout_add_norm.OP,
    cudnn_dropout.OP,
    dropout.OP,
    dropout.IN_PLACE,
    dropout_mask.OP,
    linear.OP,
    new_key.OP,
    norm.OP,
    scaled_dot_product_attention.OP,
    value.OP,
)
