"""The ATen ops that a tensor subclass without memory can defer. One that torch renames is just missed."""

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze.dim", "alias", "detach")
VIEWS = {f"aten::{name}" for name in (*_RESHAPES, "slice.Tensor", "select.int", "transpose.int", "permute", "t")}
"""Those that show no element twice."""
COPIES = {"aten::clone", "aten::_to_copy"}
