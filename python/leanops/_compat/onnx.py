"""Has `torch.onnx.export` see each private op as its definition, whose ATen ops have standard ONNX forms."""

from typing import Any

import torch

from leanops._after_import import after_import
from leanops._torch import MissingFromTorch, onnx

# Every mask comes from one of these.
_MASK_OPS = ("leanops::_draw_key", "leanops::_dropout_mask")


def register(library: torch.library.Library) -> None:
    """Adds the rule to every private op. The exporter meets them while it functionalizes the program."""
    try:
        for name in onnx.all_op_names():
            if name.startswith("leanops::_"):
                torch.library.register_torch_dispatch(name, onnx.FunctionalMode, _functionalize, lib=library)
    except MissingFromTorch:
        # The exporter then refuses our ops as unknown ones, and the log says why.
        after_import("torch.onnx", onnx.check)


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> object:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    if op.name() in _MASK_OPS:
        raise ValueError("leanops: ONNX has no op for a dropout mask; call model.eval() before torch.onnx.export")
    with mode:
        return onnx.caller_by_key_of(op)(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
