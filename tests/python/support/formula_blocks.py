"""A block that runs any formula, and its results with their gradients."""

import pytest
import torch
from torch import nn

import own_models

BATCH, LENGTH, HEADS, WIDTH = 3, 5, 2, 16
P = 0.25


class Formula(nn.Module):
    """A block whose code is a function of itself and x."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.wide, self.norm, self.drop = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(P)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        self.w, self.v = nn.Parameter(torch.empty(WIDTH)), nn.Parameter(torch.empty(WIDTH))
        self.table = nn.Parameter(torch.empty(HEADS, LENGTH, LENGTH))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)
        self.register_buffer("cos", torch.randn(LENGTH, WIDTH // HEADS))
        self.register_buffer("sin", torch.randn(LENGTH, WIDTH // HEADS))
        self.register_buffer("later", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))
        self.register_buffer("labels", torch.randint(WIDTH, (BATCH * LENGTH,)).index_fill(0, torch.tensor(1), -100))

    def forward(self, x):
        return self.function(self, x)


def results(model, x, autocast=False):
    model.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(2)
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        outputs = model(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(3)
    torch.autograd.backward(outputs, [torch.randn(each.shape, generator=generator).to(each) for each in outputs])
    return [*outputs, x.grad, *(each.grad for each in model.parameters())]


def stock_results(model, x, autocast=False):
    with pytest.MonkeyPatch.context() as patch:
        own_models.give_torch_our_masks(patch)
        return results(model, x, autocast)
