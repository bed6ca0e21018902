"""Stochastic depth draws a number for each sample. What its code is called does not decide those numbers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from own_models import BATCH, batch, results, warnings_in, whole_and_joined

DRAWS = {
    "rand": lambda x: torch.rand(x.size(0), 1, 1, dtype=x.dtype, device=x.device),
    "rand_like": lambda x: torch.rand_like(x[:, :1, :1]),
    "uniform_": lambda x: x.new_empty(x.size(0), 1, 1).uniform_(),
    "bernoulli_": lambda x: x.new_empty(x.size(0), 1, 1).bernoulli_(0.5),
    "bernoulli": lambda x: torch.bernoulli(x.new_full((x.size(0), 1, 1), 0.5)),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def stack(name, draw):
    def forward(self, x):
        return x * (1 + draw(x)) if self.training else x

    cls = type(name, (nn.Module,), {"forward": forward})
    return nn.Sequential(*(cls() for _ in range(4)))


@each_draw
@pytest.mark.parametrize("name", ["DropPath", "SkipBranch"])
def test_they_stay_torchs_by_default(name, draw, device):
    stock, model = stack(name, draw), leanops.convert(stack(name, draw))
    assert_close(results(model, batch(device)), results(stock, batch(device)))


@each_draw
def test_in_a_portable_model_they_come_from_keys_under_any_name(draw, device):
    named, other = (leanops.convert(stack(name, draw), portable=True) for name in ("DropPath", "SkipBranch"))
    assert_close(results(named, batch(device)), results(other, batch()), check_device=False)
    assert not leanops.explain(other, batch(device)).random


@each_draw
@pytest.mark.parametrize("portable", [False, True])
def test_shards_join_to_what_one_process_draws(draw, portable, device, caplog):
    model, x = leanops.convert(stack("SkipBranch", draw), portable=portable), batch(device)
    assert_close(*whole_and_joined(model, lambda rows: model(x[rows])))
    assert not warnings_in(caplog)


def test_a_checkpoint_repeats_a_shards_draws():
    model = leanops.convert(stack("SkipBranch", DRAWS["rand"]))
    leanops.distributed.shard_batch(model, 1, BATCH)
    assert_close(results(model, batch(), lambda x: checkpoint(model, x, use_reentrant=False)), results(model, batch()))
