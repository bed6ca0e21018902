"""What a tensor subclass that has no memory needs. An ATen op that torch renames is just missed."""

from contextlib import suppress

import torch
from torch import Tensor

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze.dim", "alias", "detach")
VIEWS = {f"aten::{name}" for name in (*_RESHAPES, "slice.Tensor", "select.int", "transpose.int", "permute", "t")}
"""Those that show no element twice."""
COPIES = {"aten::clone", "aten::_to_copy"}


def forbid_memory(wrapper: Tensor, message: str) -> None:
    """Code that asks for its address gets an error, and not null. A torch without CUDA can stop only writers."""
    with suppress(AttributeError):
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
        storage = torch._C._storage_address(wrapper)  # type: ignore[attr-defined]
        torch._C._set_storage_data_ptr_access_error_msg(storage, message)
