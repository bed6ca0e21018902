"""What `convert` does to a language model's loss, and to PEFT's adapters."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import leanops
import own_models
from architectures import BATCH, LENGTH, VOCABULARY, assert_close, build, inputs_for

peft = pytest.importorskip("peft")


def results(model, inputs, use=lambda output: output.loss):
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**inputs)
    if use(output).requires_grad:
        use(output).backward()
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients}


def labelled(model, device="cpu"):
    inputs = inputs_for(model, device)
    tokens = inputs.get("decoder_input_ids", inputs["input_ids"])
    return inputs | {"labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def fused_in(model, inputs):
    return {line.what.replace("_", " ") for line in leanops.explain(model, **inputs).fused}


LOSSES = pytest.mark.parametrize(
    ("name", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")], ids=["named", "inline"]
)


@LOSSES
def test_the_loss_is_stocks_and_the_logits_keep_their_gradient(name, head, device):
    stock = build(name, head).to(device)
    model, inputs = leanops.convert(copy.deepcopy(stock)), labelled(stock, device)

    def with_a_penalty(output):
        return output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()

    assert_close(results(model, inputs, with_a_penalty), results(stock, inputs, with_a_penalty))
    assert "cross entropy" in fused_in(model, inputs)


@LOSSES
def test_no_float32_copy_of_the_logits_is_saved(name, head, device):
    model = leanops.convert(build(name, head).to(device))
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        torch.autocast(device, torch.bfloat16),
    ):
        output = model(**labelled(model, device))
    assert output.loss.dtype == torch.float32
    like_logits = [x for x in saved if x.dim() > 1 and x.size(-1) == VOCABULARY]
    assert [x.dtype for x in like_logits] == [torch.bfloat16]
    assert like_logits[0].data_ptr() != output.logits.data_ptr()  # The caller may edit those.


def test_the_count_of_a_whole_batch_divides_the_sum():
    stock = build("llama", "CausalLM")
    model = leanops.convert(copy.deepcopy(stock))
    for count in (torch.tensor(7), 11, 13):
        inputs = labelled(stock) | {"num_items_in_batch": count}
        assert_close(results(model, inputs), results(stock, inputs))
        assert "cross entropy" in fused_in(model, inputs)


def test_a_loss_function_of_the_users_is_used_and_a_patch_of_torchs_is_seen(monkeypatch):
    model = leanops.convert(build("llama", "CausalLM"))
    inputs = labelled(model)
    plain = model(**inputs).loss
    with monkeypatch.context() as patch:
        original = F.cross_entropy
        patch.setattr(F, "cross_entropy", lambda *args, **kwargs: 2 * original(*args, **kwargs))
        torch.testing.assert_close(model(**inputs).loss, 2 * plain)
    model.loss_function = lambda logits, **_: logits.sum()
    output = model(**inputs)
    assert output.loss == output.logits.sum()


def test_an_inline_loss_keeps_its_dtype_and_its_class_weights():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = None

        def forward(self, logits, labels):
            return nn.CrossEntropyLoss(self.weights, label_smoothing=0.1)(logits, labels)

    stock, model = Classifier(), leanops.convert(Classifier())
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    assert model(logits.bfloat16(), labels).dtype == torch.bfloat16
    for stock.weights in (None, torch.rand(5)):
        model.weights = stock.weights
        torch.testing.assert_close(model(logits, labels), stock(logits, labels))
    with pytest.raises((IndexError, ValueError), match="5"):
        model(logits, labels.index_fill(0, torch.tensor(0), 5))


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
    narrow_rows = [x for x in saved if x.shape == (BATCH, LENGTH, 32) and x.dtype == torch.bfloat16]
    assert len(narrow_rows) > len({x.data_ptr() for x in narrow_rows})
