"""`skip_padding` on transformers' models: the results of the padded run, with its dropout masks."""

import copy
from collections import Counter

import pytest
import torch

import leanops
from architectures import assert_close, build
from padded_batches import assert_same_with_the_flag, converted_pair, real_results, skipping_layers, text_batch
from plans import nodes_behind

pytestmark = pytest.mark.usefixtures("_skipping_at_any_size")

ENCODERS = "bert roberta distilbert xlm-roberta camembert mpnet modernbert electra albert deberta-v2 esm"
DECODERS = "gpt2 llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 gpt_neox opt"
BOTH = "t5 mt5 bart marian m2m_100"
SETTINGS = {
    "deberta-v2": {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 2},
    "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
    "modernbert": {"local_attention": 4},
    **{name: {"sliding_window": 3} for name in ("mistral", "gemma3_text")},
    # Where transformers applies a soft cap, it writes attention out in a way that is not fused, and so runs padded.
    "gemma2": {"sliding_window": 3, "attn_logit_softcapping": None},
    **{name: {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0} for name in ("bart", "marian", "m2m_100")},
    **{name: {"head_dim": 16} for name in ("qwen3",)},
}
LONG = (70, 9, 33, 130, 64)
"""These cross the GPU kernels' tiles."""


def model_of(name, head="", p=0.1, **settings):
    return build(name, head, p, **SETTINGS.get(name, {}), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", f"{ENCODERS} {DECODERS} {BOTH}".split())
def test_each_architecture_skips_from_its_first_pass(name, device):
    model = model_of(name).to(device)
    if device == "cuda" and name in ("mpnet", "deberta-v2"):
        pytest.skip("on a GPU, hand-written attention is fused only in 16 bits")
    inputs, real = text_batch(model, LONG if device == "cuda" else (9, 4, 6), device=device)
    assert_same_with_the_flag(
        model, inputs, real, layers=4 if name in BOTH.split() else 2, portable=True, tolerance=1e-4
    )


@pytest.mark.cuda
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "deberta-v2", "modernbert", "qwen3", "gpt2", "t5", "bart"])
def test_under_autocast_on_a_gpu_it_is_as_near_to_float32_as_the_padded_run(name, side):
    padded, skipping = converted_pair(model_of(name).cuda(), portable=True)
    inputs, real = text_batch(padded, LONG, side, "cuda")
    exact = real_results(padded, inputs, real)

    def error(model):
        results = real_results(model, inputs, real, torch.autocast("cuda", torch.bfloat16)(model))
        return torch.cat([(results[key] - each).flatten() for key, each in exact.items()]).norm()

    for _ in range(3):  # The last is replayed.
        assert error(skipping) <= 1.5 * error(padded)
    with torch.autocast("cuda", torch.bfloat16):
        assert skipping_layers(skipping, inputs) >= 2 or (side == "left" and name in ("deberta-v2", "t5"))


@pytest.mark.parametrize(("name", "attention"), [("llama", "sdpa"), ("bert", "eager"), ("bert", "sdpa")])
def test_left_padding_is_skipped(name, attention):
    model = model_of(name, attn_implementation=attention)
    assert_same_with_the_flag(model, *text_batch(model, side="left"))


@pytest.mark.parametrize(("attention", "layers"), [("sdpa", 2), ("eager", 0)])
def test_the_last_pad_on_the_left_predicts_the_first_token(attention, layers):
    """Under a finite fill it reads every key, so its row keeps its padding."""
    stock = model_of("llama", "CausalLM", p=0.0, attn_implementation=attention, use_cache=False)
    model = leanops.convert(copy.deepcopy(stock), skip_padding=True)
    inputs, real = text_batch(model, (12, 4, 6), side="left")
    labels = inputs["input_ids"].where(real, -100)
    for each in (stock, model):
        each(**inputs, labels=labels).loss.backward()
    assert_close(*({name: x.grad for name, x in each.named_parameters()} for each in (model, stock)))
    assert skipping_layers(model, inputs) == layers


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_in_eval_it_computes_what_stock_does_at_each_new_shape(name):
    stock = model_of(name).eval()
    model = leanops.convert(copy.deepcopy(stock), skip_padding=True)
    for lengths in [(9, 4, 6), (5, 11, 2, 7), (3, 14), (6, 6)]:
        inputs, real = text_batch(model, lengths)
        assert_close(real_results(model, inputs, real), real_results(stock, inputs, real))
        with torch.no_grad():
            assert bool(skipping_layers(model, inputs)) == (lengths != (6, 6))


def test_generation_from_a_padded_prompt_is_stocks():
    stock = model_of("llama", "CausalLM").eval()
    model = leanops.convert(copy.deepcopy(stock), skip_padding=True)
    inputs, _ = text_batch(model, side="left")
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.inference_mode():
        torch.testing.assert_close(*(each.generate(**inputs, **options).logits for each in (model, stock)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing_over_several_lengths(reentrant, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_dropout=0.2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model_of("llama", "CausalLM", use_cache=False), config).to(device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    padded, skipping = converted_pair(model, portable=True)
    for lengths in [(19, 4, 6), (5, 21, 2), (3, 24, 7)]:
        inputs, real = text_batch(model, lengths, device=device)
        assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real), 1e-4)
    assert skipping_layers(skipping, inputs) == 2


@pytest.mark.cuda
def test_loras_kernels_draw_the_padded_runs_masks():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_dropout=0.5, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model_of("llama", use_cache=False).half(), config, autocast_adapter_dtype=False).cuda()
    for _ in range(3):
        assert_same_with_the_flag(model, *text_batch(model, LONG, device="cuda"), tolerance=2e-2)


def test_shards_join_to_the_whole_batch():
    whole = leanops.convert(model_of("bert"), portable=True)
    inputs, real = text_batch(whole, (9, 4, 3, 7))
    expected = real_results(whole, inputs, real)["output"]
    parts = []
    for index, rows in enumerate((slice(0, 2), slice(2, 4))):
        model = leanops.convert(model_of("bert"), portable=True, skip_padding=True)
        leanops.distributed.shard_batch(model, index, 2)
        part = {name: x[rows] for name, x in inputs.items()}
        parts.append([real_results(model, part, real[rows])["output"] for _ in range(2)][-1])  # The first is audited.
        assert skipping_layers(model, part) == 2
    torch.testing.assert_close(torch.cat(parts), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_the_head_skips_those_rows_too(name, head):
    padded, skipping = converted_pair(model_of(name, head))
    inputs, real = text_batch(padded, (12, 3, 5))
    assert_close(real_results(skipping, inputs, real), real_results(padded, inputs, real))
    assert not skipping(**inputs).logits[~real].any()


def test_labels_on_pads_are_refused(device):
    model = leanops.convert(model_of("llama", "CausalLM").to(device), skip_padding=True)
    inputs, _ = text_batch(model, (20, 4, 6), device=device)
    with pytest.raises(RuntimeError, match=r"skip_padding.*labels that are left on pads"):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("convbert", {"conv_kernel_size": 3}),
        ("mobilebert", {"intra_bottleneck_size": 16, "true_hidden_size": 16}),
        ("mixtral", {"num_local_experts": 3}),
        ("lfm2", {"layer_types": ["full_attention", "conv"], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_a_stack_that_may_mix_tokens_in_another_way_runs_padded(name, settings, report):
    padded, skipping = converted_pair(model_of(name, **settings))
    inputs, real = text_batch(padded, side="left")
    for _ in range(2):
        everywhere = torch.ones_like(real)
        assert_close(real_results(skipping, inputs, everywhere), real_results(padded, inputs, everywhere))
    assert "WARNING leanops.convert: did not skip the padding, because" in report()


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_packing_and_unpacking_add_no_autograd_node(name):
    pair = converted_pair(model_of(name, use_cache=False))
    inputs, _ = text_batch(pair[0])
    padded, skipping = (nodes_behind(model(**inputs)[0]) for model in pair)
    assert skipping_layers(pair[1], inputs) == 2
    assert len(skipping) <= len(padded), skipping


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["bert", "modernbert", "qwen3"])
def test_a_packed_layer_is_replayed_with_new_tables_and_still_checks_its_gradient(name, monkeypatch):
    model = leanops.convert(model_of(name, use_cache=False).cuda().bfloat16(), skip_padding=True)
    for turn in range(4):
        inputs, real = text_batch(model, LONG[turn:] + LONG[:turn], device="cuda")
        with torch.profiler.profile(acc_events=True) as profile:
            replayed = real_results(model, inputs, real)
    counts = Counter(event.name for event in profile.events())
    assert min(counts["leanops::replay"], counts["leanops::replay_backward"]) >= 2, counts
    with pytest.raises(RuntimeError, match="skip_padding has skipped the padded positions"):
        model(**inputs)[0].backward(torch.rand_like(model(**inputs)[0]))
    monkeypatch.setenv("LEANOPS_REPLAY", "0")
    torch.testing.assert_close(replayed["output"], real_results(model, inputs, real)["output"], rtol=0, atol=0)
    assert_close(replayed, real_results(model, inputs, real), 1e-2)


def test_explain_promises_no_skipping_to_a_layer_that_runs_in_parts():
    model = leanops.convert(model_of("llama"))
    for layer in model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    assert not leanops.explain(model, **text_batch(model)[0]).padding
