"""A captured block stays the user's: it follows every change, and whatever cannot be captured runs as it did."""

import contextlib
import copy
import gc
import inspect
import pickle
import random
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import captured_blocks
import leanops
from captured_blocks import (
    UNTRACEABLE,
    FeedForward,
    Layer,
    assert_as_stock,
    is_fused,
    our_masks,
    replaced,
    stack,
    with_step,
)
from leanops._convert import patterns, rules
from leanops._convert.capture import runner
from model_table import MODELS, assert_same, results_of
from own_models import WIDTH, batch, halved, pair, results, warnings_in


def test_one_graph_serves_all_layers_and_other_models_in_silence(device, captures, caplog):
    layer = with_step(lambda self, x: x)
    for _ in range(2):
        stock, model = stack(layer, device)
        assert_as_stock(stock, model, batch(device))
        assert is_fused(model, batch(device))
    assert captures.call_count == 1
    assert not warnings_in(caplog)


def doubled_output(module, inputs, output):
    return output * 2


@contextlib.contextmanager
def frozen(module):
    yield module.requires_grad_(False)
    module.requires_grad_(True)


@contextlib.contextmanager
def parametrised(module):
    yield nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
    nn.utils.parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)


@contextlib.contextmanager
def own_call(cls):
    cls.__call__ = lambda self, x: nn.Module.__call__(self, x) / 2
    yield
    del cls.__call__


every_module = nn.modules.module


CHANGES = {
    "hook": lambda layer: layer.mlp.up.register_forward_hook(doubled_output),
    "pre_hook": lambda layer: layer.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
    "backward_hook": lambda layer: layer.mlp.act.register_full_backward_hook(lambda _, x, __: (x[0] * 2,)),
    "backward_pre_hook": lambda layer: layer.mlp.drop.register_full_backward_pre_hook(lambda _, x: (x[0] * 2,)),
    "block_hook": lambda layer: layer.register_forward_hook(doubled_output),
    "tensor_hook": lambda layer: layer.mlp.up.bias.register_hook(lambda gradient: gradient * 2),
    "global_hook": lambda _: every_module.register_module_forward_hook(doubled_output),
    "own_forward": lambda layer: halved(layer.mlp.up, "forward"),
    "own_method": lambda layer: halved(layer.mlp, "widen"),
    "block_forward": lambda _: halved(Layer, "forward"),
    "class_method": lambda _: halved(FeedForward, "widen"),
    "class_call": lambda _: own_call(FeedForward),
    "global_function": lambda _: mock.patch.object(captured_blocks, "finish", torch.sin),
    "torch_class": lambda _: halved(nn.GELU, "forward"),
    "torch_function": lambda _: halved(F, "layer_norm"),
    "torch_builtin": lambda _: halved(torch, "layer_norm"),
    "module_rate": lambda layer: replaced(layer.mlp.drop, "p", 0.75),
    "function_rate": lambda layer: replaced(layer, "p", 0.0),
    "flag": lambda layer: replaced(layer.mlp.drop, "training", False),
    "eps": lambda layer: replaced(layer.norm, "eps", 0.5),
    "parameter": lambda layer: replaced(layer.mlp.up, "weight", nn.Parameter(torch.eye(WIDTH).double())),
    "data": lambda layer: replaced(layer.mlp.up.weight, "data", torch.eye(WIDTH).double()),
    "no_bias": lambda layer: replaced(layer.mlp.up, "bias", None),
    "frozen": lambda layer: frozen(layer.mlp),
    "parametrised": lambda layer: parametrised(layer.mlp.up),
    "part": lambda layer: replaced(layer.mlp, "act", nn.Softsign()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_takes_effect_and_can_be_undone(change):
    stock, model = stack()
    before = results(model, batch())[:2]
    with change(model[1]):
        actual = results(model, batch())
    with our_masks(), change(stock[1]):
        assert_close(actual, results(stock, batch()))
    assert_close(results(model, batch())[:2], before)
    assert is_fused(model)


@pytest.mark.parametrize("name", ["hook", "global_hook", "own_method", "class_method", "torch_class", "torch_builtin"])
def test_a_change_before_convert_takes_effect_and_can_be_undone(name):
    stock, _ = stack()
    model = copy.deepcopy(stock)
    with CHANGES[name](model[0]):
        actual = results(leanops.convert(model), batch())
    with our_masks(), CHANGES[name](stock[0]):
        assert_close(actual, results(stock, batch()))
    assert_as_stock(stock, model)
    assert is_fused(model)


def test_a_new_dtype_or_autocast_gets_a_new_graph():
    stock, model = (each.float().eval() for each in stack())
    x = batch().float()
    assert_close(model(x), stock(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x), stock(x), atol=0.1, rtol=0.1)
        assert is_fused(model, x)
    assert_close(model(x), stock(x))


def test_a_hooked_block_warns_once_and_still_fuses_its_other_parts(caplog):
    stock, model = stack()
    for layer in (*stock, *model):
        layer.norm.register_forward_hook(doubled_output)
    for _ in range(2):
        assert_as_stock(stock, model)
    assert warnings_in(caplog) == [
        "leanops.convert: did not fuse Layer as a whole, because its norm has hooks, or a forward of its own "
        "(model.0 and 1 more)"
    ]
    assert [(line.kind, line.calls) for line in leanops.explain(model, batch().requires_grad_()).fused] == [
        ("FeedForward", 2)
    ]
    leanops.restore(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_block_that_cannot_be_captured_runs_as_it_did_and_says_so_once(name, captures, caplog, capfd):
    stock, model = stack(with_step(UNTRACEABLE[name]))
    assert_as_stock(stock, model)
    assert_as_stock(stock, model)
    tries = captures.call_count
    assert_as_stock(stock, model)
    assert captures.call_count == tries
    assert ["did not fuse Stepping as a whole, because it could not be" in each for each in warnings_in(caplog)] == [
        True
    ]
    assert capfd.readouterr() == ("called\n" * 12 * (name == "print"), "")
    assert {line.kind for line in leanops.explain(model, batch().requires_grad_()).fused} == {"FeedForward"}


def test_side_effects_happen_once_in_every_call():
    def step(self, x):
        self.seen = x * random.random()
        self.steps += 1
        return x

    stock, model = stack(with_step(step))
    states = []
    for each in (stock, model):
        random.seed(0)
        for layer in each:
            layer.steps = torch.zeros(())
        results(each, batch())
        states.append((each[0].seen, [layer.steps for layer in each], random.random()))
    assert_close(*states)


def test_a_block_that_counts_its_calls_counts_right_and_is_given_up(captures, caplog, monkeypatch):
    def step(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * self.calls

    monkeypatch.setattr(runner, "MOST_CAPTURES", 2)
    stock, model = stack(with_step(step))
    for _ in range(5):
        assert_as_stock(stock, model)
    assert [layer.calls for layer in model] == [5, 5]
    assert captures.call_count <= 3
    assert ["it needed a new graph 2 times" in each for each in warnings_in(caplog)] == [True]


def test_a_lazy_block_is_fused_in_silence_once_it_has_its_shapes(captures, caplog):
    model = leanops.convert(
        nn.Sequential(nn.Linear(WIDTH, 5), nn.Dropout(), nn.LazyLinear(3), nn.LayerNorm(3)).double()
    )
    model(batch())
    for training in (True, False) * 3:
        assert is_fused(model.train(training))
    assert captures.call_count == 2
    assert not warnings_in(caplog)


def test_values_that_depend_on_the_data_are_read_in_every_call():
    def step(self, x):
        return x * x.detach().mean().item() + x[x > 0].sum() / len(x.nonzero())

    stock, model = stack(with_step(step))
    for x in (batch(), batch().relu()):
        assert_as_stock(stock, model, x)


def test_an_assert_on_a_tensor_stays_pythons():
    """Compiled, it would raise another error, and on a GPU end the process."""

    def step(self, x):
        assert x.isfinite().all(), "not finite"
        return x

    namespace = {}
    exec(textwrap.dedent(inspect.getsource(step)), namespace)  # Without pytest's rewriting.
    _, model = stack(with_step(namespace["step"]))
    model(batch())
    with pytest.raises(AssertionError, match="not finite"):
        model(batch() / 0)


def test_a_default_device_does_not_stop_fusion():
    stock, model = stack()
    with torch.device("cpu"):
        assert_as_stock(stock, model)
        assert is_fused(model)


def test_a_lone_linear_whose_exact_class_is_tested_is_fused_without_a_warning(caplog):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if type(self[1]) is nn.Linear else -x

    stock, model = pair(Model(stack()[0], nn.Linear(WIDTH, 3)))
    assert_as_stock(stock, model)
    assert not warnings_in(caplog)
    assert ["model.1"] in [line.modules for line in leanops.explain(model, batch().requires_grad_()).fused]


def test_a_block_that_has_a_rule_keeps_the_class_that_it_gave(monkeypatch):
    class Fast(Layer):
        pass

    class FastNorm(nn.LayerNorm):
        pass

    monkeypatch.setattr(rules, "_registered", dict(rules._registered))
    leanops.register_rule(Layer, lambda _: Fast)
    leanops.register_rule(nn.LayerNorm, lambda _: FastNorm)
    stock, model = stack()
    assert type(model[0].norm) is FastNorm
    assert_as_stock(stock, model)


def refuses_one_sample(self, x):
    if len(x) == 1:
        raise ValueError("too few samples")
    return x


def test_bad_input_gets_the_stock_error_and_fusion_goes_on(caplog, capfd):
    stock, model = stack(with_step(refuses_one_sample))
    for x in (batch()[..., :3], batch().float(), batch()[:1], None):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
            stock(x)
        with pytest.raises(expected.type) as actual:
            model(x)
        assert str(actual.value) == str(expected.value)
    assert capfd.readouterr() == ("", "")  # before the profiler, which prints
    assert is_fused(model)
    assert not warnings_in(caplog)


def test_a_graph_that_fails_where_the_stock_code_works_is_dropped_and_named(monkeypatch, caplog):
    def fuse_wrongly(graph, fuse=patterns.fuse):
        summary = fuse(graph)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            graph.call_function(torch.empty, (-1,))
        return summary

    class Alone(nn.Linear):
        pass

    monkeypatch.setattr(patterns, "fuse", fuse_wrongly)
    assert_as_stock(*pair(Alone(WIDTH, WIDTH)))
    assert ["its fused graph raised RuntimeError" in each for each in warnings_in(caplog)] == [True]


def test_changing_shapes_need_few_graphs(captures):
    stock, model = stack(with_step(lambda self, x: x))
    for samples, length in ((4, 6), (4, 5), (4, 9), (3, 8), (8, 8), (2, 3), (4, 6)):
        assert_as_stock(stock, model, torch.randn(samples, length, WIDTH).double())
    assert captures.call_count == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_after_a_first_call_is_fused_with_its_own_parameters(duplicate, captures):
    stock, model = stack()
    results(model, batch())
    captures.reset_mock()
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_as_stock(stock, twin)
    assert is_fused(twin)
    assert not captures.called


def test_a_second_convert_and_a_restore_after_a_first_call():
    stock, model = stack()
    results(model, batch())
    for each in (stock, model):
        each.append(copy.deepcopy(stock[0]))
    assert is_fused(leanops.convert(model))
    assert_as_stock(stock, model)
    assert_close(results(leanops.restore(model), batch()), results(stock, batch()), rtol=0, atol=0)
    assert b"leanops" not in pickle.dumps(model)


def test_threads_may_make_their_first_calls_together(captures, caplog):
    stock, model = (each.eval() for each in stack(with_step(lambda self, x: x)))
    inputs = [batch().requires_grad_() + index for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs * 5)), list(map(stock, inputs * 5)))
    assert captures.call_count == 1
    assert not warnings_in(caplog)


@pytest.mark.parametrize("step", [lambda self, x: x, UNTRACEABLE["branch"]], ids=["captured", "failed"])
def test_a_deleted_model_and_its_inputs_are_freed(step):
    _, model = stack(with_step(step))
    x = batch()
    model(x).sum().backward()
    alive = [weakref.ref(each) for each in (x, *model.modules(), *model.parameters())]
    del model, x
    gc.collect()
    assert not [each() for each in alive if each() is not None]


@pytest.mark.slow
def test_the_sdpa_attribute_takes_hooks_and_a_part_of_the_batch():
    row = MODELS["bert"]
    _, model = row.pair(0.1)
    expected, seen = results_of(model, row.arguments()), []
    sdpa = model.encoder.layer[1].attention.self.sdpa
    assert (type(sdpa), sdpa.p) == (leanops.nn.ScaledDotProductAttention, 0.2)
    with sdpa.register_forward_hook(lambda module, inputs, output: seen.append(output.shape)):
        assert_same(results_of(model, row.arguments()), expected)
    assert seen == [(4, 2, 7, 8)]
    leanops.distributed.shard_batch(sdpa, 1, 2)
    assert not torch.allclose(results_of(model, row.arguments())["output"], expected["output"])
