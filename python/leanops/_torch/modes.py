"""The modes around a graph: those that it was made for, and those that it switches."""

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda
from torch.fx import Graph, Node

from leanops._torch import capturing

MODE_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
"""The names of the calls that `restoring_modes` can undo."""


def present_modes() -> tuple[object, ...]:
    """The modes that a graph depends on, besides grad mode, autocast and the others that Dynamo guards."""
    return (
        capturing.forward_ad._current_level,
        capturing.included_keys(),
        capturing.excluded_keys(),
        torch.is_inference_mode_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )


def switches_mode(node: Node) -> bool:
    """Whether it enters or leaves autocast or a grad mode."""
    return getattr(node.target, "__name__", "") in MODE_SWITCHES


def switches_gradients(node: Node) -> bool:
    """Whether it turns gradients on or off. Dynamo records only a change."""
    return getattr(node.target, "__name__", "") == "_set_grad_enabled"


def may_record_gradients(graph: Graph) -> bool:
    """Whether gradients are on, or the graph turns them on."""
    return torch.is_grad_enabled() or any(node.args[0] for node in graph.nodes if switches_gradients(node))


def restoring_modes(forward: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """Wraps the graph's `forward`, so that an error leaves each mode as `with` would.

    Dynamo records a `with` as two calls, and an error skips the second.
    """
    switches = [node for node in graph.nodes if switches_mode(node)]
    if not switches:
        return forward
    devices = {node.args[0] for node in switches if node.target.__name__ == "_enter_autocast"}

    def run(*inputs: Any) -> Any:
        has_grad, caches, depth = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), _autocast_depth()
        autocasts = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]
        try:
            return forward(*inputs)
        except BaseException:
            torch.set_grad_enabled(has_grad)
            while _autocast_depth() > depth:
                if torch.autocast_decrement_nesting() == 0:
                    torch.clear_autocast_cache()
            for device, is_enabled, dtype in autocasts:
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(caches)
            raise

    return run


def _autocast_depth() -> int:
    """How many autocast regions are open. torch has no getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
