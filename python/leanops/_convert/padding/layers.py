"""The padding of a call of one of torch's transformer layers."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import Module

from leanops._convert.layers.decomposed import AttentionCall
from leanops._convert.padding import skipping
from leanops._convert.padding.packings import Masks, Packing, read_once
from leanops._convert.padding.stacks import Place


def packings_of(
    layer: Module, place: Place | None, keys: Sequence[Tensor], calls: Sequence[AttentionCall], batch_first: bool
) -> list[Packing]:
    """One for each attention, or none if the layer runs padded. `keys` has the input, and then any memory."""
    # A checkpoint's recomputation must choose as its forward pass did, so later proofs do not count.
    if place is not None and place.layer is not None and not place.stack.is_known_at_once:
        place.stack.give_up("it has other layers beside torch's")
    if any(x.dim() != 3 for x in keys):
        return []
    sizes = tuple(x.shape[:2] if batch_first else x.shape[1::-1] for x in keys)
    sources = [each for call in calls for each in call]

    def read_all() -> list[Packing]:
        batch, queries = sizes[0]
        masks = [_masks_of(call, batch, queries, sizes[i][1], is_self=i == 0) for i, call in enumerate(calls)]
        return [Packing([each], x, batch_first) for each, x in zip(masks, keys, strict=True)]

    def read() -> list[Packing] | None:
        # The layer itself says what is wrong with a bad call.
        is_sound = all(size[0] == sizes[0][0] for size in sizes)
        is_sound = is_sound and all(each.device == keys[0].device for each in sources if isinstance(each, Tensor))
        has_padding = any(call.padding is not None or (call.mask is not None and call.mask.dim() > 2) for call in calls)
        return read_once(layer, place, (sizes, batch_first), sources, read_all) if is_sound and has_padding else None

    return skipping.choose(layer, place, keys[0], read)


def _masks_of(call: AttentionCall, batch: int, queries: int, keys: int, is_self: bool) -> Masks:
    heads, mask, padding, is_causal = call
    if is_causal and padding is None:  # Like torch, the layer then does not look at the mask.
        return Masks()
    views = {(queries, keys): (1, 1, queries, keys), (batch * heads, queries, keys): (batch, heads, queries, keys)}
    mask, padding = _as_ours(mask, views), _as_ours(padding, {(batch, keys): (batch, 1, 1, keys)})
    if mask is not None and padding is not None and mask.is_floating_point() and padding.is_floating_point():
        mask, padding = mask + padding, None
    return Masks(mask, padding, is_self=is_self)


def _as_ours(mask: Tensor | None, views: Mapping[tuple[int, ...], tuple[int, ...]]) -> Tensor | None:
    """One of torch's bool masks is true where a query may not look."""
    if mask is None or mask.shape not in views:
        return None
    mask = mask.reshape(views[mask.shape])
    return mask if mask.is_floating_point() else mask.logical_not()
