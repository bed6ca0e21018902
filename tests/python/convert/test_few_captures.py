"""An ordinary job needs few captures, and none takes long."""

import itertools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import leanops
from captured_blocks import Layer, assert_as_stock, is_fused, stack, with_step
from leanops._convert.capture import allow_list, runner
from own_models import WIDTH, batch, pair, results, warnings_in


def test_a_scheduled_rate_is_an_argument_of_one_graph(device, captures, caplog):
    stock, model = stack(with_step(lambda self, x: x), device)
    for step in range(1, 7):
        for index, layer in enumerate((*stock, *model)):
            layer.p, layer.mlp.drop.p = 0.1 * step, 0.05 * step + 0.1 * (index % 2)
        assert_as_stock(stock, model, batch(device))
    assert captures.call_count <= 3
    assert is_fused(model, batch(device))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("p", [0.0, 1.0, 0, -0.5, 1.5])
def test_a_graph_for_any_rate_does_not_take_one_at_or_past_the_ends(p):
    stock, model = stack()
    for rate in (0.2, 0.3, p):
        for layer in (*stock, *model):
            layer.p = layer.mlp.drop.p = rate
        if 0 < rate < 1:
            assert_as_stock(stock, model)
        elif rate in (0, 1):
            torch.testing.assert_close(results(model, batch()), results(stock, batch()))
        else:
            with pytest.raises(ValueError, match="between 0 and 1"):
                model(batch())


def test_attention_takes_a_scheduled_rate(device, captures):
    def attend(self, x):
        heads = x[:, None]
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), dropout_p=self.attention_dropout)[:, 0]

    _, model = stack(with_step(attend), device)
    for rate in (0.1, 0.2, 0.3, 0.4):
        for layer in model:
            layer.attention_dropout = rate
        actual = results(model, batch(device))
        with torch.overrides.BaseTorchFunctionMode():  # The routed stock code.
            torch.testing.assert_close(actual, results(model, batch(device)))
    assert captures.call_count == 2


def test_a_ramp_of_drop_path_rates_needs_two_graphs(captures):
    class DropsPaths(Layer):
        def forward(self, x):
            keep = 1 - self.drop_prob
            return x + self.norm(x) * x.new_empty(len(x), 1, 1).bernoulli_(keep).div_(keep)

    layers = nn.Sequential(*(DropsPaths() for _ in range(6)))
    for index, layer in enumerate(layers):
        layer.drop_prob = 0.1 * (index + 1)
    assert_as_stock(*pair(layers))
    assert captures.call_count == 2


def test_a_rate_that_decides_a_shape_or_a_branch_gets_a_graph_for_each_outcome():
    def step(self, x):
        kept = int(x.size(1) * self.keep_rate)
        return x[:, :kept] if self.keep_rate > 0.6 else -x[:, :kept]

    stock, model = stack(with_step(step))
    for rate in (0.9, 0.7, 0.95, 0.59):
        for layer in (*stock, *model):
            layer.keep_rate = rate
        assert_as_stock(stock, model)


def test_any_other_float_stays_a_constant_for_the_patterns():
    stock, model = stack(with_step(lambda self, x: x))
    for eps in (0.1, 0.2, 0.3):
        for layer in (*stock, *model):
            layer.norm.eps = eps
        assert_as_stock(stock, model)
        assert is_fused(model)


def test_a_rate_that_cannot_be_a_symbol_stays_a_constant(caplog):
    stock, model = stack(with_step(lambda self, x: x * {0.25: 2, 0.5: 3}[self.rate] * len(self.rate.hex())))
    for rate in (0.25, 0.5):
        for layer in (*stock, *model):
            layer.rate = rate
        assert_as_stock(stock, model)
    assert not warnings_in(caplog)


@pytest.mark.slow
def test_an_adapters_strength_is_an_argument(captures):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
    models = stock, model = pair(peft.inject_adapter_in_model(config, stack(with_step(lambda self, x: x))[0]))
    for strength in (1.0, 0.9, 0.8, -2.0):
        for layer in (*models[0], *models[1]):
            layer.mlp.up.set_scale("default", strength)
        assert_as_stock(stock, model)
    assert captures.call_count == 2
    assert any("LoRA" in line.what for line in leanops.explain(model, batch().requires_grad_()).fused)


def test_modes_and_batches_of_one_do_not_use_up_the_captures(caplog, monkeypatch):
    monkeypatch.setattr(runner, "MOST_CAPTURES", 3)
    stock, model = stack(with_step(lambda self, x: x))
    for size, is_training, has_grad in itertools.product([(4, 6), (3, 5), (1, 7)], [True, False], [True, False]):
        with torch.set_grad_enabled(has_grad):
            model.train(is_training)(torch.randn(*size, WIDTH).double().requires_grad_(has_grad))
    assert not warnings_in(caplog)
    assert_as_stock(stock, model.train())


@pytest.mark.slow
def test_training_evaluation_and_a_last_batch_of_one_take_four_captures(captures):
    from architectures import build

    model = leanops.convert(build("bert", "SequenceClassification", p=0.1, intermediate_size=40))
    for is_training, rows, length in [(1, 4, 12), (1, 4, 20), (1, 3, 9), (0, 8, 14), (0, 2, 11), (1, 1, 7), (1, 4, 12)]:
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[1:, -2:] = 0
        with torch.set_grad_enabled(bool(is_training)):
            model.train(bool(is_training))(torch.randint(61, (rows, length)), attention_mask=mask)
    assert max(Counter(type(call.args[3]) for call in captures.call_args_list).values()) == 4


def test_a_capture_stops_at_a_long_loop_and_the_parts_are_fused(captures, caplog, monkeypatch):
    def recur(self, x):
        for _ in range(10 * x.size(1)):
            x = x.sin()
        return x

    monkeypatch.setattr(allow_list, "MOST_CALLS", 30)
    stock, model = stack(with_step(recur))
    for length in (6, 7, 8):
        assert_as_stock(stock, model, torch.randn(4, length, WIDTH).double())
    assert [type(call.args[3]).__name__ for call in captures.call_args_list].count("Stepping") == 1
    assert ["it makes too many calls for one graph: over 30" in each for each in warnings_in(caplog)] == [True]
    assert {line.kind for line in leanops.explain(model, batch().requires_grad_()).fused} == {"FeedForward"}
