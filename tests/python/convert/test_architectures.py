"""A spread of architectures: fused against merely routed with dropout, and against stock without."""

import copy

import pytest
import torch

import leanops
from architectures import assert_close, build, inputs_for, merely_routed
from model_table import results_of

pytestmark = pytest.mark.slow

RELATIVE = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
ARCHITECTURES = {
    "xlm-roberta": ({}, {"3 GEMMs as one", "GEMM + bias + dropout + residual + layer norm", "attention"}),
    "mpnet": ({}, {"attention", "GEMM + bias + gelu"}),
    "deberta-v2": (RELATIVE, {"attention"}),
    "modernbert": ({}, {"rotary + attention", "gelu gate + dropout", "GEMM + dropout + residual + layer norm"}),
    "mt5": ({}, {"gelu_tanh gate + dropout", "GEMM + dropout + residual + rms norm"}),
    "bart": ({}, {"GEMM + bias + gelu + dropout"}),
    "dinov2": ({}, {"residual + layer norm"}),
    "qwen3": ({"head_dim": 16}, {"rms norm of each head + rotary", "silu gate", "GEMM + residual + rms norm"}),
    "gemma3_text": ({"head_dim": 32, "use_cache": False}, {"rms norm of each head + rotary + attention"}),
    "gemma2": ({"attn_logit_softcapping": None}, {"rotary", "gelu_tanh gate", "rms norm"}),
    "phi3": ({}, {"rotary", "silu gate"}),
    "mixtral": ({"num_local_experts": 3, "use_cache": False}, {"3 GEMMs as one", "rotary + attention"}),
    "gpt_neox": ({}, {"rotary", "GEMM + bias + gelu"}),
}
each_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


@each_architecture
def test_fusing_changes_no_mask_and_leaves_nothing_in_a_block(name, device):
    settings, patterns = ARCHITECTURES[name]
    model = leanops.convert(build(name, p=0.1, **settings).to(device), portable=True)
    inputs = inputs_for(model, device)
    fused = results_of(model, inputs)
    with merely_routed():
        assert_close(fused, results_of(model, inputs))

    report = leanops.explain(model, **inputs)
    # On a GPU, hand-written attention is fused only in 16 bits, and only there does it take RoPE.
    found = {line.what for line in report.fused}
    if device == "cuda":
        patterns = {each.removesuffix(" + attention") for each in patterns} - {"attention"}
    assert patterns <= found
    left = [line for line in report.stock if "Pooler" not in line.kind]
    assert not [line for line in left if line.what.startswith(("norm", "activation", "linear layer"))]


@each_architecture
def test_without_dropout_it_computes_what_stock_does(name, device):
    stock = build(name, **ARCHITECTURES[name][0]).to(device)
    inputs = inputs_for(stock, device)
    assert_close(results_of(leanops.convert(copy.deepcopy(stock)), inputs), results_of(stock, inputs))


@pytest.mark.cuda
@each_architecture
def test_under_autocast_on_a_gpu_it_is_as_near_to_float32_as_the_routed_code(name):
    model = leanops.convert(build(name, p=0.1, **ARCHITECTURES[name][0]).cuda(), portable=True)
    inputs = inputs_for(model, "cuda")

    def autocast_call(**arguments):
        with torch.autocast("cuda", torch.bfloat16):
            return model(**arguments)

    fused = results_of(model, inputs, autocast_call)
    with merely_routed():
        routed, exact = results_of(model, inputs, autocast_call), results_of(model, inputs)
    assert fused["output"].dtype == routed["output"].dtype

    def error(results):
        return torch.cat([(results[key] - each).flatten() for key, each in exact.items()]).norm()

    assert error(fused) <= 2 * error(routed)
