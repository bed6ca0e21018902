"""Where the batch is in the input of each module of a model."""

from typing import Any

import torch
from torch import nn

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_WITHOUT_BATCH = {"DisentangledSelfAttention": "pos_dropout"}
"""For a class, by name, its child that drops from a table which all samples share. This one is DeBERTa's."""


def known_batch_dims(model: nn.Module) -> dict[nn.Module, int | None]:
    """For the modules whose layout does not depend on the user's. None means that the input has no batch."""
    dims: dict[nn.Module, int | None] = {}
    for module in model.modules():
        kind = getattr(module, "original_name", type(module).__name__)
        if (batch_first := _batch_first(module, kind)) is not None:
            dims |= dict.fromkeys((module, *module.children()), 0 if batch_first else 1)
        if kind in _WITHOUT_BATCH and hasattr(module, _WITHOUT_BATCH[kind]):
            dims[getattr(module, _WITHOUT_BATCH[kind])] = None
    return dims


def _batch_first(module: Any, kind: str) -> bool | None:
    """The layout of one of torch's layers, which may be scripted. None for any other module."""
    if isinstance(module, torch.jit.ScriptModule):
        is_layer = any(kind == cls.__name__ for cls in _LAYERS)
    else:
        is_layer = isinstance(module, _LAYERS)
    return getattr(getattr(module, "self_attn", None), "batch_first", None) if is_layer else None
