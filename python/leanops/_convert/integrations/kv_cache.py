"""Lets one graph serve every layer, although transformers hands each an empty key-value cache, even in training.

Indexing the cache would tie a graph to its layer. So the block gets a stand-in, which only notes what it is given, and
the real cache is filled afterwards. A cache that holds tokens has no stand-in: the stock code generates.
"""

import functools
import sys
from typing import Any

from torch import Tensor, nn

_HOME = "transformers.cache_utils"


def find(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The cache among a call's arguments, or None."""
    base = getattr(sys.modules.get(_HOME), "Cache", None)
    if base is not None:
        for each in (*args, *kwargs.values()):
            if each is not None and base in type(each).__mro__:
                return each
    return None


def layer_of(block: nn.Module) -> int:
    """Its place in a cache, or -1 if it names none."""
    indices = (vars(module).get("layer_idx") for module in block.modules())
    return min((index for index in indices if isinstance(index, int)), default=-1)


def stand_in(cache: Any, layer: int) -> Any:
    """None unless the cache would give this layer back just what it puts in. Its `fill` passes that on to the cache."""
    utils = sys.modules[_HOME]
    single, double = _stand_in_classes(utils)
    if type(cache) is not utils.EncoderDecoderCache:
        return single(cache, layer) if _is_empty(cache, layer, utils) else None
    parts = (cache.self_attention_cache, cache.cross_attention_cache)
    is_empty = all(_is_empty(part, layer, utils) for part in parts) and not cache.is_updated.get(layer)
    return double(cache, *(single(part, layer) for part in parts)) if is_empty else None


def swapped(tree: Any, old: Any, new: Any) -> Any:
    """A call's arguments, or its output, with another cache."""
    if type(tree) in (tuple, list):
        return type(tree)([new if each is old else each for each in tree])
    if type(tree) is dict:
        return {name: new if each is old else each for name, each in tree.items()}
    for name in [name for name, each in tree.items() if each is old] if isinstance(tree, dict) else ():
        tree[name] = new
    return tree


def _is_empty(cache: Any, layer: int, utils: Any) -> bool:
    if type(cache) is not utils.DynamicCache or cache.offloading or layer < 0:
        return False
    if layer >= len(cache.layers):
        return True
    own = cache.layers[layer]
    return type(own) in (utils.DynamicLayer, utils.DynamicSlidingWindowLayer) and own.get_seq_length() == 0


def _copy_extras(source: Any, target: Any, usual: set[str]) -> None:
    """Some models keep their own attributes on a cache."""
    for name in vars(source).keys() - usual:
        setattr(target, name, getattr(source, name))


def _refuse(_: object) -> None:
    raise NotImplementedError("it reads its key-value cache")


class _Flags:
    """Stands in for `is_updated`."""

    def __init__(self) -> None:
        self.updates: list[tuple[object, object]] = []

    def get(self, index: object, default: object = None) -> bool:
        return bool(self.updates)

    def __setitem__(self, index: object, flag: object) -> None:
        self.updates.append((index, flag))


@functools.cache
def _stand_in_classes(utils: Any) -> tuple[type, type]:
    """A block that asks more of its cache than these can answer is not captured."""
    stock = {*vars(utils.DynamicCache()), *vars(utils.EncoderDecoderCache(utils.DynamicCache(), utils.DynamicCache()))}
    usual = {*stock, "updates", "has_layers", "layer_idx"}

    class EmptyCache(utils.DynamicCache):
        layers = property(_refuse)

        def __init__(self, real: Any, layer: int) -> None:
            self.updates: list[tuple[Tensor, Tensor, Any, Any]] = []
            self.has_layers, self.layer_idx = len(real) > 0, layer
            _copy_extras(real, self, usual)

        def __bool__(self) -> bool:
            return self.has_layers or bool(self.updates)

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if self.updates or layer_idx != self.layer_idx:
                raise NotImplementedError("it writes to its key-value cache twice, or not at its layer_idx")
            # `positive` does nothing, but tells the patterns that any strides will do: the real cache copies these.
            self.updates.append((key_states.positive(), value_states.positive(), args, kwargs))
            return key_states, value_states

        def get_seq_length(self, layer_idx: int = 0) -> int:
            if layer_idx != self.layer_idx:
                raise NotImplementedError("it reads another layer of its key-value cache")
            return self.updates[0][0].size(-2) if self.updates else 0

        def fill(self, real: Any) -> None:
            for keys, values, args, kwargs in self.updates:
                real.update(keys, values, self.layer_idx, *args, **kwargs)
            _copy_extras(self, real, usual)

    class EmptyCaches(utils.EncoderDecoderCache):
        def __init__(self, real: Any, own: EmptyCache, cross: EmptyCache) -> None:
            self.self_attention_cache, self.cross_attention_cache, self.is_updated = own, cross, _Flags()
            _copy_extras(real, self, usual)

        def __bool__(self) -> bool:
            return bool(self.self_attention_cache)

        def get_seq_length(self, layer_idx: int = 0) -> int:
            return self.self_attention_cache.get_seq_length(layer_idx)

        def fill(self, real: Any) -> None:
            self.self_attention_cache.fill(real.self_attention_cache)
            self.cross_attention_cache.fill(real.cross_attention_cache)
            real.is_updated.update(self.is_updated.updates)
            _copy_extras(self, real, usual)

    return EmptyCache, EmptyCaches
