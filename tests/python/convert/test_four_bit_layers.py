"""A plan runs bitsandbytes' frozen 4-bit layers itself. bitsandbytes is the reference."""

import copy
import functools
from collections import Counter

import pytest
import torch
from torch import nn

import leanops
from architectures import assert_close
from language_models import fused_in, labelled, results
from padded_batches import real_results, skipping_layers, text_batch
from plans import nodes_behind
from quantised_models import in_4_bits, qlora_model

bnb = pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")
pytestmark = pytest.mark.slow

WIDTH = 64
OWN = "4-bit GEMM"


class Block(nn.Module):
    def __init__(self, device="cpu", dtype=torch.float32, compute_dtype=torch.float32, inner=192, **options):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, device=device, dtype=dtype)
        self.up = in_4_bits(nn.Linear(WIDTH, inner, device=device, dtype=dtype), compute_dtype, **options)
        self.down = in_4_bits(nn.Linear(inner, WIDTH, False, device, dtype), compute_dtype, **options)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.up(self.norm(x))))


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    wanted = {"x": x, **{name: each for name, each in model.named_parameters() if each.requires_grad}}
    return {"y": y.detach(), **dict(zip(wanted, torch.autograd.grad(y, [*wanted.values()], y.cos()), strict=True))}


def pair(**options):
    stock = Block(**options)
    return stock, leanops.convert(copy.deepcopy(stock))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "is_nested", "block", "shape"),
    [
        ("nf4", True, 64, (520, 264)),
        ("nf4", False, 128, (48, 128)),
        ("fp4", True, 4096, (96, 128)),
        ("fp4", False, 64, (7, 21)),
    ],
)
def test_the_kernel_and_its_definition_give_bitsandbytes_weights(kind, is_nested, block, shape, dtype, device):
    weight = torch.randn(shape, device=device)
    packed, state = bnb.functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=is_nested, quant_type=kind
    )
    nested = (state.state2.code, state.state2.absmax, state.offset) if is_nested else (None,) * 3
    dtype_id = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}[dtype]
    expected = bnb.functional.dequantize_4bit(packed, state).to(dtype)
    off_alignment = torch.cat([packed[:1], packed])[1:]
    kernel = torch.ops.leanops._dequantize_4bit.default
    definition = functools.partial(kernel._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    for run, each in [(kernel, packed), (kernel, off_alignment), (definition, packed)]:
        actual = run(each, state.code, state.absmax, *nested, shape, block, dtype_id)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=max(torch.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize(
    ("dtype", "compute_dtype", "options"),
    [
        (torch.float32, torch.float32, {"compress_statistics": False, "quant_type": "fp4"}),
        (torch.float32, torch.bfloat16, {}),
        (torch.bfloat16, torch.bfloat16, {"quant_storage": torch.bfloat16}),
        (torch.bfloat16, torch.float32, {}),
        (torch.float32, None, {}),
    ],
)
def test_a_block_gives_stocks_results_over_several_calls(dtype, compute_dtype, options, device):
    stock, model = pair(device=device, dtype=dtype, compute_dtype=compute_dtype, **options)
    tolerance = 0.03 if torch.bfloat16 in (dtype, compute_dtype) else 1e-4
    for length in (5, 5, 5, 5, 9):
        x = torch.randn(3, length, WIDTH, device=device, dtype=dtype)
        assert_close(step(model, x), step(stock, x), tolerance)
    assert OWN in fused_in(model, {"x": x})
    assert model.up.bias.dtype == stock.up.bias.dtype


def test_second_derivatives():
    gradients, x = [], torch.randn(3, 5, WIDTH, requires_grad=True)
    stock, model = pair()
    for name in ("up", "down"):  # bitsandbytes' own backward is no reference for these.
        layer = getattr(stock, name)
        setattr(stock, name, dense := nn.Linear(layer.in_features, layer.out_features, False))
        dense.weight.data = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        dense.bias = layer.bias
    for each in (model, stock):
        (first,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        gradients.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_hooks_on_saved_tensors_get_no_weights(device):
    (stock, model), x = pair(device=device), torch.randn(3, 5, WIDTH, device=device)
    state = model.down.weight.quant_state
    weights = {each.data_ptr() for each in (model.down.weight, state.absmax, state.state2.absmax, state.offset)}
    for _ in range(4):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each, saved=saved: saved.append(each) or each, lambda y: y
        ):
            actual = step(model, x)
        assert saved and weights.isdisjoint(each.data_ptr() for each in saved)
        assert_close(actual, step(stock, x), 1e-4)


def test_weights_may_be_made_for_inference_or_loaded_before_backward():
    gradients, x = [], torch.randn(3, 5, WIDTH, requires_grad=True)
    for model in pair():
        with torch.inference_mode():
            model.up.weight.quant_state.absmax = model.up.weight.quant_state.absmax.clone()
        y = model(x)
        model.down.load_state_dict({"weight": model.down.weight.data.clone()})
        gradients.append(torch.autograd.grad(y.square().sum(), x))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert not any("MatMul4Bit" in name for name in nodes_behind(y))


def requantise(model):
    torch.manual_seed(5)
    model.down.weight = in_4_bits(nn.Linear(192, WIDTH, False), torch.float32, quant_type="fp4").weight


CHANGES = {
    "new weights": (requantise, True),
    "new scales": (lambda model: model.up.weight.quant_state.state2.absmax.mul_(3), True),
    "another dtype": (lambda model: setattr(model.down, "compute_dtype", torch.bfloat16), True),
    "a trained bias": (lambda model: model.up.bias.requires_grad_(), False),
    "a hook": (lambda model: model.up.register_forward_hook(lambda _, __, y: y.sin()), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_layer_takes_effect(name):
    (stock, model), x = pair(), torch.randn(6, WIDTH)
    change, stays_fused = CHANGES[name]
    for _ in range(3):
        step(model, x)
    change(stock), change(model)
    assert_close(step(model, x), step(stock, x), 0.02 if "dtype" in name else 1e-4)
    assert not stays_fused or not leanops.explain(model, x).stock


def test_a_patch_of_its_gemm_takes_effect(monkeypatch):
    (stock, model), x = pair(), torch.randn(3, 5, WIDTH)
    step(model, x)
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *args, run=bnb.matmul_4bit, **more: run(*args, **more).tanh())
    assert_close(step(model, x), step(stock, x), 1e-4)


def qlora(device, is_upcast=False, dropout=0.0, **flags):
    """Stock and converted."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 2}
    stock = qlora_model("4_bits", device, torch.bfloat16, dropout, is_upcast, use_cache=False, **sizes)
    return stock, leanops.convert(copy.deepcopy(stock), **flags)


@pytest.mark.parametrize("is_upcast", [False, True])
def test_a_qlora_layer_is_one_node_which_a_gpu_replays(is_upcast, device):
    stock, model = qlora(device, is_upcast)
    inputs = labelled(stock, device)
    with torch.autocast(device, torch.bfloat16):
        for _ in range(3):
            with torch.profiler.profile(acc_events=True) as profile:
                actual = results(model, inputs)
        assert_close(actual, results(stock, inputs), 0.15)
        nodes = nodes_behind(model(**inputs).logits)
    assert sum("Plan" in name for name in nodes) <= 2 + 2, nodes  # The final norm and the head have one each.
    assert not any("MatMul4Bit" in name for name in nodes)
    counts = Counter(event.name for event in profile.events())
    assert device == "cpu" or min(counts["leanops::replay"], counts["leanops::replay_backward"]) >= 2, counts


@pytest.mark.usefixtures("_skipping_at_any_size")
def test_qlora_skips_padding_with_the_same_masks(device):
    padded, skipping = (qlora(device, dropout=0.2, skip_padding=skips)[1] for skips in (False, True))
    skipping.load_state_dict({name: x for name, x in padded.state_dict().items() if "lora_" in name}, strict=False)
    inputs, real = text_batch(padded, (40, 9, 17), device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real), 0.1)
        assert skipping_layers(skipping, inputs) == 2
