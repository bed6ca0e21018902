"""Keeps the draws of a compiled graph in program order, and gives backward the keys that forward drew.

To a compiler a draw is a cheap op with no inputs. Inductor would swap two of them, and with them their masks. Under an
`activation_memory_budget` the partitioner would draw again in backward, and the gradient would get another mask.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy


def register(library: torch.library.Library) -> None:
    """Has each trace record `_draw_key` by the rule below."""
    torch.library.register_torch_dispatch("leanops::_draw_key", ProxyTorchDispatchMode, _record_draw, lib=library)


def _record_draw(mode: ProxyTorchDispatchMode, op: Any, types: Any, args: Any, kwargs: Any) -> object:
    key = mode.__torch_dispatch__(op, types, args, kwargs)
    graph: Graph = mode.tracer.graph
    *earlier, draw = graph.find_nodes(op="call_function", target=op)
    _follow(draw, earlier)
    # A budget of 0 saves nothing, whatever its mark. A draw marked for recomputation gets its generator state back.
    draw.meta["recompute"] = CheckpointPolicy.MUST_SAVE if _memory_budget(draw) else CheckpointPolicy.MUST_RECOMPUTE
    # With this number, the partitioner would mark a draw that feeds a later checkpointed region as saved.
    draw.meta.pop("ac_graph_id", None)
    return key


def _follow(draw: Node, earlier: list[Node]) -> None:
    """Makes the draw depend on the one before it on the same device."""
    device = draw.meta["val"].device
    previous = next((node for node in reversed(earlier) if node.meta["val"].device == device), None)
    if previous is not None:
        draw.update_arg(0, previous)


def _memory_budget(draw: Node) -> float:
    """That of the enclosing `torch.autograd.graph.region_activation_memory_budget`, else the global one."""
    from torch._functorch import config

    return float(draw.meta.get("custom", {}).get("_region_activation_memory_budget", config.activation_memory_budget))
