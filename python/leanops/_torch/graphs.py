"""What torch's compiler writes in the `meta` of a graph's nodes, and reads from it."""

import contextlib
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


def was_view_of_matrix(node: Node) -> bool:
    """Whether the node's tensor was a view of a matrix when Dynamo traced it, as a batched GEMM's result may be."""
    base = example_of(node)._base
    return base is not None and base.dim() == 2


def set_example(node: Node, value: object) -> None:
    """For a node that Dynamo has not seen."""
    node.meta["example_value"] = value


def set_probed_sizes(node: Node, sizes: tuple[int, ...]) -> None:
    """Keeps the size that the node gives in each run of its graph with some inputs' sizes at 1."""
    node.meta["leanops_probed_sizes"] = sizes


def probed_sizes_of(node: Node) -> tuple[int, ...]:
    """Empty unless the graph is for a trace, and has sizes that may broadcast."""
    return tuple(node.meta.get("leanops_probed_sizes", ()))


def sample_of(value: Any) -> Any:
    """A size, or a sequence of them, with large and distinct numbers for its symbols, so that no sizes coincide."""
    if isinstance(value, tuple | list):
        return tuple(map(sample_of, value))
    if not isinstance(value, torch.SymInt):
        return value
    # A symbol's name is a letter and a number. Multiples of 16 meet most guards on divisibility.
    formula = value.node.expr
    return int(
        formula.subs({each: 16 * (101 + 2 * int(each.name[1:]) + ord(each.name[0])) for each in formula.free_symbols})
    )


def saved_by(grad_fn: object) -> list[torch.Tensor]:
    """The tensors that one of torch's own autograd nodes has saved, and that have not been edited since."""
    saved: list[Any] = []
    for name in vars(type(grad_fn)):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):
                value = getattr(grad_fn, name.removeprefix("_raw"))
                saved += value if isinstance(value, tuple) else [value]
    return [each for each in saved if each is not None and each.layout == torch.strided]


def version_of(tensor: torch.Tensor) -> int:
    """The count of the tensor's edits in place."""
    return tensor._version


def constant_of(value: object) -> float | None:
    """The number that a symbolic float is in every call, if the guards leave it just one."""
    return float(value.node.expr) if isinstance(value, torch.SymFloat) and value.node.expr.is_number else None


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
