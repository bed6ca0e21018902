"""`restore` undoes `convert`."""

import pickle

import pytest
from torch import nn
from torch.testing import assert_close

import leanops
from leanops._convert import rules
from model_table import each_family, results_of
from own_models import WIDTH, Block, Net, batch, pair, results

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


def test_restore_keeps_a_class_that_another_tool_has_made():
    stock, model = pair(Net())
    wrapped = type("Wrapped", (Block,), {})
    stock.blocks[1].__class__ = model.blocks[1].__class__ = wrapped
    assert anatomy(leanops.restore(model)) == anatomy(stock)


@pytest.mark.parametrize("function", [leanops.restore, leanops.explain])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match=rf"{function.__name__}: model must be a torch.nn.Module, but got dict"):
        function({})
