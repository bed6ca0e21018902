"""Small models that call torch's dropout functions themselves, and ways to compare runs of them."""

import copy
import math
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import leanops

BATCH, LENGTH, WIDTH = 4, 6, 8


def batch(device="cpu"):
    return torch.randn(BATCH, LENGTH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(device)


def attend(x, p):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=p, is_causal=True).transpose(1, 2).flatten(2)


class Block(nn.Module):
    """Drops by a function in a method, by attention in a helper, and by a module."""

    def __init__(self, dropout=0.25):
        super().__init__()
        self.linear, self.drop, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout / 2), dropout

    def forward(self, x):
        x = x + attend(x, self.dropout if self.training else 0.0)
        return self.drop(self.mix(x))

    def mix(self, x):
        return F.dropout(self.linear(x), self.dropout, self.training).sin()


class Net(nn.Module):
    """Stored pickles name it and `Block`, so what the two compute must stay as it is."""

    def __init__(self, dropout=0.25):
        super().__init__()
        self.blocks, self.dropout = nn.Sequential(Block(dropout), Block(dropout)), dropout

    def forward(self, x):
        return nn.functional.dropout(self.blocks(x), p=self.dropout, training=self.training)


class Calls(nn.Module):
    """Applies a function that it holds."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.25)

    def forward(self, x, residual):
        return residual + self.dropout(x)


class FusedResidual(Residual):
    def forward(self, x, residual):
        return leanops.bias_dropout_add(x, None, residual, self.dropout.p, self.training)


def pair(model, device="cpu", **options):
    stock = model.to(device, torch.float64)
    return stock, leanops.convert(copy.deepcopy(stock), **options)


def results(model, x, call=None):
    """The output and every gradient, from a fixed seed."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(2)
    output = (model if call is None else call)(x)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(3)).to(output))
    return [output.detach(), x.grad, *(each.grad for each in model.parameters() if each.grad is not None)]


def whole_and_joined(model, run, join=0, **options):
    """The output for a whole batch, and those of its halves joined. `run` takes the rows to use."""
    outputs = []
    for index, count in ((0, 1), (0, 2), (1, 2)):
        leanops.distributed.shard_batch(model, index, count, **options)
        torch.manual_seed(2)
        outputs.append(run(slice(index * BATCH // count, (index + 1) * BATCH // count)))
    return outputs[0], torch.cat(outputs[1:], join)


def give_torch_our_masks(monkeypatch):
    """Stock code keeps its own places and rates, but drops by a key from the CPU's generator."""

    def dropout(x, p=0.5, training=True, inplace=False):
        if not training or p == 0:
            return x
        return x * leanops.dropout_mask(x.shape, p, leanops.new_key()).to(x.device) / (1 - p)

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        if enable_gqa:
            key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
        scores = query @ key.mT * (scale or query.size(-1) ** -0.5)
        if is_causal:
            attn_mask = torch.ones_like(scores, dtype=torch.bool).tril()
        if attn_mask is not None:
            scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return dropout(scores.softmax(-1), dropout_p) @ value

    monkeypatch.setattr(F, "dropout", dropout)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)


def halved(owner, name):
    original = getattr(owner, name)

    def patch(*args, **kwargs):
        output = original(*args, **kwargs)
        if isinstance(output, dict):
            return output
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    return mock.patch.object(owner, name, patch)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "leanops" and record.levelno >= 30]
