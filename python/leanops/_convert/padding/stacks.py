"""Whether a stack may skip its padding. Any one layer that mixes tokens would read what the others have skipped."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_ROW_WISE = (nn.Identity, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU)
_SETTINGS = (bool, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Layer(NamedTuple):
    """One item of a stack's container."""

    name: str
    traits: frozenset[str]
    """All that may steer its code. Where they are those of layers that work row by row, it is taken to do so too."""
    is_torchs: bool
    """Whether it is one of torch's transformer layers, which are known."""
    parameters: int


class Stack:
    """The layers of one container, and what their graphs have shown. It holds no reference to them."""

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
    for module, name in names.items():
        around = places.get(module)
        yield module, around or Place(Stack(name, (layer(module),)), 0)
        children = list(module.children())
        if isinstance(module, _CONTAINERS):
            stack = Stack(name, tuple(map(layer, children)))
            places |= {child: Place(stack, index) for index, child in enumerate(children)}
        elif around:
            places |= dict.fromkeys(children, Place(around.stack, None))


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
                if isinstance(value := vars(module)[name], _SETTINGS) or (callable(value) and name[0] != "_"):
                    yield f"{kind}.{name} = {getattr(value, '__qualname__', type(value)) if callable(value) else value}"
