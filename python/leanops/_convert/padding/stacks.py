"""Whether a stack may skip its padding. Any one layer that mixes tokens would read what the others have skipped."""

import enum
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_ROW_WISE = (nn.Identity, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU)
_SETTINGS = (int, float, str, enum.Enum, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Layer(NamedTuple):
    """One item of a stack's containers."""

    name: str
    traits: frozenset[str]
    """All that may steer its code. Where they are those of layers that work row by row, it is taken to do so too."""
    is_torchs: bool
    """Whether it is one of torch's transformer layers, which are known."""
    parameters: int


class Stack:
    """The layers that one loop runs, and what their graphs have shown. It holds no reference to them."""

    def __init__(self, where: str, layers: tuple[Layer, ...]) -> None:
        self.where, self.layers = where, layers
        self._proved = {trait for layer in layers if layer.is_torchs for trait in layer.traits}
        self._mixing: dict[int, str] = {}
        self._unknown = self._first_unknown()
        self.is_known_at_once = self._unknown is None
        self._has_run: set[int] = set()
        self._given_up: str | None = None
        self._has_told = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.where, self.layers)

    def note_proof(self, index: int) -> None:
        """The layer's present graph mixes tokens only by attention."""
        self._mixing.pop(index, None)
        if self._unknown is not None:
            self._proved |= self.layers[index].traits
            self._unknown = self._first_unknown()

    def note_mixing(self, index: int, reason: str) -> None:
        """Its present graph may mix them in another way."""
        self._mixing[index] = f"{self.layers[index].name} {reason}"

    def give_up(self, reason: str) -> None:
        """Has the stack run padded from now on."""
        self._given_up = reason

    def fallback_reason(self, index: int) -> str | None:
        """Why this layer must run padded. The log has it once that is more than a first pass's caution."""
        if reason := self._given_up or next(iter(self._mixing.values()), None):
            self.tell(reason)
        elif self._unknown is not None:
            reason = f"{self._unknown} is not known to mix tokens only by attention"
            if index in self._has_run:
                self.tell(reason)
            self._has_run.add(index)
        return reason

    def tell(self, reason: str) -> None:
        """Logs the first reason for running padded."""
        if not self._has_told:
            self._has_told = True
            message = "leanops.convert: did not skip the padding, because %s (%s)"
            logging.getLogger("leanops").warning(message, reason, self.where)

    def _first_unknown(self) -> str | None:
        return next((layer.name for layer in self.layers if not layer.traits <= self._proved), None)


class Place(NamedTuple):
    """Where a block is in its stack. It has no index if it is only a part of a layer."""

    stack: Stack
    layer: int | None


def places_in(names: Mapping[nn.Module, str], torchs: Collection[nn.Module]) -> Iterator[tuple[nn.Module, Place]]:
    """Each module with its place in the nearest container around it. One that is in none is a stack of its own."""

    def layer(module: nn.Module) -> Layer:
        size = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
        return Layer(f"{names[module]} ({type(module).__name__})", frozenset(_traits(module)), module in torchs, size)

    places: dict[nn.Module, Place] = {}
    zipped: dict[nn.Module, list[nn.Module]] = {}
    opened: set[nn.Module] = set()
    for module, name in names.items():
        around = places.get(module)
        yield module, around or Place(Stack(name, (layer(module),)), 0)
        zipped |= _zipped_lists(module)
        if isinstance(module, _CONTAINERS) and module not in opened:
            containers = [inner for each in zipped.get(module, [module]) for inner in _with_inner_lists(each)]
            opened.update(containers)
            layers = [child for each in containers for child in each.children() if child not in containers]
            stack = Stack(name, tuple(map(layer, layers)))
            places |= {child: Place(stack, index) for index, child in enumerate(layers)}
        elif around and module not in opened:
            places |= dict.fromkeys(module.children(), Place(around.stack, None))


def _zipped_lists(owner: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """For each of its lists, those of the same length, whose items one loop may run in turn."""
    lists = [each for each in owner.children() if isinstance(each, nn.ModuleList)]
    return {own: [each for each in lists if len(each) == len(own)] for own in lists}


def _with_inner_lists(container: nn.Module) -> Iterator[nn.Module]:
    """A loop over a list also runs the items of each list in it, as in `for attention, mlp in layers`."""
    yield container
    for child in container.children() if isinstance(container, nn.ModuleList) else ():
        if isinstance(child, _CONTAINERS) and type(child).forward is nn.Module.forward:
            yield from _with_inner_lists(child)


def _traits(layer: nn.Module) -> Iterator[str]:
    for module in layer.modules():
        cls = type(module)
        if cls in _ROW_WISE:
            continue
        yield (kind := f"{cls.__module__}.{cls.__qualname__}")
        # In transformers a layer that mixes tokens has a class of its own, and flags only choose windows and biases.
        if not cls.__module__.startswith("transformers."):
            yield from (f"{kind}.{name}: {type(child).__name__}" for name, child in module.named_children())
            for name in vars(module).keys() - _OF_EVERY_MODULE:
                if _is_setting(value := vars(module)[name]) or (callable(value) and name[0] != "_"):
                    yield f"{kind}.{name} = {getattr(value, '__qualname__', type(value)) if callable(value) else value}"


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if isinstance(value, tuple | list) else isinstance(value, _SETTINGS)
