"""A file for each op: its typed function, and the description from which its rules in Python follow."""

from leanops._ops import (
    bias_add,
    bias_dropout_add,
    bias_dropout_add_norm,
    cross_entropy,
    cudnn_dropout,
    dropout,
    dropout_mask,
    gated,
    linear,
    lora_linear,
    new_key,
    norm,
    rotary,
    scaled_dot_product_attention,
    value,
)

OPS = (
    bias_add.OP,
    bias_dropout_add.OP,
    bias_dropout_add_norm.OP,
    cross_entropy.OP,
    cudnn_dropout.OP,
    dropout.OP,
    dropout.IN_PLACE,
    dropout_mask.OP,
    gated.OP,
    linear.OP,
    lora_linear.OP,
    new_key.OP,
    norm.OP,
    rotary.OP,
    scaled_dot_product_attention.OP,
    value.OP,
)
