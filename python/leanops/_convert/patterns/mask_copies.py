"""One copy of an attention mask for all the layers that save it, so that the caller may edit it before backward."""

import weakref
from typing import Any

from torch import Tensor

from leanops._torch.checkpoints import current_checkpoint
from leanops._torch.graphs import version_of

_copies: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
"""By the mask's id. A copy lives only while an autograd graph holds it."""


def shared_copy(mask: Tensor, layer: Tensor | None) -> Tensor:
    """`layer` is a parameter of the calling block. One that comes again is in a new forward pass."""
    if current_checkpoint()[0] is not None:  # It saves nothing, and the stock code too would read the mask again.
        return mask
    copy: Any = _copies.get(id(mask))
    # An edit through `.data` or NumPy leaves the version as it was, so no copy serves two passes.
    if copy is None or copy.source() is not mask or copy.source_version != version_of(mask) or id(layer) in copy.layers:
        unexpanded = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        copy = _copies[id(mask)] = unexpanded.clone()
        copy.source, copy.source_version, copy.layers = weakref.ref(mask), version_of(mask), set()
    copy.layers.add(id(layer))
    result: Tensor = copy if copy.shape == mask.shape else copy.expand(mask.shape)
    return result
