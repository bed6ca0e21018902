"""Models with random weights, nearly all from Hugging Face, and batches for them. Nothing is downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]

CLASSIFIER, IMAGE_CLASSIFIER, CAUSAL, SEQ2SEQ = "SequenceClassification", "ImageClassification", "CausalLM", "Seq2SeqLM"
DEPTH_SETTINGS = ("num_hidden_layers", "n_layer", "num_layers")
LORA_RANK = 16
SOURCE_TOKENS_A_TARGET_TOKEN = 4
SPECIAL_TOKENS = 5


@dataclass(frozen=True)
class Network:
    """A model of transformers with a head. Whatever `config` leaves out has the default of `model_type`."""

    model_type: str
    head: str
    config: Mapping[str, object]
    lora_dropout: float | None = None
    """If given, the model is frozen, and every linear layer in its blocks gets an adapter."""

    @property
    def imports(self) -> list[str]:
        """The slow imports that building it needs."""
        package = self.model_type.replace("-", "_")
        modules = ["transformers.models.auto.modeling_auto", f"transformers.models.{package}.modeling_{package}"]
        return modules + ["peft"] * (self.lora_dropout is not None)

    def changed(self, **settings: object) -> "Network":
        """The same with other settings."""
        return replace(self, config={**self.config, **settings})

    def with_layers(self, layers: int) -> "Network":
        """The same with another depth."""
        return self.changed(**{name: layers for name in DEPTH_SETTINGS if name in self.config})

    def build(self, device: str, dtype: torch.dtype) -> Any:
        """Made on its device."""
        import transformers  # It takes seconds to load, and the ops' benchmarks do without it.

        config = transformers.AutoConfig.for_model(self.model_type, **self.config)
        if self.head in (CLASSIFIER, IMAGE_CLASSIFIER):
            # Otherwise the first step writes it there, and a compiled model is compiled again for the second.
            config.problem_type = "single_label_classification"
        with torch.device(device):
            model = getattr(transformers, f"AutoModelFor{self.head}").from_config(config, dtype=dtype)
            if self.head == CAUSAL:
                model.loss_type = "ForCausalLM"  # GPT-2 otherwise logs that it assumes so, which breaks a traced graph.
            if self.lora_dropout is None:
                return model
            import peft

            lora = peft.LoraConfig(
                task_type="CAUSAL_LM", r=LORA_RANK, lora_dropout=self.lora_dropout, target_modules="all-linear"
            )
            return peft.get_peft_model(model, lora)

    def batch(self, config: Any, size: int, length: int, *, padded: bool) -> Batch:
        """Random inputs and labels, on the CPU. The first sequence is whole, and the others may be as short as half."""
        random = torch.Generator().manual_seed(length)
        classes = torch.randint(config.num_labels, (size,), generator=random)
        if self.head == IMAGE_CLASSIFIER:
            images = torch.randn(size, config.num_channels, length, length, generator=random)
            return {"pixel_values": images, "labels": classes}
        tokens = torch.randint(SPECIAL_TOKENS, config.vocab_size, (size, length), generator=random)
        labels = {
            CLASSIFIER: classes,
            CAUSAL: tokens,
            SEQ2SEQ: tokens[:, : length // SOURCE_TOKENS_A_TARGET_TOKEN].contiguous(),
        }[self.head]
        mask = padding_mask(size, length) if padded else torch.ones(size, length, dtype=torch.bool)
        inputs = tokens.masked_fill(~mask, config.pad_token_id) if padded else tokens
        return {"input_ids": inputs, "attention_mask": mask.long(), "labels": labels}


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

    def forward(self, x: Tensor, labels: Tensor) -> "Loss":
        """The loss, where a model of transformers has it."""
        for layer in self.layers:
            x = layer(x)
        return Loss(F.mse_loss(x, labels))


class Loss(NamedTuple):
    """What a step needs of a model's outputs."""

    loss: Tensor


class TorchLayers(Network):
    """An `EncoderStack`, which needs no transformers."""

    @property
    def imports(self) -> list[str]:
        """There are none."""
        return []

    def build(self, device: str, dtype: torch.dtype) -> Any:
        """Made on its device."""
        with torch.device(device):
            return EncoderStack(SimpleNamespace(**self.config)).to(dtype)

    def batch(self, config: Any, size: int, length: int, *, padded: bool) -> Batch:
        """Random inputs and targets, on the CPU, with no padding."""
        x, labels = torch.randn(2, size, length, config.hidden_size, generator=torch.Generator().manual_seed(length))
        return {"x": x, "labels": labels}


def padding_mask(size: int, length: int) -> Tensor:
    """True at the tokens of sequences from half of `length` to all of it, the first being whole. Always the same."""
    lengths = torch.randint(length // 2, length + 1, (size, 1), generator=torch.Generator().manual_seed(0))
    lengths[0] = length
    return torch.arange(length) < lengths


def blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]


def _sizes(layers: int, width: int, heads: int, inner: int) -> dict[str, object]:
    return {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}


# transformers keeps a cache by default, even in training, where it only costs.
_NO_CACHE = {"use_cache": False}
_TIED_AND_GROUPED = {"tie_word_embeddings": True, "num_key_value_heads": 8, **_NO_CACHE}

BERT = Network("bert", CLASSIFIER, _sizes(12, 768, 12, 3072))
ENCODER_LAYERS = TorchLayers("encoder_layers", "", BERT.config)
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
# All have BERT's vocabulary. With XLM-R's own, the optimiser's pass over the embeddings would be much of the step.
MINILMS = [
    Network(model_type, CLASSIFIER, {**_sizes(6, 384, 12, 1536), "vocab_size": 30522, "max_position_embeddings": 514})
    for model_type in ("bert", "xlm-roberta", "mpnet")
]
