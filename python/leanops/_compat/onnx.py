"""Has `torch.onnx.export` see each private op as its plain definition, whose ATen ops have standard ONNX forms."""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

# Every mask comes from one of these.
_MASK_OPS = ("leanops::_draw_key", "leanops::_dropout_mask")


def register(library: torch.library.Library) -> None:
    """Adds the rule to every private op. The exporter meets them while it functionalizes the program."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("leanops::_"):
            torch.library.register_torch_dispatch(name, FunctionalTensorMode, _functionalize, lib=library)


def _functionalize(mode: FunctionalTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> object:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    if op.name() in _MASK_OPS:
        raise ValueError("leanops: ONNX has no op for a dropout mask; call model.eval() before torch.onnx.export")
    with mode:
        return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
