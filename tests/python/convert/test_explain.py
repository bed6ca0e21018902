"""`explain` and the log say what `convert` did, and change nothing."""

import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import leanops
from model_table import MODELS, transformers
from own_models import WIDTH, Block, Calls, batch, pair, warnings_in


def test_explain_tells_what_ran_fused_and_why_the_rest_did_not(device):
    row = MODELS["bert"]
    _, model = row.pair(0.1, device, portable=device == "cuda")
    model.encoder.layer[1].output.LayerNorm.register_forward_hook(lambda *_: None)
    report = leanops.explain(model, **row.arguments(device))
    text = str(report)
    assert "2 x BertLayer: GEMM + bias + dropout + residual + layer norm (model.encoder.layer.0)" in text
    assert "1 x BertAttention: attention (model.encoder.layer.1.attention)" in text
    assert (
        "1 x LayerNorm: norm, because BertOutput ran its stock code: its LayerNorm has hooks, or a forward of its own "
        "(model.encoder.layer.1.output.LayerNorm)"
    ) in text
    assert sum(line.calls for line in report.routed if "attention" in line.what) == 2
    assert "Random ops that are not leanops': none" in text.splitlines()


def test_explain_names_every_random_op_that_is_not_ours_and_changes_nothing():
    noise = Calls(lambda x: x + torch.randn_like(x))
    stock, model = pair(nn.Sequential(Block(), nn.BatchNorm1d(6), noise, nn.GRU(WIDTH, WIDTH, 2, dropout=0.5)))
    state, buffers = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    assert [line.modules for line in leanops.explain(model, batch()).random] == [["model.2"], ["model.3"]]
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(model.state_dict(), buffers, rtol=0, atol=0)
    assert {line.kind for line in leanops.explain(stock, batch()).random} == {"Block", "Dropout", "Calls", "GRU"}
    assert [line.what for line in leanops.explain(model.eval(), batch()).random] == ["aten::randn_like"]


def test_default_logging_says_once_when_there_is_nothing_to_do(caplog):
    leanops.convert(leanops.convert(nn.Dropout()))
    assert not warnings_in(caplog)
    leanops.convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2)))(torch.randn(2, 3, 8, 8))
    assert warnings_in(caplog) == ["leanops.convert: found nothing to convert"]


class Restless(nn.Module):
    """Its forward changes all that it can."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(WIDTH, WIDTH), nn.Embedding(4, WIDTH, max_norm=0.1)
        self.register_buffer("mean", torch.zeros(()))
        self.calls, self.total, self.past, self.stats = 0, torch.zeros(()), [], types.SimpleNamespace(calls=0)
        self.dice, self.generator = random.Random(0), torch.Generator().manual_seed(0)

    def forward(self, x, log):
        self.mean = 0.9 * self.mean + x.mean().detach()
        self.calls, self.stats.calls, self.is_warm = self.calls + 1, self.stats.calls + 1, hasattr(self, "is_warm")
        self.total += 1
        self.past.append(1)
        log["calls"] += 1
        self.linear.bias.data = self.linear.bias.data * 2
        self.linear.weight.data.mul_(2)
        noise = self.dice.random() + random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        count = self.mean + self.calls + self.stats.calls + self.is_warm + self.total + len(self.past) + log["calls"]
        return self.linear(x.mul_(2)) + self.table.weight.sum() + self.table(torch.arange(4)).sum() + noise + count


def test_explain_leaves_attributes_weights_arguments_and_every_generator_as_they_were():
    def next_output(model, first):
        random.seed(0), np.random.seed(0)
        x, log = batch(), {"calls": 0}
        first(model, x, log)
        return model(x, log)

    stock, model = pair(Restless())
    assert_close(next_output(model, leanops.explain), next_output(stock, lambda *_: None))


def test_explain_leaves_a_key_value_cache_empty_and_the_parts_of_a_block_captured():
    row = MODELS["gpt2"]
    _, model = row.pair()
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: None)
    cache = transformers.DynamicCache()
    reports = [leanops.explain(model, row.arguments()["input_ids"], past_key_values=cache) for _ in range(2)]
    assert cache.get_seq_length() == 0
    assert reports[0] == reports[1]
    assert {"GPT2Block", "GPT2MLP"} <= {line.kind for line in reports[1].fused}


def test_a_compiled_function_runs_compiled_during_and_after_explain():
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    model = leanops.convert(nn.Sequential(Calls(torch.compile(lambda x: x.tanh() * 30, backend=backend))))
    for call in (functools.partial(leanops.explain, model), model) * 2:
        call(batch())
    assert len(runs) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_explain_names_flex_attention_and_leaves_it_working():
    model = leanops.convert(nn.Sequential(Calls(lambda x: flex_attention(x, x, x))))
    x = torch.randn(1, 2, 16, 16)
    with torch.no_grad():
        assert "attention" in str(leanops.explain(model, x).stock)
        assert_close(model(x), nn.functional.scaled_dot_product_attention(x, x, x))


def test_explain_lists_the_costly_ops_that_stay_stock():
    def experts(x):
        weights, ends = torch.ones(2, WIDTH, WIDTH), torch.tensor([8, 24], dtype=torch.int32)
        return nn.functional.grouped_mm(x.flatten(0, 1), weights, offs=ends)

    model = leanops.convert(nn.Sequential(nn.Conv1d(6, 6, 1), Calls(lambda x: x @ x.mT @ x), Calls(experts)))
    found = {(line.what.partition(",")[0], line.calls) for line in leanops.explain(model, batch().float()).stock}
    assert found == {("convolution", 1), ("matmul", 2), ("grouped GEMM", 1)}


def test_a_pass_under_a_flop_counter_gives_no_warning(caplog):
    _, model = pair(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()))
    with FlopCounterMode(display=False) as counter:
        model(batch())
    assert counter.get_total_flops() == 2 * batch().numel() * WIDTH
    assert leanops.explain(model, batch()).fused
    assert not warnings_in(caplog)
