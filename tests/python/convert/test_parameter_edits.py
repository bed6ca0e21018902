"""A parameter that the stock model does not save may be edited before backward, as by an optimiser's step."""

import copy

import pytest
import torch

import leanops
from agreement import assert_identical
from architectures import build, inputs_for
from plans import names_of

pytestmark = pytest.mark.slow

SETTINGS = {"qwen3": {"head_dim": 16}, "gemma3_text": {"head_dim": 32}}
each_mode = pytest.mark.parametrize("autocast", [False, True])


def pair(name, device):
    stock = build("llama" if name == "lora" else name, use_cache=False, **SETTINGS.get(name, {})).to(device)
    if name == "lora":
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return stock.train(), leanops.convert(copy.deepcopy(stock))


def gradients(model, inputs, autocast, edited=(), order=1):
    """The parameters called `edited` are negated from the end of forward to the end of backward."""
    trained = [each for each in model.parameters() if each.requires_grad]
    with torch.autocast(trained[0].device.type, torch.bfloat16, autocast):
        loss = model(**inputs)[0].float().sin().sum()
    for name in edited:
        model.get_parameter(name).detach().neg_()
    try:
        for remaining in reversed(range(order)):
            results = torch.autograd.grad(loss, trained, create_graph=remaining > 0, materialize_grads=True)
            loss = sum(each.square().sum() for each in results)
        return results
    finally:
        for name in edited:
            model.get_parameter(name).detach().neg_()


def is_saved(stock, inputs, autocast, name):
    try:
        gradients(stock, inputs, autocast, [name])
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


@each_mode
@pytest.mark.parametrize("name", ["bert", "gpt2", "qwen3", "gemma3_text", "lora"])
def test_editing_what_stock_does_not_save_changes_no_gradient(name, autocast, device):
    stock, model = pair(name, device)
    inputs = inputs_for(stock, device)
    unsaved = [each for each, _ in stock.named_parameters() if not is_saved(stock, inputs, autocast, each)]
    assert unsaved
    for _ in range(3):
        torch.testing.assert_close(gradients(model, inputs, autocast, unsaved), gradients(model, inputs, autocast))


def test_a_second_derivative_reads_the_adapters_of_the_forward_pass():
    peft = pytest.importorskip("peft")
    layers = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Tanh(), torch.nn.Linear(24, 8))
    stock = peft.get_peft_model(layers, peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False))
    model, inputs = leanops.convert(copy.deepcopy(stock)), {"input": torch.randn(1, 5, 16)}
    adapters = [name for name, each in stock.named_parameters() if each.requires_grad]
    actual = gradients(model, inputs, True, adapters, order=2)
    assert_identical(actual, gradients(model, inputs, True, order=2))
    for ours, theirs in zip(actual, gradients(stock, inputs, True, adapters, order=2), strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


@each_mode
@pytest.mark.parametrize("name", ["bert", "gpt2", "qwen3", "lora"])
def test_usual_models_copy_no_parameter_for_that(name, autocast, plans):
    stock, model = pair(name, "cpu")
    inputs = inputs_for(stock)
    gradients(model, inputs, autocast)
    assert plans
    assert not any("cast" in steps for steps in names_of(plans))
