"""Tiny random models of many of transformers' architectures, none of which leanops knows by name."""

import re

import pytest
import torch

transformers = pytest.importorskip("transformers")

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 8, 32, 61
_SIZES = {
    "hidden_size d_model n_embd embedding_size word_embed_proj_dim pooler_hidden_size": WIDTH,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim": 48,
    "num_hidden_layers num_layers num_decoder_layers n_layer encoder_layers decoder_layers": 2,
    "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads": 2,
    "num_key_value_heads pad_token_id": 1,
    "head_dim d_kv image_size": 16,
    "patch_size": 8,
    "vocab_size": VOCABULARY,
    "bos_token_id decoder_start_token_id": 0,
    "eos_token_id": 2,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}
RATE = re.compile(r"dropout|pdrop|drop_path")


def build(name, head="", p=0.0, **settings):
    """In training mode, with every rate at p, and with random biases and norm weights."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    rates = {key: p for key, value in defaults.items() if RATE.search(key) and not isinstance(value, bool)}
    sizes = {key: size for key, size in SIZES.items() if key in defaults}
    config = transformers.AutoConfig.for_model(name, **sizes | rates | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head and 'For'}{head}").from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 0.5 if parameter.dim() == 1 else 0.0, 0.15)
    return model.train()


def inputs_for(model, device="cpu"):
    """Text is padded on the right."""
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(BATCH, 3, 16, 16, generator=generator).to(device, model.dtype)}
    tokens = torch.randint(4, VOCABULARY, (BATCH, LENGTH), generator=generator).to(device)
    mask = (torch.arange(LENGTH) < LENGTH - torch.arange(BATCH)[:, None]).long().to(device)
    inputs = {"input_ids": tokens, "attention_mask": mask}
    return inputs | ({"decoder_input_ids": tokens[:, :5].contiguous()} if model.config.is_encoder_decoder else {})


def merely_routed():
    """Under a function mode of the user's, blocks run their stock code, with leanops' dropout."""
    return torch.overrides.BaseTorchFunctionMode()


def assert_close(actual, expected, tolerance=2e-5):
    """Each tensor by its own size, but a gradient that is truly zero by that of the others."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(each.norm().item() for each in expected.values())
    for name, each in expected.items():
        assert actual[name].dtype == each.dtype, name
        assert (actual[name] - each).norm() <= tolerance * (each.norm() + floor), name
