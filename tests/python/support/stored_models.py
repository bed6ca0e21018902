"""The converted models that make_fixtures.py pickles whole, and the subclasses that those pickles name."""

import importlib

import torch

import leanops
import own_models

ROWS = {
    # Rows of model_table.py that between them have every class which 0.1.0 gave to a block.
    "0.1.0": (
        "bert_decoder",
        "roberta_decoder",
        "distilbert",
        "gpt2",
        "vit",
        "t5",
        "t5_gated",
        "post_norm",
        "pre_norm",
    ),
    # Captured blocks, torch's layers, routed functions, and a routed loss.
    "0.2.0": ("gpt2", "pre_norm", "own", "llama"),
    # The same, as stock classes with settings.
    "0.3.0": ("gpt2", "pre_norm", "own", "llama"),
}
VARIANTS = ("plain", "portable", "sharded", "subclass")
SUBCLASSED = {
    "transformers.models.bert.modeling_bert": "BertLayer BertSelfAttention",
    "transformers.models.roberta.modeling_roberta": "RobertaOutput RobertaCrossAttention",
    "transformers.models.distilbert.modeling_distilbert": "TransformerBlock",
    "transformers.models.gpt2.modeling_gpt2": "GPT2Block GPT2Attention",
    "transformers.models.vit.modeling_vit": "ViTAttention",
    "transformers.models.t5.modeling_t5": "T5Block T5LayerNorm",
    "torch.nn": "TransformerEncoderLayer MultiheadAttention",
}


def further_rows():
    """Those that model_table.py lacks."""
    from model_table import HEADS, HIDDEN, VOCABULARY, WIDTH, Model, text, transformers

    def llama(p):
        sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 2}
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": 1}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, attention_dropout=p))

    rows = Model("own", own_models.Net, lambda: {"x": own_models.batch()}), Model("llama", llama, text)
    return {row.name: row for row in rows}


def set_state_without_super(module, state):
    vars(module).update(state)


def __getattr__(name):
    """`OwnBertLayer` and so on: a user's subclass, made when it is first named."""
    for source, names in SUBCLASSED.items():
        if name.startswith("Own") and name[3:] in names.split():
            stock = getattr(importlib.import_module(source), name[3:])
            members = {"__setstate__": set_state_without_super} if name == "OwnGPT2Attention" else {}
            return globals().setdefault(name, type(name, (stock,), {"__module__": __name__, **members}))
    raise AttributeError(name)


def converted(model, variant, batch_dim):
    """Converts a stock model in place."""
    if variant == "subclass":
        for module in model.modules():
            if type(module).__name__ in " ".join(SUBCLASSED.values()).split():
                module.__class__ = __getattr__(f"Own{type(module).__name__}")
    leanops.convert(model, portable=variant == "portable")
    if variant == "sharded":
        leanops.distributed.shard_batch(model, 1, 3, dim=batch_dim)
    return model


def seeded_output(model, inputs):
    torch.manual_seed(5)
    output = model(**inputs)
    return (output if isinstance(output, torch.Tensor) else output[0]).detach()
