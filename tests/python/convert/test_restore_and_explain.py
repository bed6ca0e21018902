"""`restore` undoes `convert`, and `explain` and the log say what it did."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import leanops
from leanops._convert import rules
from model_table import MODELS, each_family, results_of
from own_models import WIDTH, Block, Calls, Net, batch, pair, results, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


def anatomy(model):
    return [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]


@each_family
def test_a_restored_model_is_the_stock_one(row):
    stock, model = row.pair(0.1, portable=True)
    leanops.distributed.shard_batch(model, 1, 2)
    assert leanops.restore(model) is model
    assert anatomy(model) == anatomy(stock)
    assert b"leanops" not in pickle.dumps(model)
    assert_close(results_of(model, row.arguments()), results_of(stock, row.arguments()), rtol=0, atol=0)


class Light(nn.Dropout):
    pass


class FastBlock(Block):
    pass


def test_restore_undoes_routing_subclasses_and_rules_but_keeps_the_users_own_leanops_modules(monkeypatch):
    monkeypatch.setattr(rules, "_registered", dict(rules._registered))
    leanops.register_rule(Block, lambda _: FastBlock)
    net = Net()
    net.blocks.extend([Light(), nn.Dropout1d(), leanops.nn.Dropout(), nn.TransformerEncoderLayer(WIDTH, 2, 8)])
    stock, model = pair(net)
    expected = results(model, batch())
    assert isinstance(model.blocks[0], FastBlock)
    leanops.restore(model)
    assert anatomy(model) == anatomy(stock)
    assert_close(results(model, batch()), results(stock, batch()))
    assert_close(results(leanops.convert(model), batch()), expected)


def test_restore_refuses_a_class_that_another_tool_has_made_and_changes_nothing():
    _, model = pair(Net())
    model.blocks[1].__class__ = type("Wrapped", (type(model.blocks[1]),), {})
    before = anatomy(model)
    with pytest.raises(ValueError, match=r"restore: model\.blocks\.1 must have the class that convert gave it"):
        leanops.restore(model)
    assert anatomy(model) == before


@pytest.mark.parametrize("function", [leanops.restore, leanops.explain])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match=rf"{function.__name__}: model must be a torch.nn.Module, but got dict"):
        function({})


def test_explain_tells_what_ran_fused_and_why_the_rest_did_not(device):
    row = MODELS["bert"]
    _, model = row.pair(0.1, device, portable=device == "cuda")
    model.encoder.layer[1].output.LayerNorm.register_forward_hook(lambda *_: None)
    report = leanops.explain(model, **row.arguments(device))
    text = str(report)
    assert "2 x BertLayer: product + bias + dropout + residual + layer norm (model.encoder.layer.0)" in text
    assert "1 x BertAttention: attention (model.encoder.layer.1.attention)" in text
    assert (
        "1 x LayerNorm: norm, because BertOutput ran its stock code: its LayerNorm has hooks, or a forward of its own "
        "(model.encoder.layer.1.output.LayerNorm)"
    ) in text
    assert sum(line.calls for line in report.routed if "attention" in line.what) == 2
    assert text.endswith("Random ops that are not leanops': none")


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
