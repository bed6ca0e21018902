"""A stack of small blocks, stock and converted, for the tests of capture."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from model_table import ops_of
from own_models import WIDTH, batch, give_torch_our_masks, pair, results


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.drop = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.25)

    def forward(self, x):
        return self.drop(self.widen(x))

    def widen(self, x):
        return self.act(self.up(x))


def finish(x):
    return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.norm, self.p = FeedForward(), nn.LayerNorm(WIDTH), 0.5

    def forward(self, x):
        return finish(self.norm(x + F.dropout(self.mlp(x), self.p, self.training)))


def stack(layer=Layer, device="cpu"):
    """Stock and converted. Each layer is a block."""
    model = nn.Sequential(layer(), layer())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return pair(model, device, portable=device == "cuda")


def with_step(step):
    """A class of layers, with graphs of its own, that pass their input through `step(self, x)` first."""

    class Stepping(Layer):
        def forward(self, x):
            return super().forward(step(self, x))

    return Stepping


@contextlib.contextmanager
def our_masks():
    with pytest.MonkeyPatch.context() as patch:
        give_torch_our_masks(patch)
        yield


def assert_as_stock(stock, model, x=None, call=lambda model, x: model(x)):
    x = batch() if x is None else x
    actual = results(model, x, functools.partial(call, model))
    with our_masks():
        assert_close(actual, results(stock, x, functools.partial(call, stock)))


def is_fused(model, x=None):
    """Whether every layer ran as one graph."""
    x = (batch() if x is None else x).requires_grad_()
    model(input=x)  # A capture would show in the profile.
    return "aten::layer_norm" not in ops_of(model, {"input": x})


@contextlib.contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def with_tensor_hook(self, x):
    x = x.sin()
    x.register_hook(lambda gradient: gradient * 2)
    return x


UNTRACEABLE = {
    "branch": lambda self, x: x if x.sum() > 0 else -x,
    "print": lambda self, x: print("called") or x,
    "numpy": lambda self, x: x * float(x.detach().numpy().std()),
    "function": lambda self, x: Doubles.apply(x),
    "tensor_hook": with_tensor_hook,
    "checkpoint": lambda self, x: checkpoint(self.mlp, x, use_reentrant=False),
    "reentrant": lambda self, x: checkpoint(self.mlp, x, use_reentrant=True),
}
