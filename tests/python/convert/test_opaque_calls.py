"""A block is fused around what other libraries do in it: quantised layers, hooks, kernels and compiled functions."""

import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import captured_blocks
import leanops
import own_models
from architectures import assert_close, build, inputs_for
from benchmarks.harness.memory import saved_bytes
from captured_blocks import assert_as_stock, is_fused, stack, with_step
from language_models import fused_in, labelled, results
from leanops._convert.integrations import quantised_layers
from own_models import batch, warnings_in
from quantised_models import QUANTISERS, in_4_bits, qlora_model

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 2, "use_cache": False}
"""Quantisers work on groups of 64 weights."""
AROUND_LINEAR_LAYERS = {"rms norm", "rotary", "silu gate"}


def assert_same_step(stock, model, inputs, tolerance=2e-5):
    actual = results(model, inputs)
    with pytest.MonkeyPatch.context() as patch:
        own_models.give_torch_our_masks(patch)
        patch.setattr(F, "scaled_dot_product_attention", torch._C._nn.scaled_dot_product_attention)
        assert_close(actual, results(stock, inputs), tolerance)


def is_whole(model, inputs, kind="DecoderLayer"):
    """Whether the layers ran as one graph each, and not in parts."""
    kinds = {line.kind for line in leanops.explain(model, **inputs).fused if ".layers." in line.modules[0]}
    return bool(kinds) and all(each.endswith(kind) for each in kinds)


def qlora(quantiser, device="cpu", dtype=torch.float32, **settings):
    """Stock and converted."""
    stock, model = (qlora_model(quantiser, device, dtype, dropout=0.2, **WIDE | settings) for _ in range(2))
    return stock, leanops.convert(model, portable=True)


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_qlora_is_fused_around_its_base_layers(quantiser, device, captures, caplog):
    stock, model = qlora(quantiser, device, attention_bias=quantiser == "4_bits")
    inputs = labelled(stock, device)
    # On a GPU, 8 bits round the activations too, which magnifies any difference.
    tolerance = 0.1 if (quantiser, device) == ("8_bits", "cuda") else 2e-4
    assert_same_step(stock, model, inputs, tolerance)
    assert is_whole(model, inputs)
    fused = fused_in(model, inputs)
    assert all(any(word in what for what in fused) for word in (*AROUND_LINEAR_LAYERS, "LoRA + dropout"))
    is_opaque = any("one opaque call" in line.what for line in leanops.explain(model, **inputs).stock)
    assert (is_opaque, "4-bit GEMM" in fused) == (quantiser != "4_bits", quantiser == "4_bits")
    assert not warnings_in(caplog)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_qlora_under_autocast_and_checkpoints_at_changing_lengths(dtype, device):
    stock, model = qlora("4_bits", device, dtype)
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": False})
    for length in (8, 5):
        inputs = {name: x[:, :length].contiguous() for name, x in labelled(stock, device).items()}
        with torch.autocast(device, torch.bfloat16):
            assert_same_step(stock, model, inputs, 0.15)
    with torch.autocast(device, torch.bfloat16):
        assert is_whole(model, inputs)
        assert "LoRA + dropout" in fused_in(model, inputs)


@pytest.mark.parametrize("kind", ["Int8", "Intx", "Float8"])
@pytest.mark.usefixtures("_skipping_at_any_size")
def test_torchaos_weights_are_fused_around_under_autocast_and_skip_padding(kind, caplog):
    quantization = pytest.importorskip("torchao.quantization", reason="needs torchao")
    stock, model = (build("llama", "CausalLM", **WIDE).eval() for _ in range(2))
    for each in (stock, leanops.convert(model, skip_padding=True)):
        quantization.quantize_(each.model.layers, getattr(quantization, f"{kind}WeightOnlyConfig")())
    inputs = inputs_for(stock)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = ({"logits": each(**inputs).logits[inputs["attention_mask"] > 0]} for each in (model, stock))
        assert_close(actual, expected, 0.05)
        assert is_whole(model, inputs)
    assert not warnings_in(caplog)


def test_qlora_saves_no_more_for_backward_than_lora(device):
    saved = []
    for quantiser in ("4_bits", "none"):
        _, model = qlora(quantiser, device)
        saved.append(saved_bytes(model, functools.partial(model, **labelled(model, device))))
    assert saved[0] <= 1.1 * saved[1]


def test_a_hook_on_a_quantised_layer_runs_and_the_whole_block_is_fused_again_without_it():
    models = stock, model = qlora("4_bits")
    inputs = labelled(stock)
    assert_same_step(stock, model, inputs, 2e-4)
    layers = (each.get_base_model().model.layers[1].mlp.up_proj.base_layer for each in models)
    handles = [layer.register_forward_hook(lambda _, __, y: y.sin()) for layer in layers]
    assert_same_step(stock, model, inputs, 2e-4)
    for handle in handles:
        handle.remove()
    assert is_whole(model, inputs)


@pytest.fixture
def _mistaken_dtype(monkeypatch):
    """A 4-bit layer does not give what its graph was made for."""

    def mistaken(layer, x, predict=quantised_layers.in_inputs_dtype):
        expected = predict(layer, x)
        return expected._replace(dtype=torch.float16) if type(x) is torch.Tensor else expected

    monkeypatch.setattr(quantised_layers, "in_inputs_dtype", mistaken)
    monkeypatch.setattr(quantised_layers.four_bit_layers, "describe", lambda _: None)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.usefixtures("_mistaken_dtype")
def test_a_layer_that_gives_an_unexpected_result_runs_the_stock_code(is_checkpointed, caplog):
    stock, model = qlora("4_bits")
    for each in (stock, model) if is_checkpointed else ():
        each.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):
        assert_same_step(stock, model, labelled(stock), 2e-4)
    assert any("the 4-bit linear layer should have given" in each for each in warnings_in(caplog))


@pytest.mark.usefixtures("_mistaken_dtype")
def test_attention_weights_before_an_unexpected_result_are_collected_once(caplog):
    stock = build("llama", "CausalLM", attn_implementation="eager", **WIDE)
    for layer in stock.model.layers:
        layer.mlp.down_proj = in_4_bits(layer.mlp.down_proj, torch.float32)
    model, inputs = leanops.convert(copy.deepcopy(stock)), inputs_for(stock) | {"output_attentions": True}
    torch.testing.assert_close(model(**inputs).attentions, stock(**inputs).attentions, rtol=1e-4, atol=1e-4)
    assert any("the 4-bit linear layer should have given" in each for each in warnings_in(caplog))


@pytest.mark.usefixtures("_mistaken_dtype")
def test_a_block_that_edits_a_buffer_before_an_unexpected_result_edits_it_once():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.LayerNorm(128), nn.Buffer(torch.zeros(()))
            self.linear = in_4_bits(nn.Linear(128, 128), torch.float32)

        def forward(self, x):
            return self.linear(self.norm(x) * self.calls.add_(1))

    stock, x = Counting(), torch.randn(2, 3, 128)
    model = leanops.convert(copy.deepcopy(stock))
    for _ in range(2):
        torch.testing.assert_close(model(x), stock(x))
    assert model.calls == 2


def test_a_deleted_quantised_model_is_freed():
    _, model = qlora("4_bits")
    results(model, labelled(model))
    alive = [weakref.ref(each) for each in model.get_base_model().model.layers.modules()]
    del model
    gc.collect()
    assert not [each() for each in alive if each() is not None]


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_a_dispatched_model_is_fused_in_either_order(is_converted_first, caplog):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    stock = build("llama", "CausalLM", p=0.2)
    model = copy.deepcopy(stock)
    if is_converted_first:
        leanops.convert(model)
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    leanops.convert(model)
    inputs, expected = labelled(stock), results(leanops.convert(copy.deepcopy(stock)), labelled(stock))
    assert_close(results(model, inputs), expected)
    assert is_whole(model, inputs)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_close(results(model, inputs), expected)
    assert is_whole(model, inputs)
    assert not warnings_in(caplog)
    assert_close(results(leanops.restore(model), inputs), results(stock, inputs), 0)


def test_a_hook_of_accelerates_that_starts_to_do_more_takes_effect():
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    models = stock, model = build("llama", "CausalLM"), leanops.convert(build("llama", "CausalLM"))
    inputs = labelled(stock)
    for each in models:
        accelerate.dispatch_model(each, {"": "cpu"}, force_hooks=True)
    assert_same_step(stock, model, inputs)
    for each in models:
        each.model.layers[1].mlp.up_proj._hf_hook.no_grad = True
    assert_same_step(stock, model, inputs)


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_an_offloaded_model_is_fused_around_its_linear_layers(is_converted_first, device):
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    stock = build("llama", "CausalLM").eval()
    model = leanops.convert(copy.deepcopy(stock)) if is_converted_first else copy.deepcopy(stock)
    leanops.convert(accelerate.cpu_offload(model, 0 if device == "cuda" else device))
    inputs = labelled(stock, device)
    with torch.no_grad():
        assert_same_step(stock.to(device), model, inputs)
        assert fused_in(model, inputs) >= AROUND_LINEAR_LAYERS
        for each in (stock, model):
            each.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, y: y.sin())
        assert_same_step(stock, model, inputs)
    assert all(each.is_meta for each in model.parameters())


def test_the_parts_of_a_dispatched_block_are_fused():
    accelerate = pytest.importorskip("accelerate", reason="needs accelerate")
    models = stock, model = build("llama", "CausalLM"), leanops.convert(build("llama", "CausalLM"))
    for each in models:
        accelerate.dispatch_model(each, {"": "cpu"}, force_hooks=True)
        for layer in each.model.layers:
            layer.mlp.register_forward_hook(lambda _, __, y: y.sin())
    assert_same_step(stock, model, labelled(stock))
    fused = " ".join(fused_in(model, labelled(stock)))
    assert all(word in fused for word in AROUND_LINEAR_LAYERS)
    accelerate.hooks.remove_hook_from_module(leanops.restore(model), recurse=True)
    assert all(each.forward.__func__ is type(each).forward for each in model.modules())


def test_a_hook_may_change_a_shape_and_what_the_rest_of_its_block_reads():
    """No graph that was checked before the hook could follow either, and so the block runs in parts."""

    class Reading(captured_blocks.Layer):
        def forward(self, x):
            y = self.mlp(x * self.gain)
            return self.norm(y.reshape(-1, y.size(1), y.size(2)) * self.gain)

    def hook(layer, _module, _inputs, y):
        layer.gain += 1
        return y[:, :-1] if layer.gain % 2 else y

    stock, model = stack(Reading)
    for layer in (*stock, *model):
        layer.gain = 1
        layer.mlp.register_forward_hook(functools.partial(hook, layer))
    for _ in range(3):
        assert_as_stock(stock, model)
    assert {line.kind for line in leanops.explain(model, batch().requires_grad_()).fused} == {"FeedForward"}


def test_asking_for_hidden_states_or_attentions_splits_no_layer(caplog):
    stock = build("llama", "CausalLM", attn_implementation="eager")
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock)
    for name in ("hidden_states", "attentions", "hidden_states"):
        asking = inputs | {f"output_{name}": True}

        def use(output, name=name):
            assert len(output[name]) == 2 + (name == "hidden_states")
            return output.loss + sum(each.square().mean() for each in output[name])

        assert_close(results(model, asking, use), results(stock, asking, use))
        assert is_whole(model, asking)
    assert_same_step(stock, model, inputs)
    assert is_whole(model, inputs)
    assert not warnings_in(caplog)


EXPERTS = {"num_experts_per_tok": 2, "use_cache": False}


@pytest.mark.parametrize(
    ("name", "implementation", "sizes"),
    [
        ("qwen3_moe", "grouped_mm", {"num_experts": 4, "moe_intermediate_size": 16}),
        ("mixtral", "eager", {"num_local_experts": 4}),
        ("gpt_oss", "eager", {"num_local_experts": 4}),
    ],
)
def test_a_layer_with_experts_is_one_graph_and_gives_its_router_logits(name, implementation, sizes, device, caplog):
    stock = build(name, "CausalLM", experts_implementation=implementation, **EXPERTS | sizes).to(device)
    model = leanops.convert(copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = labelled(stock, device) | {"output_router_logits": True}
    assert_same_step(stock, model, inputs, 1e-4)
    assert is_whole(model, inputs)
    assert ("silu gate" in fused_in(model, inputs)) == (implementation == "grouped_mm")
    assert not warnings_in(caplog)


def test_qwen3_5_needs_no_capture_for_a_third_length(device, captures, caplog):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    kinds = ["linear_attention", "full_attention"]
    stock = build("qwen3_5_text", "CausalLM", layer_types=kinds, use_cache=False, linear_value_head_dim=8, **heads)
    model = leanops.convert(copy.deepcopy(stock.to(device)))
    for length in (10, 70, 140):
        captures.reset_mock()
        tokens = torch.randint(4, 61, (2, length), device=device)
        assert_same_step(stock, model, inputs := {"input_ids": tokens, "labels": tokens}, 1e-3)
    assert not captures.called
    assert is_whole(model, inputs)
    assert not warnings_in(caplog)


def test_a_layer_is_fused_around_flash_attention(caplog):
    """flash-attn needs a GPU, so torch's attention stands in for its kernel."""

    def kernel(query, key, value, _mask, **options):
        calls.append(options["layer_idx"])
        heads = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    stock, calls = build("llama", "CausalLM").bfloat16(), []
    stock.config._attn_implementation_internal = "flash_attention_2"
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock)
    with mock.patch("transformers.integrations.flash_attention._flash_attention_forward", kernel):
        assert_same_step(stock, model, inputs, 0.1)
        assert calls == [0, 1] * 2
        assert is_whole(model, inputs)
    assert not warnings_in(caplog)


def test_a_layer_is_fused_around_flex_attention(device, monkeypatch, caplog):
    """On the CPU it has no backward, and compiling it takes a minute. So there it runs uncompiled."""
    stock = build("llama", "CausalLM", use_cache=False).to(device).eval()
    stock.set_attn_implementation("flex_attention")
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock, device)
    if device == "cpu":
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="eager"))
    with torch.set_grad_enabled(device == "cuda"):
        assert_close(results(model, inputs), results(stock, inputs), 1e-3)
        assert is_whole(model, inputs)
    assert not warnings_in(caplog)


def compiled(function, runs):
    return torch.compile(function, backend=lambda graph, _: lambda *args: (runs.append(1), graph(*args))[1])


def test_a_compiled_function_runs_compiled_inside_a_fused_block(captures, caplog):
    runs = []
    stock, model = stack(with_step(lambda self, x: self.step(x, 2.0)[0]))
    for layer in (*stock, *model):
        layer.step = compiled(lambda x, factor: (x.sin() * factor, None), runs)
    stock(batch())  # The first compilation in a process patches torch, after which any graph is captured anew.
    runs.clear()
    assert_as_stock(stock, model)
    assert len(runs) == 4
    assert captures.call_count == 1
    assert is_fused(model)
    assert not warnings_in(caplog)


def test_a_compiled_global_runs_compiled_and_may_be_replaced(monkeypatch, caplog):
    stock, model = stack(with_step(lambda self, x: x))
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        runs = []
        monkeypatch.setattr(captured_blocks, "finish", compiled(function, runs))
        assert_as_stock(stock, model)
        assert len(runs) == 4
        assert is_fused(model)
    assert not warnings_in(caplog)


def test_a_compiled_method_runs_compiled_and_trains_its_weights(caplog):
    runs = []

    class Compiling(with_step(lambda self, x: self.step(x))):
        def step(self, x):
            return self.mlp.up(x).tanh()

        step = compiled(step, runs)

    stock, model = stack(Compiling)
    assert_as_stock(stock, model)
    assert len(runs) == 4
    assert is_fused(model)
    assert not warnings_in(caplog)


def test_a_decorator_around_a_compiled_function_is_not_skipped():
    step = compiled(lambda x: x.sin(), [])
    doubled = functools.wraps(step)(lambda x: 2 * step(x))
    assert_as_stock(*stack(with_step(lambda self, x: doubled(x))))


@pytest.mark.parametrize("function", [lambda x: x + torch.rand(()), lambda x: x.sin_()], ids=["draws", "edits"])
def test_a_compiled_function_with_effects_runs_once_and_compiled(function):
    runs = []
    step = compiled(function, runs)
    stock, model = stack(with_step(lambda self, x: step(x := x * 2) + x))
    assert_as_stock(stock, model, batch())
    assert len(runs) == 4
