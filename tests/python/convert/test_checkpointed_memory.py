"""Under transformers' default checkpointing, a converted model trains in flat memory."""

import gc

import pytest
import torch

import architectures
import leanops
from leaks import inputs_left_by_checkpoints
from model_table import MODELS

pytestmark = pytest.mark.slow


def live_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear"))


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "llama", "llama_with_lora", "qwen3"])
def test_steps_of_a_transformers_model_leave_no_tensor(name, autocast, device):
    model = architectures.build(name.removesuffix("_with_lora"), p=0.1).to(device)
    model.gradient_checkpointing_enable()
    inputs = architectures.inputs_for(model, device)
    model = leanops.convert(with_lora(model) if name.endswith("lora") else model)

    def after_a_step():
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = model(**inputs, use_cache=False)[0].float().square().sum()
        loss.backward()
        del loss
        return live_tensors(), torch.cuda.memory_allocated() if device == "cuda" else 0

    after_a_step()
    assert len({after_a_step() for _ in range(4)}) == 1


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", ["post_norm", "pre_norm"])
def test_steps_of_torchs_layers_leave_no_tensor(name, autocast, device):
    _, model = MODELS[name].pair(0.1, device, torch.float32)
    x = MODELS[name].arguments(device, torch.float32)["src"]
    for layer, inputs in (model.encoder.layers[0], [x]), (model.decoder.layers[0], [x, x]):

        def call(*inputs, layer=layer):
            with torch.autocast(device, torch.bfloat16, autocast):
                return (layer(*inputs),)

        assert inputs_left_by_checkpoints(call, inputs, use_reentrant=False) == 0
