"""Models with random weights, nearly all from Hugging Face. Nothing is downloaded."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSIFIER, IMAGE_CLASSIFIER, CAUSAL, SEQ2SEQ = "SequenceClassification", "ImageClassification", "CausalLM", "Seq2SeqLM"
MASKED = "MaskedLM"
ENCODER, LAYERS = "encoder", "layers"
"""Not heads of transformers: a `MeanPooled`, and an `EncoderStack`."""
LORA_RANK = 16
TINY = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "num_attention_heads", "n_head", "num_heads"], 2),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "intermediate_size", "d_ff"], 64),
    "num_key_value_heads": 1,
    **dict.fromkeys(["head_dim", "moe_intermediate_size", "linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "full_attention_interval"], 2),
}


@dataclass(frozen=True)
class Network:
    """A model of transformers with a head. Whatever `config` leaves out has the default of `model_type`."""

    model_type: str
    head: str
    config: Mapping[str, object]
    lora_dropout: float | None = None
    """If given, the model is frozen, and every linear layer in its blocks gets an adapter."""
    checkpointing: bool = False
    is_quantised: bool = False
    """Whether the linear layers in its blocks are bitsandbytes' NF4, as in QLoRA."""

    @property
    def imports(self) -> list[str]:
        """The slow imports that building it needs, but for PEFT, which may load bitsandbytes and so start CUDA."""
        package = self.model_type.replace("-", "_").removesuffix("_text")
        modules = ["transformers.models.auto.modeling_auto", f"transformers.models.{package}.modeling_{package}"]
        return [] if self.head == LAYERS else modules

    def changed(self, **settings: object) -> "Network":
        """The same with other settings."""
        return replace(self, config={**self.config, **settings})

    def tiny(self) -> "Network":
        """The same with two narrow layers, and few tokens or pixels."""
        sizes = {name: size for name, size in TINY.items() if name in self.config}
        inputs = {"image_size": 28} if self.head == IMAGE_CLASSIFIER else {"vocab_size": 128, "pad_token_id": 1}
        return self.changed(**sizes, **inputs)

    def build(self, device: str, dtype: torch.dtype) -> Any:
        """The model, made on its device."""
        if self.head == LAYERS:
            with torch.device(device):
                return EncoderStack(SimpleNamespace(**self.config)).to(dtype)
        import transformers  # It takes seconds to load, and the ops' benchmarks do without it.

        config = transformers.AutoConfig.for_model(self.model_type, **self.config)
        if self.head in (CLASSIFIER, IMAGE_CLASSIFIER):
            # Otherwise the first step writes it there, and a compiled model is compiled again for the second.
            config.problem_type = "single_label_classification"
        with torch.device(device):
            if self.head == ENCODER:
                return MeanPooled(transformers.AutoModel.from_config(config, dtype=dtype, add_pooling_layer=False))
            model = getattr(transformers, f"AutoModelFor{self.head}").from_config(config, dtype=dtype)
            if self.head == CAUSAL:
                model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs that it assumes so, which breaks a traced graph.
            if self.checkpointing:
                model.gradient_checkpointing_enable()
            if self.is_quantised:
                quantise(model)
            if self.lora_dropout is None:
                return model
            import peft

            lora = peft.LoraConfig(
                task_type="CAUSAL_LM", r=LORA_RANK, lora_dropout=self.lora_dropout, target_modules="all-linear"
            )
            return peft.get_peft_model(model, lora)


class MeanPooled(nn.Module):
    """Embeds each text as the mean over its tokens, as sentence-transformers does."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.config = encoder, encoder.config

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """One embedding for each row."""
        hidden: Tensor = self.encoder(input_ids, attention_mask=attention_mask)[0]
        return (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class EncoderStack(nn.Module):
    """torch's own encoder layers, arranged as BERT's are, and a squared error."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
            for _ in range(config.num_hidden_layers)
        )

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The loss, where a model of transformers has it."""
        for layer in self.layers:
            x = layer(x)
        return {"loss": F.mse_loss(x, labels)}


def blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]


def quantise(model: Any) -> None:
    """Does what `from_pretrained` does with `load_in_4bit`, NF4 and double quantisation."""
    bitsandbytes = importlib.import_module("bitsandbytes")

    for parent in [module for block in blocks(model) for module in block.modules()]:
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, old in children:
            if type(old) is nn.Linear:
                sizes = old.in_features, old.out_features, old.bias is not None
                new = bitsandbytes.nn.Linear4bit(*sizes, old.weight.dtype, quant_type="nf4", device="meta")
                weight = bitsandbytes.nn.Params4bit(old.weight.detach(), quant_type="nf4", module=new)
                new.weight, new.bias = weight.to(old.weight.device), old.bias
                setattr(parent, name, new)
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this.


def _sizes(layers: int, width: int, heads: int, inner: int) -> dict[str, object]:
    return {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}


# transformers keeps a cache by default, even in training, where it only costs.
_NO_CACHE = {"use_cache": False}
_TIED_AND_GROUPED = {"tie_word_embeddings": True, "num_key_value_heads": 8, **_NO_CACHE}

BERT = Network("bert", CLASSIFIER, _sizes(12, 768, 12, 3072))
ENCODER_LAYERS = Network("encoder_layers", LAYERS, BERT.config)
GPT2 = Network("gpt2", CAUSAL, {"n_layer": 12, "n_embd": 768, "n_head": 12, **_NO_CACHE})
VIT = Network("vit", IMAGE_CLASSIFIER, {**_sizes(12, 768, 12, 3072), "num_labels": 1000})
RESNET = Network("resnet", IMAGE_CLASSIFIER, {"num_labels": 1000})
T5 = Network(
    "t5",
    SEQ2SEQ,
    {"num_layers": 12, "d_model": 768, "num_heads": 12, "d_ff": 3072, "decoder_start_token_id": 0, **_NO_CACHE},
)
MODERNBERT = Network("modernbert", CLASSIFIER, _sizes(22, 768, 12, 1152))
LLAMA = Network("llama", CAUSAL, {**_sizes(16, 2048, 32, 8192), "vocab_size": 128256, **_TIED_AND_GROUPED})
QWEN3 = Network(
    "qwen3", CAUSAL, {**_sizes(28, 1024, 16, 3072), "head_dim": 128, "vocab_size": 151936, **_TIED_AND_GROUPED}
)
LLAMA_LORA = replace(LLAMA, lora_dropout=0.05)
_SMALL = {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 128, **_NO_CACHE}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "output_router_logits": True}
_LINEAR_ATTENTION = {
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128),
    "full_attention_interval": 4,
}
QWEN3_MOE = Network("qwen3_moe", CAUSAL, {**_sizes(8, 1024, 8, 3072), **_SMALL, **_EXPERTS})
QWEN3_5 = Network("qwen3_5_text", CAUSAL, {**_sizes(8, 1024, 8, 3584), **_SMALL, **_LINEAR_ATTENTION})
# All have BERT's vocabulary. With XLM-R's own, the optimiser's pass over the embeddings would be much of the step.
MINILMS = [
    Network(model_type, CLASSIFIER, {**_sizes(6, 384, 12, 1536), "vocab_size": 30522, "max_position_embeddings": 514})
    for model_type in ("bert", "xlm-roberta", "mpnet")
]
