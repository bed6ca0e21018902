"""Quantised linear layers, and a small Llama that has adapters on them."""

import pytest
import torch
from torch import nn

from architectures import build


def in_4_bits(layer, compute_dtype, **options):
    """A `compute_dtype` of None leaves the choice to bitsandbytes."""
    return _by_bitsandbytes(layer, "Linear4bit", compute_dtype=compute_dtype, **{"quant_type": "nf4"} | options)


def _by_bitsandbytes(layer, kind, **options):
    bnb = pytest.importorskip("bitsandbytes", reason="needs bitsandbytes")
    new = getattr(bnb.nn, kind)(layer.in_features, layer.out_features, layer.bias is not None, **options)
    new.to(layer.weight.dtype).load_state_dict(layer.state_dict())
    return new.to(layer.weight.device).requires_grad_(False)


def _by_torchao(layer):
    quantization = pytest.importorskip("torchao.quantization", reason="needs torchao")
    layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach(), 64, 64), requires_grad=False)
    return layer


QUANTISERS = {
    "4_bits": lambda layer: in_4_bits(layer, layer.weight.dtype),
    "8_bits": lambda layer: _by_bitsandbytes(layer, "Linear8bitLt", has_fp16_weights=False, threshold=6.0),
    "torchao": _by_torchao,
}


def qlora_model(quantiser, device, dtype, dropout, is_upcast=False, **settings):
    """The same in each call. `is_upcast` has the norms and embeddings in float32, as PEFT's recipe does."""
    peft = pytest.importorskip("peft")
    model = build("llama", "CausalLM", **settings).to(device, dtype)
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and quantiser != "none":
                setattr(parent, name, QUANTISERS[quantiser](child))
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = quantiser == "4_bits", quantiser == "8_bits"
    if is_upcast:
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()  # Or the first layer needs a graph of its own.
    config = peft.LoraConfig(r=8, lora_dropout=dropout, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(1)
    return peft.get_peft_model(model, config).train()
