"""A converted model computes what the stock one does."""

import math

import pytest
import torch
from torch import nn

import leanops
from benchmarks.harness.memory import saved_bytes
from model_table import (
    BATCH,
    HEADS,
    LENGTH,
    MODELS,
    WIDTH,
    assert_same,
    each,
    each_model,
    each_quick_family,
    kept,
    ops_of,
    output_of,
    results_of,
    transformers,
)
from own_models import give_torch_our_masks, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


@pytest.fixture
def stock_draws_our_masks(monkeypatch):
    return lambda: give_torch_our_masks(monkeypatch)


@each("bert", "gpt2", "post_norm", "pre_norm", "pre_norm_unbiased")
@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.1, False)], ids=["p0", "eval"])
def test_outputs_and_gradients_equal_the_stock_models(row, p, training, device):
    stock, converted = (model.train(training) for model in row.pair(p, device))
    arguments = row.arguments(device)
    assert_same(results_of(converted, arguments), results_of(stock, arguments))
    with torch.inference_mode():
        assert_same(output_of(converted.eval(), arguments), output_of(stock.eval(), arguments))


@each_model
def test_the_same_places_drop_at_the_same_rates(row, device, stock_draws_our_masks):
    stock, converted = row.pair(0.1, device, portable=device == "cuda")
    arguments = row.arguments(device)
    actual = results_of(converted, arguments)
    stock_draws_our_masks()
    assert_same(actual, results_of(stock, arguments))


@each("bert", "post_norm")
def test_a_rate_that_is_set_after_converting_takes_effect(row, stock_draws_our_masks):
    stock, converted = row.pair(0.1)
    for module in (*stock.modules(), *converted.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0.4
        elif isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.3
    actual = results_of(converted, row.arguments())
    stock_draws_our_masks()
    assert_same(actual, results_of(stock, row.arguments()))


@each_model
def test_blocks_run_the_fused_ops_and_warn_of_nothing(row, caplog):
    _, converted = row.pair(0.1)
    output_of(converted, row.arguments())
    assert not warnings_in(caplog)
    ops = ops_of(converted, row.arguments())
    assert {"leanops::_bias_dropout_add_norm", "leanops::_scaled_dot_product_attention"} <= set(ops)
    assert not {"aten::dropout", "aten::bernoulli_", "aten::pow"} & set(ops)
    # Those at the ends of torch's own stacks.
    assert ops.count("aten::layer_norm") <= 2 * isinstance(converted, nn.Transformer)


@each_quick_family
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_less_is_saved_for_backward_with_dropout_and_no_more_without(row, p):
    arguments = row.arguments()
    stock, converted = (saved_bytes(model, lambda model=model: output_of(model, arguments)) for model in row.pair(p))
    assert converted <= stock * (0.9 if p else 1)


@each_quick_family
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16"])
def test_bfloat16_has_the_stock_dtypes_and_about_the_stock_error(row, weights, device):
    stock, converted = row.pair(device=device)
    exact = results_of(stock, row.arguments(device))

    def results_and_error(model):
        with torch.autocast(device, torch.bfloat16, enabled=weights == torch.float32):
            torch.manual_seed(2)
            output = output_of(model.to(weights), row.arguments(device, weights))
        results = results_of(model, {}, call=lambda: output)
        return results, math.hypot(*((results[name] - exact[name]).norm().item() for name in exact))

    (expected, stock_error), (actual, error) = results_and_error(stock), results_and_error(converted)
    assert {name: x.dtype for name, x in actual.items()} == {name: x.dtype for name, x in expected.items()}
    assert error < 2.5 * stock_error


def test_float16_t5_keeps_its_float32_output_layers():
    row = MODELS["t5"]
    stock, converted = (model.encoder for model in row.pair(dtype=torch.float16))
    for name, module in (*stock.named_modules(), *converted.named_modules()):
        if name.endswith(".wo"):
            module.float()
    actual, expected = (model(row.arguments()["input_ids"])[0] for model in (converted, stock))
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("name", "beams"), [("gpt2", 1), ("gpt2", 2), ("bert_decoder", 1), ("t5", 2)])
def test_generate_gives_the_stock_tokens_and_scores(name, beams, device):
    row = MODELS[name]
    stock, converted = (model.eval() for model in row.pair(0.1, device))
    arguments = row.arguments(device)
    arguments.pop("decoder_input_ids", None)
    arguments["attention_mask"] = arguments["attention_mask"].flip(1)
    options = {"num_beams": beams, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}

    def generate(model):
        if "encoder_hidden_states" in arguments:  # Decoders on their own do not make this kind of cache.
            cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
            return model.generate(**arguments, **options, past_key_values=cache)
        return model.generate(**arguments, **options, use_cache=True)

    actual, expected = generate(converted), generate(stock)
    assert actual.past_key_values.get_seq_length() > 1
    assert_same((actual.sequences, actual.logits), (expected.sequences, expected.logits))


@each("gpt2_unpadded")
def test_generate_works_with_a_static_cache(row):
    stock, converted = (model.eval() for model in row.pair())
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        model.generate(row.arguments()["input_ids"], **options, cache_implementation="static")
        for model in (converted, stock)
    )
    assert_same(actual.logits, expected.logits)


@each("bert", "gpt2")
def test_hidden_states_and_eager_attention_weights_are_still_recorded(row):
    stock, converted = row.pair()
    wanted = {"output_hidden_states": True, "use_cache": False}
    assert_same(dict(converted(**row.arguments(), **wanted)), dict(stock(**row.arguments(), **wanted)))
    for model in (stock, converted):
        for module in model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = "eager"
    wanted = {"output_attentions": True, "use_cache": False}
    actual, expected = (dict(model(**row.arguments(), **wanted)) for model in (converted, stock))
    assert any(len(weights) == 2 for name, weights in actual.items() if name.endswith("attentions"))
    assert_same(actual, expected)


CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
MASKS = {
    "none": {},
    "bool": {"src_mask": CAUSAL},
    "causal_hint": {"src_mask": CAUSAL, "is_causal": True},
    "causal_hint_and_padding": {"src_mask": CAUSAL, "is_causal": True, "src_key_padding_mask": ~kept(LENGTH)},
    "per_head": {"src_mask": torch.linspace(-9, 9, BATCH * HEADS * LENGTH**2).sin().view(-1, LENGTH, LENGTH).double()},
}


def encoder_layers(**options):
    stock, other = (nn.TransformerEncoderLayer(WIDTH, HEADS, 24, 0.0, **options).double() for _ in range(2))
    other.load_state_dict(stock.state_dict())
    return stock, leanops.convert(other)


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_a_torch_layer_takes_each_kind_of_mask(masks):
    stock, converted = encoder_layers()
    arguments = {"src": torch.randn(LENGTH, BATCH, WIDTH).double(), **masks}
    assert_same(results_of(converted, arguments), results_of(stock, arguments))


def test_a_torch_layer_takes_one_sample_without_a_batch():
    stock, converted = encoder_layers(activation=nn.GELU("tanh"))
    arguments = {"src": torch.randn(LENGTH, WIDTH).double(), "src_key_padding_mask": ~kept(LENGTH)[2]}
    assert_same(results_of(converted, arguments), results_of(stock, arguments))


@pytest.mark.parametrize(
    "masks",
    [{"src_mask": CAUSAL[:1]}, {"src_key_padding_mask": ~kept(LENGTH)[:1]}, {"is_causal": True}],
    ids=["attention", "padding", "hint"],
)
def test_a_torch_layer_refuses_a_mask_that_would_only_broadcast(masks):
    with pytest.raises(ValueError, match=r"leanops\.convert: .*mask"):
        encoder_layers()[1](torch.randn(LENGTH, BATCH, WIDTH).double(), **masks)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_on_its_own_takes_three_inputs(need_weights):
    stock, converted = (layer.self_attn for layer in encoder_layers(batch_first=True))
    inputs = [torch.randn(BATCH, length, WIDTH).double() for length in (3, LENGTH, LENGTH)]
    assert_same(*(model(*inputs, ~kept(LENGTH), need_weights) for model in (converted, stock)))


def test_a_hooked_encoder_still_infers_on_padded_input():
    """Torch then sends nested tensors through each module, dropout included."""
    row = MODELS["post_norm"]
    stock, converted = (model.eval() for model in row.pair(0.1))
    for model in (stock, converted):
        model.encoder.layers[0].linear1.register_forward_hook(lambda module, inputs, output: output * 2)
    with torch.no_grad():
        assert_same(output_of(converted, row.arguments()), output_of(stock, row.arguments()))


@each("gpt2", "post_norm")
def test_a_model_whose_dropouts_became_identities_gives_the_same_results(row):
    stock, arguments = row.stock(0.1).eval(), row.arguments()
    for name, module in list(stock.named_modules()):
        if isinstance(module, nn.Dropout):
            stock.set_submodule(name, nn.Identity())
    expected = results_of(stock, arguments)
    assert_same(results_of(leanops.convert(stock), arguments), expected)


@pytest.mark.parametrize("p", [False, True, torch.tensor(0.0), torch.tensor(1.0)], ids=repr)
def test_any_rate_that_torch_takes_goes_on_working(p):
    stock, x = nn.Dropout(p), torch.randn(4, 8)
    expected = stock(x)
    assert torch.equal(leanops.convert(stock)(x), expected)
    assert hasattr(stock, "portable") != torch.is_tensor(p)


def test_a_parametrised_attention_runs_its_stock_code_until_the_parametrisation_is_removed(caplog):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, 0.0), torch.randn(3, 2, 8)
    nn.utils.parametrizations.weight_norm(layer.self_attn, "in_proj_weight")
    expected = layer(x)
    assert_same(leanops.convert(layer)(x), expected)
    assert "because of self_attn: it is parametrised" in caplog.text
    nn.utils.parametrize.remove_parametrizations(layer.self_attn, "in_proj_weight")
    assert "leanops::_bias_dropout_add_norm" in ops_of(layer, {"src": x})
    assert_same(layer(x), expected)
