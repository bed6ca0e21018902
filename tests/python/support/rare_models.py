"""A model with each of the rarer things that a pickle can name. Stored pickles name these classes."""

import torch
from torch import nn
from torch.nn import functional as F

import leanops


class DropPath(nn.Module):
    """0.2.0 routed this one, for its name, and not the next."""

    def forward(self, x):
        return x * (torch.rand(x.size(0), 1, 1) + 0.5) if self.training else x


class SkipBranch(nn.Module):
    def forward(self, x):
        return x * (torch.rand(x.size(0), 1, 1) + 0.5) if self.training else x


class OwnDropout(nn.Dropout):
    pass


class OwnAttention(nn.MultiheadAttention):
    pass


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = OwnDropout(0.2)

    def forward(self, x):
        return x + self.dropout(x)


class Doubling(Residual):
    """What a rule makes of a `Residual`. In training it also drops by a function."""

    def forward(self, x):
        return F.dropout(x, 0.1, self.training) + self.dropout(x)


class OwnResidual(Residual):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.extra_key = nn.MultiheadAttention(8, 2, 0.3, add_bias_kv=True, batch_first=True)
        self.attention = OwnAttention(8, 2, 0.2, batch_first=True)
        self.rest = nn.Sequential(nn.Linear(8, 8), DropPath(), SkipBranch(), nn.Dropout1d(0.2))

    def forward(self, x):
        x = self.extra_key(x, x, x)[0]
        return self.rest(self.attention(x, x, x, need_weights=False)[0])


def converted(variant):
    """A sharded one still awaits its audit."""
    torch.manual_seed(0)
    leanops.register_rule(Residual, lambda _: Doubling)
    model = nn.Sequential(Block(), Block(), Residual(), OwnResidual(), leanops.nn.Dropout(0.1))
    leanops.convert(model, portable=variant == "portable")
    if variant == "sharded":
        leanops.distributed.shard_batch(model, 1, 2)
    return model


def seeded_output(model):
    torch.manual_seed(3)
    with torch.compiler.set_stance("force_eager"):
        return model(torch.randn(4, 3, 8)).detach()
