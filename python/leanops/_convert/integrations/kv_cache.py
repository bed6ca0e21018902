"""Lets one graph serve every layer, although transformers hands each an empty key-value cache, even in training.

Indexing the cache would tie a graph to its layer. So the block gets a stand-in, which holds that layer's entry alone.
The entry is the real one, and its own code is traced. A cache that holds tokens has no stand-in: the stock code runs.
"""

import functools
import sys
from typing import Any

from torch import Tensor, nn

from leanops._convert.capture.integration import INTEGRATIONS, Call, Integration, StandIn, Unfusable
from leanops._patches import is_intact, originals

_HOME = "transformers.cache_utils"
_REPLACED = ("update", "get_seq_length", "__len__")
"""The methods of a cache that do not run when it has a stand-in."""
_GENERATES = Unfusable("it is generating from a key-value cache", is_expected=True)
_UNKNOWN = Unfusable(
    "its key-value cache holds tokens, is patched, or is of a kind that leanops does not know (try use_cache=False)",
    is_expected=False,
)


class KeyValueCache(Integration):
    """Replaces the cache among a call's arguments."""

    def stand_in(self, call: Call, notes: dict[str, Any]) -> StandIn | Unfusable | None:
        """Returns None for a call without a cache."""
        stock, block, args, kwargs = call
        if (cache := _find(args, kwargs)) is None:
            return None
        if "layer_idx" not in notes:
            notes["layer_idx"] = _layer_of(block)
        if (replacement := _stand_in_maker(sys.modules[_HOME])(cache, notes["layer_idx"])) is None:
            return _UNKNOWN if block.training else _GENERATES

        def finish(output: Any) -> Any:
            replacement.fill(cache)
            return _swapped(output, replacement, cache)

        return StandIn((stock, block, _swapped(args, cache, replacement), _swapped(kwargs, cache, replacement)), finish)

    def is_private(self, value: object) -> bool:
        """True for a stand-in and its entry."""
        return type(value).__module__ in (_HOME, __name__)


INTEGRATIONS.append(KeyValueCache())


def _find(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base = getattr(sys.modules.get(_HOME), "Cache", None)
    if base is not None:
        for each in (*args, *kwargs.values()):
            if each is not None and base in type(each).__mro__:
                return each
    return None


def _layer_of(block: nn.Module) -> int:
    """Its place in a cache, or -1 if it names none."""
    indices = (vars(module).get("layer_idx") for module in block.modules())
    return min((index for index in indices if isinstance(index, int)), default=-1)


def _swapped(tree: Any, old: Any, new: Any) -> Any:
    """A call's arguments, or its output, with another cache."""
    if type(tree) in (tuple, list):
        return type(tree)([new if each is old else each for each in tree])
    if type(tree) is dict:
        return {name: new if each is old else each for name, each in tree.items()}
    for name in [name for name, each in tree.items() if each is old] if isinstance(tree, dict) else ():
        tree[name] = new
    return tree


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
def _stand_in_maker(utils: Any) -> Any:
    """A function from a cache and a layer's index to a stand-in, or None. A block that asks more of one is refused."""
    stock = {*vars(utils.DynamicCache()), *vars(utils.EncoderDecoderCache(utils.DynamicCache(), utils.DynamicCache()))}
    usual = {*stock, "entry", "has_layers", "layer_idx"}
    stock_code = {cls: originals(cls, *_REPLACED) for cls in (utils.DynamicCache, utils.EncoderDecoderCache)}

    class EmptyCache(utils.DynamicCache):
        layers = property(_refuse)

        def __init__(self, real: Any, layer: int, entry: Any) -> None:
            self.entry, self.has_layers, self.layer_idx = entry, len(real) > 0, layer
            _copy_extras(real, self, usual)

        def __bool__(self) -> bool:
            return bool(self.has_layers or self.entry.is_initialized)

        def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            return self._entry_at(layer_idx).update(key_states, value_states, *args, **kwargs)

        def get_seq_length(self, layer_idx: int = 0) -> Any:
            return self._entry_at(layer_idx).get_seq_length()

        def _entry_at(self, layer_idx: int) -> Any:
            if layer_idx != self.layer_idx:
                raise NotImplementedError("it uses another layer of its key-value cache")
            return self.entry

        def fill(self, real: Any) -> None:
            if self.entry.is_initialized and (missing := self.layer_idx - len(real.layers)) >= 0:
                real.layers += [*(real.layer_class_to_replicate() for _ in range(missing)), self.entry]
            _copy_extras(self, real, usual)

    class EmptyCaches(utils.EncoderDecoderCache):
        def __init__(self, real: Any, own: EmptyCache, cross: EmptyCache) -> None:
            self.self_attention_cache, self.cross_attention_cache, self.is_updated = own, cross, _Flags()
            _copy_extras(real, self, usual)

        def __bool__(self) -> bool:
            return bool(self.self_attention_cache)

        def get_seq_length(self, layer_idx: int = 0) -> Any:
            return self.self_attention_cache.get_seq_length(layer_idx)

        def fill(self, real: Any) -> None:
            self.self_attention_cache.fill(real.self_attention_cache)
            self.cross_attention_cache.fill(real.cross_attention_cache)
            real.is_updated.update(self.is_updated.updates)
            _copy_extras(self, real, usual)

    def is_stock(cache: Any, cls: type) -> bool:
        return type(cache) is cls and is_intact(stock_code[cls]) and vars(cache).keys().isdisjoint(_REPLACED)

    def single(cache: Any, layer: int) -> EmptyCache | None:
        if not is_stock(cache, utils.DynamicCache) or cache.offloading or layer < 0:
            return None
        is_new = layer >= len(cache.layers)
        entry: Any = (cache.layer_class_to_replicate or object)() if is_new else cache.layers[layer]
        is_known = type(entry) in (utils.DynamicLayer, utils.DynamicSlidingWindowLayer)
        return EmptyCache(cache, layer, entry) if is_known and entry.get_seq_length() == 0 else None

    def make(cache: Any, layer: int) -> EmptyCache | EmptyCaches | None:
        if not is_stock(cache, utils.EncoderDecoderCache):
            return single(cache, layer)
        own, cross = single(cache.self_attention_cache, layer), single(cache.cross_attention_cache, layer)
        return None if own is None or cross is None or cache.is_updated.get(layer) else EmptyCaches(cache, own, cross)

    return make
