"""Keeps the draws of a compiled graph in program order, and gives backward the keys that forward drew.

To a compiler a draw is a cheap op with no inputs. Inductor would swap two of them, and with them their masks. Under an
`activation_memory_budget` the partitioner would draw again in backward, and the gradient would get another mask.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from leanops._torch import MissingFromTorch, draw_order
from leanops._torch.graphs import device_of, memory_budget_at, set_policy


def register(library: torch.library.Library) -> None:
    """Has each trace record `_draw_key` by the rule below."""
    try:
        torch.library.register_torch_dispatch("leanops::_draw_key", draw_order.TracingMode, _record_draw, lib=library)
    except MissingFromTorch:
        # A graph without the rule would be silently wrong. Every trace passes this key, and no eager call draws so.
        library.impl("_draw_key", lambda after: draw_order.check(), "Python")


def _record_draw(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> object:
    key = mode.__torch_dispatch__(op, types, args, kwargs)
    graph: Graph = mode.tracer.graph
    *earlier, draw = graph.find_nodes(op="call_function", target=op)
    _follow(draw, earlier)
    # A budget of 0 saves nothing, whatever its mark. A draw marked for recomputation gets its generator state back.
    set_policy(draw, CheckpointPolicy.MUST_SAVE if memory_budget_at(draw) else CheckpointPolicy.MUST_RECOMPUTE)
    return key


def _follow(draw: Node, earlier: list[Node]) -> None:
    """Makes the draw depend on the one before it on the same device."""
    device = device_of(draw)
    previous = next((node for node in reversed(earlier) if device_of(node) == device), None)
    if previous is not None:
        draw.update_arg(0, previous)
