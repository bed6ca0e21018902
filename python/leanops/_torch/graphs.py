"""What torch's compiler writes in the `meta` of a graph's nodes, and reads from it."""

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from leanops._torch import draw_order


def device_of(node: Node) -> torch.device:
    """The device of a traced node's result."""
    if "val" not in node.meta:
        raise draw_order.missing('Node.meta["val"]')
    device: torch.device = node.meta["val"].device
    return device


def memory_budget_at(node: Node) -> float:
    """That of the enclosing `torch.autograd.graph.region_activation_memory_budget`, else the global one."""
    if not hasattr(draw_order.config, "activation_memory_budget"):
        raise draw_order.missing("torch._functorch.config.activation_memory_budget")
    annotations = node.meta.get("custom", {})
    return float(annotations.get("_region_activation_memory_budget", draw_order.config.activation_memory_budget))


def set_policy(node: Node, policy: CheckpointPolicy) -> None:
    """Tells the partitioner whether backward gets the node's result saved or recomputed."""
    node.meta["recompute"] = policy
    # With this number, it would save a node that feeds a later checkpointed region, whatever the policy.
    node.meta.pop("ac_graph_id", None)
