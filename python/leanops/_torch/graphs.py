"""What torch's compiler writes in the `meta` of a graph's nodes, and reads from it."""

from typing import Any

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


def example_of(node: Node) -> Any:
    """What Dynamo found the node to give: a tensor without data, a size, or several of those."""
    return node.meta.get("example_value")


def set_example(node: Node, value: object) -> None:
    """For a node that Dynamo has not seen."""
    node.meta["example_value"] = value


def sample_of(value: Any) -> Any:
    """A size, or a sequence of them, as it was in the call that is being captured. `int` would fix it for all calls."""
    if isinstance(value, tuple | list):
        return tuple(map(sample_of, value))
    return value.node.hint if isinstance(value, torch.SymInt) else value


def is_always(condition: Any) -> bool:
    """Whether a condition on sizes holds in every call. `bool` would add a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def leanops_name(target: object) -> str:
    """That of the op, if it is one of ours."""
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ""
    namespace, name, *_ = str(target).split(".")
    return name if namespace == "leanops" else ""


def has_subgraph(node: Node) -> bool:
    """As a checkpoint and an autograd Function have. Run without a compiler, neither is quite what eager code does."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)
