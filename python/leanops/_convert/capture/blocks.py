"""Which modules of a model are captured, each as one graph."""

from collections import Counter
from collections.abc import Collection, Iterator

import torch
from torch import nn

from leanops._convert.capture.integration import INTEGRATIONS
from leanops._convert.state import has_rule, is_fused_layer

_CONVOLUTIONS = nn.Conv1d.__mro__[1]
_OTHER_WEIGHTS = (_CONVOLUTIONS, nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)


def blocks_of(model: nn.Module, apart: Collection[nn.Module]) -> list[nn.Module]:
    """The layers of each stack, and the largest parts around them, such as the embeddings, final norm and head.

    No block holds a module that is to be kept `apart`.
    """
    found = list(dict.fromkeys(_blocks_within(model, apart)))
    # A lone layer of torch's gains little, which is worth a new class only in a model that has more to gain.
    return found if any(not is_torchs_layer(module) for module in found) else []


def _blocks_within(module: nn.Module, apart: Collection[nn.Module]) -> Iterator[nn.Module]:
    if module in apart or is_fused_layer(module) or isinstance(module, torch.jit.ScriptModule):
        return
    inside = list(module.modules())
    is_divided = any(_is_stack(each) or each in apart or isinstance(each, torch.jit.ScriptModule) for each in inside)
    convolutions = sum(isinstance(each, _CONVOLUTIONS) for each in inside)
    if is_divided or has_rule(module) or not is_called(module) or convolutions > max(1, sum(map(_has_matrix, inside))):
        for child in module.children():
            yield from _blocks_within(child, apart)
    elif any(_has_matrix(each) or _is_norm(each) for each in inside):
        yield module


def parts_of(block: nn.Module) -> list[nn.Module]:
    """Returns the modules to capture when the block as a whole cannot be."""
    parts = [part for child in block.children() for part in _blocks_within(child, ())]
    return [part for part in dict.fromkeys(parts) if not is_torchs_layer(part)]


def is_called(module: nn.Module) -> bool:
    """Whether the module has a `forward`, which a `ModuleList` or the like does not."""
    return type(module).forward is not nn.Module.forward


def is_torchs_layer(module: nn.Module) -> bool:
    """Whether the module is a single layer of torch's, such as `nn.Linear`."""
    return type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)


def shape_of(parameter: torch.Tensor) -> tuple[int, ...]:
    """The shape that it has in use, or none if it is lazy."""
    if nn.parameter.is_lazy(parameter):
        return ()
    return tuple(next(filter(None, (each.whole_shape(parameter) for each in INTEGRATIONS)), parameter.shape))


def _is_stack(module: nn.Module) -> bool:
    """Whether it repeats a layer that has weights and parts. A list may have just one."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    layers = [each for each in module if each is not None and any(map(_has_matrix, list(each.modules())[1:]))]
    most = max(Counter(type(each).__name__ for each in layers).values(), default=0)
    return most > 1 or (most == len(module) == 1 and isinstance(module, nn.ModuleList))


def _has_matrix(module: nn.Module) -> bool:
    return not isinstance(module, _OTHER_WEIGHTS) and 2 in _ranks(module)


def _is_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    return _ranks(module) == {1} and not type(module).__module__.startswith(("torch.", "leanops."))


def _ranks(module: nn.Module) -> set[int]:
    return {len(shape_of(each)) for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)}
