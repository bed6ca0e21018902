"""Which modules of a model make its logits."""

from collections import Counter
from collections.abc import Collection
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert import methods
from leanops._convert.logits.head import lazy_linear
from leanops._convert.state import Paths, is_fused_layer
from leanops._patches import is_native

_OWN_WEIGHT: Paths = (("weight",),)


def heads_of(model: nn.Module, blocks: Collection[nn.Module]) -> dict[nn.Module, Paths]:
    """Each module whose GEMM gives logits, with the paths of that GEMM's weights. A wrong guess costs only speed."""
    modules = list(model.modules())
    named = [each.get_output_embeddings() for each in modules if hasattr(type(each), "get_output_embeddings")]  # type: ignore[operator]
    if any(each is not None for each in named):
        return {each: _OWN_WEIGHT for each in modules if type(each) is nn.Linear and any(each is x for x in named)}

    kinds = Counter(map(type, blocks))
    layers = [*filter(is_fused_layer, modules), *(x for x in blocks if kinds[type(x)] > 1 and type(x) is not nn.Linear)]
    adapters = [each for each in modules if hasattr(each, "base_layer")]
    inner = {part for each in (*layers, *adapters) for part in each.modules()}
    linears = [each for each in modules if type(each) is nn.Linear and each not in inner]
    tables = [each for each in modules if isinstance(each, nn.Embedding)]
    if tied := [each for each in linears if any(each.weight is table.weight for table in tables)]:
        return dict.fromkeys(tied, _OWN_WEIGHT)
    vocabularies = {tables[0].num_embeddings, max(each.num_embeddings for each in tables)} if tables else set()
    likely = [each for each in linears if each.out_features in vocabularies][-1:]
    readers = {each: paths for each in modules if each not in inner and (paths := _tables_read_by(each))}
    if readers and not likely:
        return readers
    return dict.fromkeys(likely or [each for each in linears[-1:] if each.out_features > each.in_features], _OWN_WEIGHT)


def _tables_read_by(module: nn.Module) -> Paths:
    """The weights of embedding tables that the module's `forward` may name, as `self.embedding.weight` does."""
    forward = type(module).forward
    names = set(forward.__code__.co_names) if isinstance(forward, FunctionType) else set()
    if "weight" not in names:
        return ()
    paths = [(*name.split("."), "weight") for name, each in module.named_modules() if isinstance(each, nn.Embedding)]
    return tuple(path for path in paths if names.issuperset(path))


def lazy_output(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of calling a head, or None if that is no plain `nn.Linear`, or must run now."""
    if type(module) is not nn.Linear or len(args) != 1 or kwargs or not methods.is_unhooked(module):
        return None
    is_stock = is_native(nn.Linear, "forward") and is_native(F, "linear")
    return lazy_linear(args[0], module.weight, module.bias) if is_stock else None
