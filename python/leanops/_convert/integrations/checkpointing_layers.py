"""transformers' newer layers, whose class wraps `forward` in a checkpoint. The block is then what that wraps."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch.nn import Module

from leanops._convert.capture.integration import INTEGRATIONS, Integration
from leanops._patches import home_of


class CheckpointingLayers(Integration):
    """Runs transformers' own wrapper, so that it decides whether and how to checkpoint."""

    def checkpointing(self, block: Module, inner: Callable[..., Any]) -> Callable[..., Any] | None:
        """None also while checkpointing is off, since a graph can then hold the wrapper."""
        if not vars(block).get("gradient_checkpointing") or type(outer := type(block).forward) is not FunctionType:
            return None
        code, wrapped = outer.__code__, getattr(outer, "__wrapped__", None)
        if code.co_name != "forward_with_checkpointing" or home_of(outer) != "transformers.modeling_layers":
            return None
        cells = outer.__closure__ or ()
        if sum(cell.cell_contents is wrapped for cell in cells) != 1:
            return None
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
        return FunctionType(code, outer.__globals__, closure=closure)


INTEGRATIONS.append(CheckpointingLayers())
