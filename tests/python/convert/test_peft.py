"""What `convert` does to PEFT's LoRA adapters."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import leanops
import own_models
from architectures import BATCH, LENGTH, assert_close, build, inputs_for
from language_models import fused_in, labelled, results

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def lora(**options):
    targets = ["q_proj", "v_proj", "down_proj"]
    return peft.LoraConfig(
        r=4, lora_alpha=6, lora_dropout=0.2, target_modules=targets, init_lora_weights=False, **options
    )


def adapted(device="cpu", converted_first=False, edit=lambda model: model, **options):
    """A stock model with adapters, and a converted one."""
    models = []
    for is_converted in (False, True):
        model = edit(build("llama", "CausalLM").to(device))
        if is_converted and converted_first:
            leanops.convert(model, portable=True)
        torch.manual_seed(1)
        model = peft.get_peft_model(model, lora(**options)).train()
        models.append(leanops.convert(model, portable=True) if is_converted and not converted_first else model)
    return models


def assert_as_stock(stock, model, inputs):
    actual = results(model, inputs)
    with pytest.MonkeyPatch.context() as patch:
        own_models.give_torch_our_masks(patch)
        patch.setattr(F, "scaled_dot_product_attention", torch._C._nn.scaled_dot_product_attention)
        assert_close(actual, results(stock, inputs))


@pytest.mark.parametrize("converted_first", [False, True])
def test_adapters_are_fused_in_either_order(converted_first, device):
    stock, model = adapted(device, converted_first)
    inputs = labelled(stock, device)
    assert_as_stock(stock, model, inputs)
    assert {"GEMM + LoRA + dropout", "rotary", "silu gate", "cross entropy"} <= fused_in(model, inputs)


def test_adapters_that_come_after_convert_take_the_models_part_of_the_batch():
    model = leanops.convert(build("llama", "CausalLM"))
    inputs = inputs_for(model)
    leanops.distributed.shard_batch(model, 2, BATCH)
    model = peft.get_peft_model(model, lora()).train()
    torch.manual_seed(2)
    last = model(**{name: x[2:] for name, x in inputs.items()}).logits
    leanops.distributed.shard_batch(model, 0, 1)
    torch.manual_seed(2)
    torch.testing.assert_close(last, model(**inputs).logits[2:], rtol=1e-4, atol=1e-4)


def test_disabling_adding_and_merging_adapters_give_stocks_results():
    models = stock, model = adapted()
    inputs = labelled(stock)
    assert_as_stock(stock, model, inputs)
    with stock.disable_adapter(), model.disable_adapter():
        assert_as_stock(stock, model, inputs)
    for each in models:
        torch.manual_seed(3)
        each.add_adapter("second", lora())
        each.base_model.set_adapter(["default", "second"])
        each.train()
    assert_as_stock(stock, leanops.convert(model, portable=True), inputs)
    for each in models:
        each.merge_adapter()
    assert_as_stock(stock, model, inputs)
    assert_as_stock(*(each.merge_and_unload() for each in models), inputs)


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_float32_adapter_on_a_float16_base_keeps_its_small_gradients(is_captured, device):
    def gradients_of_down(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data *= 1e-5  # It starts at zero.
        found = results(model.eval(), labelled(model, device))
        return torch.cat([x.flatten() for name, x in found.items() if "lora_A" in name])

    stock, model = adapted(device, edit=lambda model: (model if is_captured else quantised(model)).half())
    expected = gradients_of_down(stock)
    assert (gradients_of_down(model) - expected).norm() < 0.05 * expected.norm()


def test_dora_gives_stocks_results():
    stock, model = adapted(use_dora=True)
    assert_as_stock(stock, model, labelled(stock))


class Packed(nn.Parameter):
    """Stands for a quantised weight, which only its own layer can multiply by."""


class Dequantising(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ (weight.data / 64).T

    @staticmethod
    def backward(ctx, grad):
        return grad @ (ctx.weight.data / 64), None


class QuantisedLinear(nn.Linear):
    def forward(self, x):
        return Dequantising.apply(x, self.weight)


def quantised(model):
    for module in model.model.layers.modules():
        if type(module) is nn.Linear:
            module.__class__, module.weight = QuantisedLinear, Packed((module.weight * 64).round(), requires_grad=False)
    return model


def test_on_a_quantised_base_the_adapter_is_still_fused(device):
    stock, model = adapted(device, edit=quantised)
    inputs = labelled(stock, device)
    assert_as_stock(stock, model, inputs)
    assert {"LoRA", "rms norm"} <= fused_in(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_as_stock(stock, model, inputs | {"use_cache": False})


def test_adapters_that_share_an_input_save_it_once_and_no_mask():
    _, model = adapted()
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        torch.autocast("cpu", torch.bfloat16),
    ):
        model(**inputs_for(model.get_base_model()))
    assert not [x for x in saved if x.dtype == torch.bool and x.dim() == 3]
    inputs_of_down_proj = {x.data_ptr() for x in saved if x.shape == (BATCH, LENGTH, 48) and x.is_contiguous()}
    assert all(x.dtype == torch.bfloat16 for x in saved if x.data_ptr() in inputs_of_down_proj)
    downcast_rows = [x for x in saved if x.shape == (BATCH, LENGTH, 32) and x.dtype == torch.bfloat16]
    assert len(downcast_rows) > len({x.data_ptr() for x in downcast_rows})
