"""`register_rule`, and subclasses of the classes that `convert` knows."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import leanops
from model_table import MODELS, assert_same, ops_of, results_of
from own_models import FusedResidual, Residual

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


class Narrow(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 2, 8, 0.1, dtype=torch.float64)
        self.dropout2 = Light()


class Light(nn.Dropout):
    def __init__(self):
        super().__init__(0.05)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_subclass_that_only_builds_itself_differently_is_converted(duplicate):
    stock, arguments = Narrow().eval(), {"src": torch.randn(3, 2, 8).double()}
    converted = duplicate(leanops.convert(copy.deepcopy(stock)))
    assert (type(converted), type(converted.dropout2)) == (Narrow, Light)
    assert "leanops::_bias_dropout_add_norm" in ops_of(converted, arguments)
    assert_same(results_of(converted, arguments), results_of(stock, arguments))
    converted.dropout2 = leanops.nn.Dropout(0.05).eval()
    assert "leanops::_bias_dropout_add_norm" in ops_of(converted, arguments)
    assert_same(results_of(converted, arguments), results_of(stock, arguments))


def test_a_subclass_with_its_own_forward_is_left_working_and_reported(report):
    class Negated(nn.TransformerEncoderLayer):
        def forward(self, src):
            return -super().forward(src)

    class AlwaysOn(nn.Dropout):
        def forward(self, x):
            return nn.functional.dropout(x, self.p)

    model, x = nn.Sequential(Negated(8, 2, 8, 0.0), AlwaysOn(0.0)), torch.randn(3, 2, 8)
    expected = model(x)
    assert type(leanops.convert(model)[0]) is Negated
    assert "did not fuse AlwaysOn, because it is a subclass of Dropout with its own forward" in report()
    assert (
        "left Negated as it was, because it is a subclass of TransformerEncoderLayer with its own forward" in report()
    )
    assert_same(model(x), expected)


@pytest.mark.parametrize(("family", "name"), [("bert", "encoder.layer.0.output"), ("pre_norm", "decoder.layers.0")])
def test_a_class_whose_code_has_changed_runs_that_code(family, name, monkeypatch, report):
    row = MODELS[family]
    stock = row.stock()
    cls = type(stock.get_submodule(name))
    original = cls.forward

    @functools.wraps(original)
    def forward(*args, **kwargs):
        return original(*args, **kwargs) + 1

    monkeypatch.setattr(cls, "forward", forward)
    converted = leanops.convert(copy.deepcopy(stock))
    assert_same(results_of(converted, row.arguments()), results_of(stock, row.arguments()))
    # Torch's layers have a rule, which knows only torch's code. Any other block is captured as it is.
    assert (f"code of {cls.__name__} is not a version that leanops recognises" in report()) == (family == "pre_norm")
    assert ("WARNING" in report()) == (family == "pre_norm")


def test_a_registered_rule_converts_its_blocks_or_says_why_not(report):
    leanops.register_rule(Residual, lambda block: FusedResidual if block.training else "it is in eval")
    model = leanops.convert(nn.ModuleList([Residual(), Residual().eval()]))
    assert [type(block) for block in model] == [FusedResidual, Residual]
    assert "INFO leanops.convert: fused FusedResidual (model.0)" in report()
    assert "WARNING leanops.convert: left Residual as it was, because it is in eval (model.1)" in report()
    leanops.convert(model)
    assert report().count("FusedResidual") == 1


def test_a_registered_rule_takes_the_place_of_ours():
    leanops.register_rule(nn.MultiheadAttention, lambda _: "I need it as it is")
    assert type(leanops.convert(nn.TransformerEncoderLayer(8, 2)).self_attn) is nn.MultiheadAttention
