"""Small random models, with inputs that include padding.

A capture takes a second, and T5 needs seven. Tests share the graphs of one model in one mode, so most use p = 0.1 and
float64, and try other modes on few models.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import leanops
from plans import without_replay

transformers = pytest.importorskip("transformers")

BATCH, LENGTH, MEMORY_LENGTH, WIDTH, HEADS, HIDDEN, VOCABULARY = 4, 7, 5, 16, 2, 24, 50


@dataclass(frozen=True)
class Model:
    """`build(p)` gives each kind of dropout its own multiple of p, so that a rate in the wrong place shows."""

    name: str
    build: Callable
    inputs: Callable
    batch_dim: int = 0

    def stock(self, p=0.0, device="cpu", dtype=torch.float64):
        model = self.build(p)
        for parameter in model.parameters():
            # Fresh biases are zero and norm weights one, which would hide a lost or swapped one.
            nn.init.normal_(parameter, std=0.3)
        return model.to(device, dtype).train()

    def pair(self, p=0.0, device="cpu", dtype=torch.float64, **options):
        stock = self.stock(p, device, dtype)
        return stock, leanops.convert(copy.deepcopy(stock), **options)

    def arguments(self, device="cpu", dtype=torch.float64):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            inputs = self.inputs()
        return {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}


def kept(length):
    """Padded on the right, and the first sample not at all."""
    return torch.arange(length) < length - torch.arange(BATCH)[:, None]


def text():
    return {"input_ids": torch.randint(3, VOCABULARY, (BATCH, LENGTH)), "attention_mask": kept(LENGTH).long()}


def unpadded_text():
    return {"input_ids": text()["input_ids"]}


def text_and_memory():
    memory = torch.randn(BATCH, MEMORY_LENGTH, WIDTH)
    return {**text(), "encoder_hidden_states": memory, "encoder_attention_mask": kept(MEMORY_LENGTH).long()}


def two_texts():
    return {**text(), "decoder_input_ids": torch.randint(3, VOCABULARY, (BATCH, MEMORY_LENGTH))}


def images():
    return {"pixel_values": torch.randn(BATCH, 3, 8, 8)}


def bert_like(family, head="Model", **options):
    def build(p):
        config = getattr(transformers, f"{family}Config")(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=HEADS,
            intermediate_size=HIDDEN,
            hidden_dropout_prob=p,
            attention_probs_dropout_prob=2 * p,
            **options,
        )
        return getattr(transformers, family + head)(config)

    return build


def distilbert(**options):
    sizes = {"vocab_size": VOCABULARY, "dim": WIDTH, "n_layers": 2, "n_heads": HEADS, "hidden_dim": HIDDEN}
    return lambda p: transformers.DistilBertModel(
        transformers.DistilBertConfig(**sizes, dropout=p, attention_dropout=2 * p, **options)
    )


def gpt2(**options):
    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": 32}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    return lambda p: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **tokens, resid_pdrop=p, attn_pdrop=2 * p, embd_pdrop=3 * p, **options)
    )


def t5(**options):
    sizes = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 8, "d_ff": HIDDEN, "num_layers": 2, "num_heads": 3}
    return lambda p: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=p, decoder_start_token_id=0, **options)
    )


def torch_transformer(**options):
    def build(p):
        model = nn.Transformer(WIDTH, HEADS, 2, 1, HIDDEN, p, **options)
        for index, module in enumerate(model.modules()):
            if isinstance(module, nn.Dropout):
                module.p = p * (1 + index / 20)
        return model

    return build


def sequences(batch_dim):
    def inputs():
        return {
            "src": torch.randn(BATCH, MEMORY_LENGTH, WIDTH).movedim(0, batch_dim),
            "tgt": torch.randn(BATCH, LENGTH, WIDTH).movedim(0, batch_dim),
            "src_key_padding_mask": ~kept(MEMORY_LENGTH),
            "memory_key_padding_mask": ~kept(MEMORY_LENGTH),
            "tgt_mask": nn.Transformer.generate_square_subsequent_mask(LENGTH),
        }

    return inputs


DECODER = {"is_decoder": True, "add_cross_attention": True}
FAMILIES = [
    Model("bert", bert_like("Bert"), text),
    Model("gpt2", gpt2(), text),
    Model("vit", bert_like("ViT", image_size=8, patch_size=4), images),
    Model("t5", t5(), two_texts),
    Model("post_norm", torch_transformer(batch_first=True), sequences(0)),
    Model("pre_norm", torch_transformer(norm_first=True, activation="gelu"), sequences(1), batch_dim=1),
]
VARIANTS = [
    Model("roberta", bert_like("Roberta"), text),
    Model("distilbert", distilbert(), text),
    Model("bert_decoder", bert_like("Bert", "LMHeadModel", **DECODER, hidden_act="silu"), text_and_memory),
    Model("distilbert_chunked", distilbert(chunk_size_feed_forward=1), text),
    Model("gpt2_unpadded", gpt2(scale_attn_by_inverse_layer_idx=True, activation_function="gelu_fast"), unpadded_text),
    Model("gpt2_decoder", gpt2(add_cross_attention=True, activation_function="gelu_pytorch_tanh"), text_and_memory),
    Model("vit_unbiased", bert_like("ViT", image_size=8, patch_size=4, qkv_bias=False), images),
    Model("t5_gated", t5(feed_forward_proj="gated-gelu"), two_texts),
    Model("pre_norm_unbiased", torch_transformer(norm_first=True, batch_first=True, bias=False), sequences(0)),
]
MODELS = {model.name: model for model in FAMILIES + VARIANTS}


def each(*names):
    return pytest.mark.parametrize("row", [MODELS[name] for name in names], ids=names)


each_model = each(*MODELS)
each_quick_family = each("bert", "gpt2", "post_norm", "pre_norm")
each_family = each(*(model.name for model in FAMILIES))


def output_of(model, arguments):
    output = model(**arguments)
    return output if isinstance(output, torch.Tensor) else output[0]


def results_of(model, arguments, call=None):
    """The output, and each parameter's gradient for a random upstream one, from a fixed seed."""
    model.zero_grad()
    torch.manual_seed(2)
    output = output_of(model if call is None else call, arguments)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(3))
    output.backward(upstream.to(output))
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output.detach(), **gradients}


def assert_same(actual, expected):
    """To float32's rounding, since stock T5 takes its norm in float32 whatever the model's dtype."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def ops_of(model, arguments):
    """The names of the ops that one forward pass runs."""
    with (
        without_replay(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile,
    ):
        output_of(model, arguments)
    return [event.name for event in profile.events()]
