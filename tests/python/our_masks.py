"""Has stock code keep its own places and rates, but drop by keys from the CPU's generator, as a portable model does."""

import math
from unittest import mock

import torch
from torch.nn import functional as F

import leanops


def dropout(x, p=0.5, training=True, inplace=False):
    if not training or p == 0:
        return x
    return x * leanops.dropout_mask(x.shape, p, leanops.new_key()).to(x.device) / (1 - p)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    scores = query @ key.mT * (scale or query.size(-1) ** -0.5)
    if is_causal:
        attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return dropout(scores.softmax(-1), dropout_p) @ value


def in_stock_code():
    return mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attention)
