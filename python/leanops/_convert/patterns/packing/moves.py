"""The calls by which a packed graph moves between padded tensors and packed ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leanops._convert.padding.packings import Packing, identity_of
from leanops._convert.patterns.ir.rows import take_rows
from leanops._convert.patterns.packing.layouts import BATCH, LENGTH, Dim, has_tokens, sizes_of
from leanops._torch.capture import without_dispatch_modes


def pack(x: Tensor, packing: Packing, dims: Sequence[Dim]) -> Tensor:
    """For any layout. x need only broadcast to it."""
    sizes = packing.batch, packing.length
    padded = _tokens_first(x.expand(sizes_of(dims, *sizes)), dims, *sizes)
    return _in_layout(take_rows(padded, packing.padded_rows, packing.packed_rows, False), dims)


def unpack(x: Tensor, packing: Packing, dims: Sequence[Dim]) -> Tensor:
    """Undoes `pack`."""
    return _in_layout(take_rows(_tokens_first(x, dims, 1, -1), packing.packed_rows, packing.padded_rows, True), dims)


def pack_constant(x: Tensor, packing: Packing, dims: Sequence[Dim]) -> Tensor:
    """For an input that needs no gradient, and that every layer may get."""
    if x.is_inference():  # It does not count its edits.
        return pack(x, packing, dims)
    if (key := (identity_of(x), dims)) not in packing.constants:
        with without_dispatch_modes(), torch.inference_mode(False):
            packing.constants[key] = pack(x, packing, dims)
    return packing.constants[key]


def padded_stand_in(packing: Packing, dims: Sequence[Dim]) -> Tensor:
    """Has no values, and answers questions about the padded tensor's shape."""
    return torch.empty(sizes_of(dims, packing.batch, packing.length), device="meta")


def _factors(dims: Sequence[Dim]) -> tuple[list[Dim], tuple[int, int]]:
    """Each factor as a dimension, and the places of the batch and the length among those."""
    factors: list[Dim] = [(factor,) for dim in dims for factor in dim]
    if (BATCH,) not in factors:
        factors.insert(0, (BATCH,))
    return factors, (factors.index((BATCH,)), factors.index((LENGTH,)))


def _tokens_first(x: Tensor, dims: Sequence[Dim], batch: int, length: int) -> Tensor:
    factors, places = _factors(dims)
    return x.reshape(sizes_of(factors, batch, length)).movedim(places, (0, 1))


def _in_layout(rows: Tensor, dims: Sequence[Dim]) -> Tensor:
    return rows.movedim((0, 1), _factors(dims)[1]).reshape(sizes_of(dims, *rows.shape[:2]))


def has_tokens_first(dims: Sequence[Dim]) -> bool:
    """Whether `take_rows` suits the layout as it is."""
    return dims[0] in ((BATCH,), (1,)) and tuple(dims[1:2]) == ((LENGTH,),) and not any(map(has_tokens, dims[2:]))
