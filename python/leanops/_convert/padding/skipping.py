"""Chooses, for each call of a block, between its padded graph and its packed one."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from leanops._convert.log import Summary, listener
from leanops._convert.padding.packings import Masks, Packing, identity_of, read_once
from leanops._convert.padding.stacks import Place, Stack

LEAST_ON_TENSOR_CORES = 1.5e10
"""Skipped rows times a layer's parameters. An H100 trains on fewer in less time than its host takes to pack them."""
_LEAST_FOR_A_HEAD = 0.25
"""With less padding, moving a head's wide rows costs more than its GEMM saves."""


class PackedGraph(NamedTuple):
    """A graph that mixes tokens only by attention, made to run on packed rows. Numbers count the graph's inputs."""

    run: Callable[..., Any] | None
    """Takes the inputs, and then each packing and its `arguments_of`. None if there is nothing to gain."""
    seeds: tuple[int, ...]
    """For each batch of tokens, one padded input. The block's own comes first, and then an encoder's."""
    sources: tuple[int, ...]
    """What the masks are made of."""
    masks: Callable[..., Sequence[Sequence[Any]]] | None
    """From those, the fields of the `Masks` over each batch's keys. None if there is no attention, as in a head."""
    recipe: str
    """Equal for two graphs whose `masks` do the same."""
    output: int | None
    """Which result has the block's own tokens."""


class Unpackable(NamedTuple):
    """Why a graph runs padded."""

    reason: str
    may_mix: bool
    """False if the reason is a call that we cannot see into, which then counts as the stock code does."""
    has_attention: bool


class SkippedTooMuch(RuntimeError):
    """A layer needs positions that the layers before it have skipped."""


class _Skipped(NamedTuple):
    """What is known of a tensor whose padded positions have no true values."""

    identity: tuple[object, ...]
    packing: Packing
    stack: Stack


_skipped: "weakref.WeakKeyDictionary[UntypedStorage, _Skipped]" = weakref.WeakKeyDictionary()


def note_skipped(output: Tensor, packing: Packing, stack: Stack) -> None:
    """Lets the next layer check its mask, and a head skip the same rows."""
    _skipped[output.untyped_storage()] = _Skipped(identity_of(output), packing, stack)


def skipped_in(x: object) -> _Skipped | None:
    """What a layer has skipped, if x is its output."""
    found = _skipped.get(x.untyped_storage()) if _skipped and type(x) is Tensor and not x.is_sparse else None
    return found if found and found.identity == identity_of(x) else None  # type: ignore[arg-type]


def arguments_of(packing: Packing) -> tuple[Any, ...]:
    """What a packed graph takes of each packing."""
    return packing, *packing.tables, packing.length


def choose(block: Module, place: Place | None, x: Tensor, read: Callable[[], list[Packing] | None]) -> list[Packing]:
    """The packings of a layer that mixes tokens only by attention, or none if it runs padded. x is its input."""
    reason = None if place is None else _reason_in_stack(place)
    earlier = skipped_in(x)
    packings = (read() if reason is None or earlier or listener.outcomes is not None else None) or []
    if earlier and place and earlier.stack is place.stack and not (packings and earlier.packing.covers(packings[0])):
        _refuse(place, "reads positions that the masks of earlier layers hide")
    skips = place is not None and reason is None and _pays(packings, place, x)
    if listener.outcomes is not None and packings and (share := max(each.share for each in packings)):
        fate = "skip_padding=True would skip" if place is None else "is skipped" if skips else "is computed"
        why = "" if place is None or skips else f", because {reason or 'that is too little to pay for packing'}"
        listener.note(block, Summary((), (), (f"{share:.0%} of the batch is padding, which {fate}{why}",)))
    return packings if skips else []


def _pays(packings: list[Packing], place: Place, x: Tensor) -> bool:
    saved = sum(each.skipped_rows for each in packings) * place.stack.layers[place.layer or 0].parameters
    if not (x.is_cuda and saved) or (x.dtype.itemsize > 2 and not torch.is_autocast_enabled("cuda")):
        return saved > 0
    return saved >= LEAST_ON_TENSOR_CORES * _speed_of(x.device)


@functools.cache
def _speed_of(gpu: torch.device) -> float:
    """Roughly that of its 16-bit GEMMs, in H100s."""
    facts = torch.cuda.get_device_properties(gpu)
    return facts.multi_processor_count / 132 / (1 if facts.major in (9, 10) else 4)


def _reason_in_stack(place: Place) -> str | None:
    if place.layer is None:
        place.stack.tell(reason := "its layers are fused only in parts")
        return reason
    place.stack.note_proof(place.layer)
    return place.stack.fallback_reason(place.layer)


def _refuse(place: Place, reason: str) -> None:
    """What is skipped is lost, so this pass cannot go on."""
    reason = f"{place.stack.layers[place.layer or 0].name} {reason}"
    place.stack.give_up(reason)
    raise SkippedTooMuch(
        f"leanops.convert: skip_padding has skipped the padding of earlier layers, but {reason}. "
        f"From now on {place.stack.where} runs padded, so call the model again"
    )


def note_stock(place: Place | None, reason: str) -> None:
    """The block runs its stock code, which the user may not expect, and which may mix tokens in any way."""
    if place is not None and place.layer is not None and len(place.stack.layers) > 1:
        place.stack.note_mixing(place.layer, f"is not fused: {reason}")
        place.stack.tell(f"{place.stack.layers[place.layer].name} is not fused: {reason}")


class Visit:
    """One call of a block's graph. A checkpoint's recomputation calls it again, and gets the same choice."""

    def __init__(self, place: Place | None, run: Any) -> None:
        self._place, self._run = place, run
        self._packings: list[Packing] | None = None

    def __call__(self, *call: Any) -> Any:
        _present.visit = self, call[1]
        try:
            return self._run(*call)
        finally:
            _present.visit = None

    def run(self, block: Module, graph: PackedGraph | Unpackable, padded: Callable[..., Any], inputs: Any) -> Any:
        """Runs one of the two graphs."""
        if isinstance(graph, Unpackable):
            if self._packings is None:
                self._packings = []
                self._note_unpackable(block, graph, inputs)
            return padded(*inputs)
        x, place = inputs[graph.seeds[0]], self._place
        earlier = skipped_in(x) if graph.masks is None else None
        if self._packings is None:
            self._packings = self._choose(block, graph, inputs, earlier)
        if self._packings and graph.run:
            outputs = graph.run(*inputs, *[each for packing in self._packings for each in arguments_of(packing)])
        else:
            outputs = padded(*inputs)
        if place and graph.output is not None and (earlier or self._packings):
            skipped = earlier[1:] if earlier else (self._packings[0], place.stack)
            note_skipped(outputs[graph.output], *skipped)
        return outputs

    def _choose(self, block: Module, graph: PackedGraph, inputs: Any, earlier: _Skipped | None) -> list[Packing]:
        if (masks := graph.masks) is None:
            if self._place and self._place.layer is not None:
                self._place.stack.note_proof(self._place.layer)
            is_worthwhile = earlier and earlier.packing.batch_first and earlier.packing.share >= _LEAST_FOR_A_HEAD
            return [earlier.packing] if self._place and earlier and is_worthwhile else []
        seeds, sources = [inputs[index] for index in graph.seeds], [inputs[index] for index in graph.sources]

        def read_all() -> list[Packing]:
            return [Packing(list(map(Masks._make, each)), x) for each, x in zip(masks(*sources), seeds, strict=True)]

        def read() -> list[Packing] | None:
            if graph.run is None:
                return None
            how = graph.recipe, *[x.shape[:2] for x in seeds]
            return read_once(block, self._place, how, sources, read_all)

        return choose(block, self._place, seeds[0], read)

    def _note_unpackable(self, block: Module, graph: Unpackable, inputs: Any) -> None:
        place = self._place
        if place is None or place.layer is None:
            if place and graph.has_attention:
                _reason_in_stack(place)
            return
        stack, is_layer = place.stack, graph.has_attention or len(place.stack.layers) > 1
        if graph.may_mix and is_layer:
            if any(each and each.stack is stack for each in map(skipped_in, inputs)):
                _refuse(place, graph.reason)
            stack.note_mixing(place.layer, graph.reason)
        if graph.has_attention or (is_layer and any(type(x) is Tensor and x.dim() == 3 for x in inputs)):
            stack.tell(f"{stack.layers[place.layer].name} {graph.reason}")
            listener.note(block, Summary((), (), (f"any padding is computed, because it {graph.reason}",)))


class _Present(threading.local):
    visit: tuple[Visit, Module] | None = None


_present = _Present()


def entry_of(graph: PackedGraph | Unpackable, padded: Callable[..., Any]) -> Callable[..., Any]:
    """The function that takes a graph's inputs. Models share graphs, so the call's `Visit` has the flag."""

    def run(*inputs: Any) -> Any:
        if (present := _present.visit) is None:
            return padded(*inputs)
        _present.visit = None  # A block that this one calls has its own.
        return present[0].run(present[1], graph, padded, inputs)

    return run
