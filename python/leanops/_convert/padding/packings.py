"""Reads a batch's padding from its masks, once for all the layers that get them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from leanops._convert.padding.stacks import Place
from leanops._ops.front import ops
from leanops._torch import routing
from leanops._torch.capture import without_dispatch_modes
from leanops._torch.graphs import version_of


class Masks(NamedTuple):
    """Those of one attention, as `_real_spans` takes them."""

    mask: Any = None
    padding: Any = None
    is_causal: Any = False
    has_fill: bool = False
    is_self: bool = True
    is_partial: bool = False
    """Whether a bias is left out. That may hide the rest of its keys from a pad on the left, which then reads all."""


class Packing:
    """The real rows of one padded batch. `ops/packing/packing.h` explains the tables."""

    def __init__(self, masks: Sequence[Masks], x: Tensor, batch_first: bool = True) -> None:
        """A position of x is real if it is to any of the attentions that read x's keys."""
        self.batch_first = batch_first
        self.batch, self.length = x.shape[:2] if batch_first else x.shape[1::-1]
        spans = [ops._real_spans(*each[:5], self.batch, self.length) for each in masks or [Masks()]]
        for others in spans[1:]:
            spans[0] = torch.stack([spans[0][:, 0].minimum(others[:, 0]), spans[0][:, 1].maximum(others[:, 1])], 1)
        if any(each.is_partial for each in masks):
            spans[0][:, 0] = 0
        self.spans: list[list[int]] = spans[0].tolist()
        self.tables, is_worthwhile = ops._packing(spans[0], self.length, batch_first, x.device)
        self.padded_rows, self.packed_rows = self.tables[:2]
        self.share = 1 - sum(end - start for start, end in self.spans) / max(self.batch * self.length, 1)
        """How much of the batch is padding."""
        self.skipped_rows = self.packed_rows.numel() - self.padded_rows.numel() if is_worthwhile else 0
        self.constants: dict[object, Tensor] = {}
        """The packed forms of inputs that all layers share. To hold one that is the mask would keep both for ever."""

    def covers(self, other: "Packing") -> bool:
        """Whether each real position of the other is real here too."""
        if self.spans == other.spans:
            return True
        pairs = zip(self.spans, other.spans, strict=True)
        return self.batch == other.batch and all(own[0] <= its[0] and its[1] <= own[1] for own, its in pairs)


def identity_of(x: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that show the same memory, with no write between that torch knows of."""
    version = None if x.is_inference() else version_of(x)
    return weakref.ref(x.untyped_storage()), version, x.storage_offset(), x.shape, x.stride(), x.dtype


class _Reading(NamedTuple):
    packings: list[Packing]
    readers: set[int]


_readings: "weakref.WeakKeyDictionary[UntypedStorage, dict[object, _Reading]]" = weakref.WeakKeyDictionary()
_MOST_READINGS = 8
"""Of one mask's memory."""


def read_once(
    reader: object, place: Place | None, how: object, sources: Sequence[Any], read: Callable[[], list[Packing]]
) -> list[Packing] | None:
    """What `read` gives, or gave another layer that read these masks and sizes in this way. None if it cannot wait."""
    mask = next(each for each in sources if isinstance(each, Tensor))
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    known = _readings.setdefault(mask.untyped_storage(), {})
    stack = place.stack if place and mask.is_inference() else None  # Such a mask may be refilled for the next stack.
    key = how, stack, *[identity_of(each) if isinstance(each, Tensor) else each for each in sources]
    reading = known.get(key)
    # An edit through `.data` or NumPy leaves the version as it was, so no reading serves two forward passes.
    if reading is None or (id(reader) in reading.readers and routing.backward_pass_id() < 0):
        if len(known) >= _MOST_READINGS:
            known.clear()
        with without_dispatch_modes(), torch.no_grad():  # A selective checkpoint must see the same ops twice.
            reading = known[key] = _Reading(read(), set())
    reading.readers.add(id(reader))
    return reading.packings
