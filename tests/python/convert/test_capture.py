"""A captured block stays the user's: it follows every change, and whatever cannot be captured runs as it did."""

import contextlib
import copy
import functools
import gc
import inspect
import io
import pickle
import random
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import architectures
import leanops
from leanops._convert import patterns, rules
from leanops._convert.capture import runner
from leanops._torch.capture import Tracer
from model_table import MODELS, assert_same, ops_of, results_of, transformers
from own_models import WIDTH, batch, give_torch_our_masks, halved, pair, results, warnings_in
from programs import run_python


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.drop = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.25)

    def forward(self, x):
        return self.drop(self.widen(x))

    def widen(self, x):
        return self.act(self.up(x))


def finish(x):
    return x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.norm, self.p = FeedForward(), nn.LayerNorm(WIDTH), 0.5

    def forward(self, x):
        return finish(self.norm(x + F.dropout(self.mlp(x), self.p, self.training)))


def stack(layer=Layer, device="cpu"):
    """Stock and converted. Each layer is a block."""
    model = nn.Sequential(layer(), layer())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return pair(model, device, portable=device == "cuda")


def with_step(step):
    """A class of layers, with graphs of its own, that pass their input through `step(self, x)` first."""

    class Stepping(Layer):
        def forward(self, x):
            return super().forward(step(self, x))

    return Stepping


@contextlib.contextmanager
def our_masks():
    with pytest.MonkeyPatch.context() as patch:
        give_torch_our_masks(patch)
        yield


def assert_as_stock(stock, model, x=None, call=lambda model, x: model(x)):
    x = batch() if x is None else x
    actual = results(model, x, functools.partial(call, model))
    with our_masks():
        assert_close(actual, results(stock, x, functools.partial(call, stock)))


def is_fused(model, x=None):
    """Whether every layer ran as one graph."""
    x = (batch() if x is None else x).requires_grad_()
    model(input=x)  # A capture would show in the profile.
    return "aten::layer_norm" not in ops_of(model, {"input": x})


@pytest.fixture
def captures():
    """Counts the attempts."""
    with mock.patch.object(Tracer, "capture", autospec=True, side_effect=Tracer.capture) as spy:
        yield spy
        spy.reset_mock()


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
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, before)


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
    "global_function": lambda _: mock.patch.dict(globals(), finish=torch.sin),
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


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def with_tensor_hook(self, x):
    x = x.sin()
    x.register_hook(lambda gradient: gradient * 2)
    return x


UNTRACEABLE = {
    "branch": lambda self, x: x if x.sum() > 0 else -x,
    "print": lambda self, x: print("called") or x,
    "numpy": lambda self, x: x * float(x.detach().numpy().std()),
    "function": lambda self, x: Doubles.apply(x),
    "tensor_hook": with_tensor_hook,
    "checkpoint": lambda self, x: checkpoint(self.mlp, x, use_reentrant=False),
    "reentrant": lambda self, x: checkpoint(self.mlp, x, use_reentrant=True),
}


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
    assert captures.call_count == 3


def saves_products(context, op, *args, **kwargs):
    is_product = any(word in str(op) for word in ("mm", "linear"))
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(saves_products)},
}


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("step", [lambda self, x: x, UNTRACEABLE["branch"]], ids=["whole", "parts"])
def test_a_first_call_may_be_inside_checkpoints(options, step):
    def call(model, x):
        return checkpoint(lambda x: model[0](checkpoint(model, model[0](x), **options)), x, **options)

    stock, model = stack(with_step(step))
    actual = results(model, batch(), functools.partial(call, model))
    with our_masks():
        assert_close(actual, results(stock, batch(), lambda x: stock[0](stock(stock[0](x)))))


def test_recomputation_takes_the_graph_of_its_forward_pass_whatever_has_happened_since(monkeypatch):
    """Here the graph for any length saves one tensor more than that for the first length."""

    def fuse_and_save_more(graph, fuse=patterns.fuse):
        summary, (output,) = fuse(graph), graph.find_nodes(op="output")
        if any(node.name.startswith("s") for node in graph.find_nodes(op="placeholder")):
            with graph.inserting_before(output):
                graph.call_function(torch.sin, (output.args[0][0],))
        return summary

    def two_passes(model, x, run):
        return torch.cat([run(model, x), run(lambda x: model(model(x[:, :4]).repeat(1, 2, 1)), x)], 1)

    monkeypatch.setattr(patterns, "fuse", fuse_and_save_more)
    stock, model = stack(with_step(lambda self, x: x))
    with contextlib.ExitStack() as changes:

        def call(x):
            output = two_passes(model, x, functools.partial(checkpoint, use_reentrant=False))
            changes.enter_context(every_module.register_module_forward_hook(lambda *_: None))
            changes.enter_context(replaced(model[0].mlp.drop, "p", 0.75))
            torch.autograd.grad(output.sum(), x, retain_graph=True)
            return output

        actual = results(model, batch(), call)
    with our_masks():
        assert_close(actual, results(stock, batch(), lambda x: two_passes(stock, x, lambda function, x: function(x))))


def gradient_penalty(model, x):
    return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]


def test_second_derivatives_go_through_a_graph():
    assert_as_stock(*stack(), call=gradient_penalty)


def test_function_transforms_and_forward_derivatives_give_the_stock_results(caplog):
    def derivatives(model):
        x, weights = batch(), dict(model.named_parameters())
        model(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

        def loss(weights, x):
            return torch.func.functional_call(model, weights, x).sin().sum()

        halves = {name: weight / 2 for name, weight in weights.items()}
        return tangent, torch.vmap(torch.func.grad(loss), (None, 0))(weights, x), loss(halves, x), model(x)

    assert_close(*(derivatives(model.eval()) for model in stack()))
    assert not warnings_in(caplog)


def scripted(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TOOLS = {
    "compile": lambda model, x: torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, x: make_fx(model)(x.requires_grad_()),
    "script": scripted,
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_users_own_tools_get_the_routed_code_after_a_first_call(name, captures, caplog):
    _, model = stack()
    for layer in model if name in ("script", "symbolic_trace") else ():
        layer.p = 0.0  # These record torch's function.
    expected = results(model, batch())
    captures.reset_mock()
    program = TOOLS[name](model, batch())
    assert_close(results(model, batch(), program)[:2], expected[:2])
    assert "linear_then_norm" not in str(getattr(program, "graph", ""))
    assert not (captures.called or warnings_in(caplog))
    assert is_fused(model)


@pytest.mark.filterwarnings("ignore")
def test_a_block_exports_to_onnx_after_a_first_call():
    pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
    stock, model = (each.float().eval() for each in stack())
    x = batch().float()
    model(x)
    graph = torch.onnx.export(model, (x,), verbose=False).model_proto
    (output,) = pytest.importorskip("onnx.reference").ReferenceEvaluator(graph).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(output), stock(x), atol=1e-4, rtol=1e-4)


def test_a_stance_of_the_users_stops_captures_only_while_it_lasts(caplog):
    stock, model = stack(with_step(lambda self, x: x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_stock(stock, model)
    assert is_fused(model)
    assert not warnings_in(caplog)


UNNOTICED = """
import logging, threading, torch, leanops
from leanops._convert.capture import runner
from torch.utils.checkpoint import checkpoint

logging.getLogger("leanops").addFilter(lambda record: 1 / (record.levelno < logging.WARNING))
runner.MOST_CAPTURES = 2
model = leanops.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
x, settings = torch.ones(3, 4), torch._dynamo.config.get_config_copy()
first = threading.Thread(target=model, args=(x,))
first.start()
first.join()
for _ in range(3):
    y = checkpoint(model, x, use_reentrant=False)
    assert "leanops" in y.grad_fn.name(), y.grad_fn
    torch.compiler.reset()
    y.sum().backward()
assert torch._dynamo.config.get_config_copy() == settings
assert torch.distributions.Distribution._validate_args
torch.compile(lambda x: x + 1, backend="eager")(x)
assert not torch.distributions.Distribution._validate_args
"""


def test_capturing_leaves_torch_as_it_was_and_outlives_its_thread_and_a_reset():
    run_python("-c", UNNOTICED)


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


def test_the_sdpa_child_takes_hooks_and_a_part_of_the_batch():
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


def cache_in(output):
    """Releases of transformers have different names for it."""
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def contents(cache):
    parts = [cache] if hasattr(cache, "layers") else [cache.self_attention_cache, cache.cross_attention_cache]
    return [(layer.keys, layer.values) for part in parts for layer in part.layers], getattr(cache, "is_updated", {})


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_training_fills_the_cache_as_the_stock_model_does(name):
    row = MODELS[name]
    stock, model = row.pair(0.1)
    torch.manual_seed(2)
    actual = cache_in(model(**row.arguments(), use_cache=True))
    torch.manual_seed(2)
    with our_masks():
        expected = cache_in(stock(**row.arguments(), use_cache=True))
    assert type(actual) is type(expected)
    assert_same(contents(actual), contents(expected))


def test_generation_captures_no_graph_for_a_layer_or_a_token(captures):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=None)
    stock, model = pair(transformers.GPT2LMHeadModel(config).eval())
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "pad_token_id": 0}
    actual, expected = (each.generate(torch.arange(1, 6)[None], **options) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(contents(cache_in(actual)), contents(cache_in(expected)))
    assert [type(call.args[3]).__name__ for call in captures.call_args_list] == ["GPT2Block", "LayerNorm"]


def shares_through_the_cache(self, x, cache):
    shared = getattr(cache, "shared", 1)
    cache.shared = x.mean()
    return x * shared


@pytest.mark.parametrize(
    "use",
    [
        shares_through_the_cache,
        lambda self, x, cache: x * len(cache),
        lambda self, x, cache: x + cache.get_seq_length(),
    ],
    ids=["attribute", "length", "first_layer"],
)
def test_a_block_that_asks_more_of_its_cache_gets_the_stock_answers(use):
    class Caching(Layer):
        def forward(self, x, cache):
            x = use(self, x, cache)
            cache.update(x[:, None], x[:, None], self.layer_idx)
            return super().forward(x), cache

    def call(model, x):
        cache = transformers.DynamicCache()
        for index, layer in enumerate(model):
            layer.layer_idx = index
            x, cache = layer(x, cache)
        assert type(cache) is transformers.DynamicCache
        return x + cache.layers[1].keys[:, 0]

    assert_as_stock(*stack(Caching), call=call)


def test_training_on_a_cache_that_holds_tokens_says_that_it_is_not_fused(caplog):
    row = MODELS["gpt2"]
    stock, model = row.pair()
    tokens = row.arguments()["input_ids"]
    with torch.no_grad():
        caches = [cache_in(stock(tokens)) for _ in range(2)]
    assert_same(model(tokens, past_key_values=caches[0]).logits, stock(tokens, past_key_values=caches[1]).logits)
    assert ["GPT2Block as a whole, because its key-value cache holds" in each for each in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_cache_holds_the_tensors_that_attention_has_read(name):
    def gradients(model):
        output = model(input_ids=tokens, labels=tokens, use_cache=True)
        keys = [each for layer in cache_in(output).layers for each in (layer.keys, layer.values)]
        # A sliding window keeps a slice, which has no gradient in the stock model either.
        return keys, [each.stride() for each in keys], torch.autograd.grad(output.loss, keys, allow_unused=True)

    stock = architectures.build(name, "CausalLM", **({"sliding_window": 5} if name == "mistral" else {}))
    model = leanops.convert(copy.deepcopy(stock))
    for length in (8, 3, 6):
        tokens = architectures.inputs_for(stock)["input_ids"][:, :length].contiguous()
        assert_close(gradients(model), gradients(stock), atol=1e-5, rtol=1e-4)
    assert any("Block" in line.kind or "Layer" in line.kind for line in leanops.explain(model, tokens).fused)


@pytest.mark.parametrize("owner", ["DynamicCache", "Cache", "DynamicLayer", "instance"])
def test_a_patch_of_the_caches_update_reaches_attention(owner):
    def logits(model):
        cache = transformers.DynamicCache()
        model(tokens, past_key_values=transformers.DynamicCache())
        target = cache if owner == "instance" else getattr(transformers.cache_utils, owner)
        update = target.update
        with mock.patch.object(target, "update", lambda *args: tuple(each.round() for each in update(*args))):
            return model(tokens, past_key_values=cache).logits

    row = MODELS["gpt2"]
    tokens = row.arguments()["input_ids"]
    assert_same(*(logits(model.eval()) for model in reversed(row.pair())))
