"""Opens the models that 0.1.0 pickled whole. It had a class of its own for each block of six transformers families."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from torch.nn import Module

from leanops._convert import capture
from leanops._convert.capture import runner
from leanops._convert.conversion import convert
from leanops._convert.dropout import routed
from leanops.nn import ScaledDotProductAttention
from leanops.nn._keyed import KeyedModule

_BERT_PARTS = ("SelfAttention", "CrossAttention", "SelfOutput", "Intermediate", "Output", "Layer")
_CLASSES = {
    "bert": [f"Bert{part}" for part in _BERT_PARTS],
    "roberta": [f"Roberta{part}" for part in _BERT_PARTS],
    "distilbert": ["DistilBertSelfAttention", "FFN", "TransformerBlock"],
    "gpt2": ["GPT2Attention", "GPT2MLP", "GPT2Block"],
    "vit": ["ViTAttention", "ViTMLP", "ViTLayer"],
    "t5": ["T5LayerNorm", "T5Attention", "T5DenseActDense", "T5DenseGatedActDense", "T5Block"],
}
"""For each Python module that 0.1.0 had in `families`. A class has the name of its stock class."""


_MOVED = {
    "_routing": "_convert.dropout",
    "_routing.route": "_convert.dropout.route",
    "_convert.audit": "_convert.dropout.audit",
    "_convert.routed": "_convert.dropout.routed",
    "_convert.subclasses": "_convert.dropout.subclasses",
    "_convert.families": "_convert.layers",
    "_convert.families.torch_attention": "_convert.layers.attention",
    "_convert.families.torch_transformer": "_convert.layers.transformer",
}


def add_modules(package: str = "leanops._convert.families") -> None:
    """Makes the old modules importable. Only a look-up of one of their classes imports transformers."""
    for old, new in _MOVED.items():
        sys.modules[f"leanops.{old}"] = importlib.import_module(f"leanops.{new}")
    vars(capture).update(Capture=runner.Capture, Kind=runner.Kind)
    for family in _CLASSES:
        module = sys.modules[f"{package}.{family}"] = ModuleType(f"{package}.{family}")
        vars(module)["__getattr__"] = functools.partial(_old_class, family)


@functools.cache
def _old_class(family: str, name: str) -> type:
    if name not in _CLASSES[family]:
        raise AttributeError(f"leanops 0.1.0 had no class {name} for {family}")
    stock = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    return type(name, (stock, _Old), {})


class _Old:
    """A module has such a class only until pickle hands it its state. The first base is its stock class."""

    def __init_subclass__(cls) -> None:
        # On the class itself, since `subclasses.joined` puts a user's subclass first, which may have its own.
        cls.__setstate__ = _convert_again


def _convert_again(module: Module, state: Any) -> None:
    """Pickle finishes a block after its parts, so the block's conversion replaces theirs."""
    module.__class__ = type(module).__bases__[0]
    module.__setstate__(state)
    parts = list(module.modules())
    keyed = [part for part in parts if isinstance(part, KeyedModule)]
    kept = {
        part: part.sdpa
        for part in parts
        if (part is module or routed.has_route(part))
        and isinstance(getattr(part, "sdpa", 0), ScaledDotProductAttention)
    }
    for part in parts:
        routed.unroute(part)
    for part in kept:
        del part.sdpa
    convert(module, portable=any(part.portable for part in keyed))
    for part, sdpa in kept.items():
        part.sdpa = sdpa
    if keyed:
        for part in module.modules():
            place = vars(part).get("_route", part)
            if hasattr(place, "_shard_count") and place not in keyed:
                for name in ("_shard_index", "_shard_count", "_shard_dim"):
                    setattr(place, name, getattr(keyed[0], name))
