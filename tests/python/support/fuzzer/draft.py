"""The source of a block while it is being written."""

import itertools
import random
import textwrap

_TEMPLATE = """\
import math

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self):
        super().__init__()
{members}

    def forward(self, {arguments}):
        batch, length = x.shape[:2]
{body}


def inputs(batch, length, call):
    return dict(
{inputs}
    )
"""


class Draft:
    """Values are the names of variables. Between stages, the hidden state is [batch, length, width]."""

    def __init__(self, rng: random.Random, heads, head_width, dtype, autocast, rate):
        self.rng, self.heads, self.head_width, self.width = rng, heads, head_width, heads * head_width
        self.dtype, self.autocast, self.rate = dtype, autocast, rate
        self.members, self.body, self.inputs = [], [], {}
        self.values = []
        """Every floating tensor that has a name, which the block may also return or store."""
        self.states = ["x"]
        """Those of the hidden state's shape."""
        self.results = []
        self.linears = {}
        self._numbers = itertools.count()

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def usually(self, usual, *near_misses):
        return self.pick(*near_misses) if self.chance(0.12) else usual

    def name(self, stem):
        return f"{stem}{next(self._numbers)}"

    def let(self, expression, stem="t"):
        name = self.name(stem)
        self.body.append(f"{name} = {expression}")
        self.values.append(name)
        return name

    def unpack(self, expression, *stems):
        names = [self.name(stem) for stem in stems]
        self.body.append(f"{', '.join(names)} = {expression}")
        self.values += names
        return names

    def member(self, expression, stem):
        name = f"self.{self.name(stem)}"
        self.members.append(f"{name} = {expression}")
        return name

    def parameter(self, *shape):
        return self.member(f"nn.Parameter(torch.empty({shape}))", "weight")

    def buffer(self, expression):
        name = self.name("buffer")
        self.members.append(f"self.register_buffer({name!r}, {expression})")
        return f"self.{name}"

    def input(self, expression, stem):
        """Adds an argument, whose expression may read `batch`, `length` and the number of the `call`."""
        name = self.name(stem)
        self.inputs[name] = expression
        return name

    def random(self, *shape):
        return f"torch.randn({', '.join(map(str, shape))}).to({self.dtype})"

    def source(self):
        return _TEMPLATE.format(
            members=_indented(self.members),
            arguments=", ".join(self.inputs),
            body=_indented(self.body),
            inputs=_indented(f"{name}={expression}," for name, expression in self.inputs.items()),
        )


def _indented(lines):
    return textwrap.indent("\n".join(lines), " " * 8)
