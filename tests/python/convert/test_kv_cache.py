"""A captured block fills transformers' key-value cache as the stock code does."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import architectures
import leanops
from captured_blocks import Layer, assert_as_stock, our_masks, stack
from model_table import MODELS, assert_same, transformers
from own_models import pair, warnings_in


def cache_in(output):
    """Releases of transformers have different names for it."""
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def contents(cache):
    parts = [cache] if hasattr(cache, "layers") else [cache.self_attention_cache, cache.cross_attention_cache]
    return [(layer.keys, layer.values) for part in parts for layer in part.layers], getattr(cache, "is_updated", {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_training_fills_the_cache_as_the_stock_model_does(name):
    row = MODELS[name]
    stock, model = row.pair(0.1)
    torch.manual_seed(2)
    actual = cache_in(model(**row.arguments(), use_cache=True))
    torch.manual_seed(2)
    with our_masks():
        expected = cache_in(stock(**row.arguments(), use_cache=True))
    assert type(actual) is type(expected)
    assert_same(contents(actual), contents(expected))


def test_generation_captures_no_graph_for_a_layer_or_a_token(captures):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=None)
    stock, model = pair(transformers.GPT2LMHeadModel(config).eval())
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "pad_token_id": 0}
    actual, expected = (each.generate(torch.arange(1, 6)[None], **options) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(contents(cache_in(actual)), contents(cache_in(expected)))
    assert [type(call.args[3]).__name__ for call in captures.call_args_list] == ["GPT2Block", "LayerNorm"]


def shares_through_the_cache(self, x, cache):
    shared = getattr(cache, "shared", 1)
    cache.shared = x.mean()
    return x * shared


@pytest.mark.parametrize(
    "use",
    [
        shares_through_the_cache,
        lambda self, x, cache: x * len(cache),
        lambda self, x, cache: x + cache.get_seq_length(),
    ],
    ids=["attribute", "length", "first_layer"],
)
def test_a_block_that_asks_more_of_its_cache_gets_the_stock_answers(use):
    class Caching(Layer):
        def forward(self, x, cache):
            x = use(self, x, cache)
            cache.update(x[:, None], x[:, None], self.layer_idx)
            return super().forward(x), cache

    def call(model, x):
        cache = transformers.DynamicCache()
        for index, layer in enumerate(model):
            layer.layer_idx = index
            x, cache = layer(x, cache)
        assert type(cache) is transformers.DynamicCache
        return x + cache.layers[1].keys[:, 0]

    assert_as_stock(*stack(Caching), call=call)


def test_training_on_a_cache_that_holds_tokens_says_that_it_is_not_fused(caplog):
    row = MODELS["gpt2"]
    stock, model = row.pair()
    tokens = row.arguments()["input_ids"]
    with torch.no_grad():
        caches = [cache_in(stock(tokens)) for _ in range(2)]
    assert_same(model(tokens, past_key_values=caches[0]).logits, stock(tokens, past_key_values=caches[1]).logits)
    assert ["GPT2Block as a whole, because its key-value cache holds" in each for each in warnings_in(caplog)] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_cache_holds_the_tensors_that_attention_has_read(name):
    def gradients(model):
        output = model(input_ids=tokens, labels=tokens, use_cache=True)
        keys = [each for layer in cache_in(output).layers for each in (layer.keys, layer.values)]
        # A sliding window keeps a slice, which has no gradient in the stock model either.
        return keys, [each.stride() for each in keys], torch.autograd.grad(output.loss, keys, allow_unused=True)

    stock = architectures.build(name, "CausalLM", **({"sliding_window": 5} if name == "mistral" else {}))
    model = leanops.convert(copy.deepcopy(stock))
    for length in (8, 3, 6):
        tokens = architectures.inputs_for(stock)["input_ids"][:, :length].contiguous()
        assert_close(gradients(model), gradients(stock), atol=1e-5, rtol=1e-4)
    assert any("Block" in line.kind or "Layer" in line.kind for line in leanops.explain(model, tokens).fused)


@pytest.mark.parametrize("owner", ["DynamicCache", "Cache", "DynamicLayer", "instance"])
def test_a_patch_of_the_caches_update_reaches_attention(owner):
    def logits(model):
        cache = transformers.DynamicCache()
        model(tokens, past_key_values=transformers.DynamicCache())
        target = cache if owner == "instance" else getattr(transformers.cache_utils, owner)
        update = target.update

        def rounded(*args, **kwargs):
            return tuple(each.round() for each in update(*args, **kwargs))

        with mock.patch.object(target, "update", rounded):
            return model(tokens, past_key_values=cache).logits

    row = MODELS["gpt2"]
    tokens = row.arguments()["input_ids"]
    assert_same(*(logits(model.eval()) for model in reversed(row.pair())))
