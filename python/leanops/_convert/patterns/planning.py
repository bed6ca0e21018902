"""Gathers runs of steps, with the views and casts between them, into plans: each one call and one autograd node.

A plan runs where its last step did. It ends before a call that reads one of its results, that writes, or that would
draw out of turn. A tensor that leaves the block is read by its fence, and so stays an ancestor of what follows.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import RESHAPES, call, first, name_of, named, operand
from leanops._convert.patterns.ir.rows import take_rows
from leanops._convert.patterns.ir.steps import (
    AddNorm,
    FusedQkvSdpa,
    GatedActivation,
    JoinedLinear,
    Linear4Bit,
    LinearEpilogue,
    Lora,
    Norm,
    Rope,
    Sdpa,
    Step,
)
from leanops._convert.patterns.ir.tensors import (
    dtype_of,
    is_cast,
    is_contiguous,
    is_float,
    requires_grad,
    same,
    shape_of,
)
from leanops._convert.patterns.joined_gemms import split_keeping_none
from leanops._plans import AttentionOptions, NormOptions, Plan, Rotation, Slot
from leanops._torch.graphs import example_of


def gather_plans(graph: Graph) -> None:
    """Replaces every step."""
    _take_sums(graph)
    _expand_windows(graph)
    gradients = StockGradients(graph)
    # Steps share a node only if the same backward passes reach them.
    passes = {node: gradients.passes_through(node) for node, _ in Step.all_in(graph) if _has_gradient(node)}
    members: dict[Node, None] = {}
    # These are taken with their steps.
    results = {user for node, _ in Step.all_in(graph) for user in _results_of(node)}
    for node in [each for each in graph.nodes if each not in results]:
        if Step.at(node):
            own = [passes[each] for each in (node, *members) if each in passes]
            # That function counts on the inputs of its GEMM's node.
            if own[:1] != own[-1:] or any(user.target is split_keeping_none for user in node.users):
                _replace(members, node)
            members |= dict.fromkeys([node, *_results_of(node)])
        elif _is_glue(node) and (first(node) in members or _only_feeds_steps(node)):
            members[node] = None
        elif _must_follow(node, members):
            _replace(members, node)


def _results_of(step: Node) -> list[Node]:
    """The nodes that pick its results, if it has several."""
    return list(step.users) if isinstance(example_of(step), tuple | list) else []


def _has_gradient(node: Node) -> bool:
    return any(map(requires_grad, (node, *_results_of(node))))


def _only_feeds_steps(node: Node) -> bool:
    """Such as a weight's transpose, which would be a node of its own."""
    return (requires_grad(node) or node.target is take_rows) and all(map(Step.at, node.users))


def _must_follow(node: Node, members: dict[Node, None]) -> bool:
    if any(each in members for each in node.all_input_nodes) and not _asks_inputs_for_sizes(node):
        return True
    steps: Any = filter(None, map(Step.at, members))
    draws_too = effects.draws(node) and any(step.effects().draws and step.dropout.key is None for step in steps)
    return node.op == "output" or effects.writes(node) or draws_too


def _asks_inputs_for_sizes(node: Node) -> bool:
    """Has a call that reads a tensor's shape read the graph's inputs instead, if they tell."""
    if not isinstance(shape := example_of(node), torch.Size):
        return False
    sizes = [size_from_inputs(node.graph, each) for each in shape]
    if None in sizes:
        return False
    node.op, node.target, node.args, node.kwargs = "call_function", torch.Size, (sizes,), {}
    return True


def size_from_inputs(graph: Graph, size: Any) -> int | Node | None:
    """The size as a number or as one of the graph's inputs, if it is either."""
    if isinstance(size, int):
        return size
    symbols = (node for node in graph.find_nodes(op="placeholder") if isinstance(example_of(node), torch.SymInt))
    return next((node for node in symbols if same([example_of(node)], [size])), None)


def _take_sums(graph: Graph) -> None:
    """A residual that no epilogue has taken, as after an adapter, would be a node of its own."""
    for node in named(graph, "add"):
        operands: Any = node.args
        if len(operands) != 2 or node.kwargs or not all(map(is_float, operands)) or not is_contiguous(node):
            continue
        for x, residual in (operands, operands[::-1]):
            is_alike = same(shape_of(x), shape_of(residual)) and example_of(x).device == example_of(residual).device
            if Step.at(x) and is_alike and is_contiguous(x) and dtype_of(residual) == dtype_of(node):
                LinearEpilogue(x, residual=residual).replace(node)
                break


def _expand_windows(graph: Graph) -> None:
    """A window may be one node that gives a shape, but a plan takes each number apart."""
    for node, step in Step.all_in(graph):
        if dropout := getattr(step, "dropout", None):
            size, offset = (_entries(each, node) for each in dropout[2:4])
            step.update(node, dropout=dropout._replace(global_size=size, global_offset=offset))


def _entries(sizes: Any, before: Node) -> Any:
    if not isinstance(sizes, Node):
        return sizes
    return [call(before, operator.getitem, sizes, i, like=each) for i, each in enumerate(example_of(sizes))]


def _is_glue(node: Node) -> bool:
    """Whether it is a view or a copy that a plan has a step for."""
    return _is_copy(node) or (is_float(node) and (permutation(node) is not None or _new_sizes(node) is not None))


def _is_copy(node: Node) -> bool:
    is_clone = name_of(node) == "clone" and is_float(node) and len(node.args) == 1 and not node.kwargs
    return is_clone or node.target is take_rows or (is_cast(node) and dtype_of(node) != dtype_of(first(node)))


def permutation(node: Node) -> list[int] | None:
    """The order in which the call takes its operand's dimensions, if it only permutes them."""
    name, dims = name_of(node), list(range(len(shape_of(node))))
    if name == "contiguous":  # Steps take any strides.
        return dims
    if name == "t":
        return dims[::-1]
    if name == "permute":
        given = operand(node, 1, "dims")
        order: list[Any] = list(given if isinstance(given, tuple | list) else node.args[1:])
        return order if all(isinstance(each, int) for each in order) else None
    one, other = operand(node, 1, "dim0"), operand(node, 2, "dim1")
    if not (name == "transpose" and dims and isinstance(one, int) and isinstance(other, int)):
        return None
    dims[one], dims[other] = dims[other], dims[one]
    return dims


def _new_sizes(node: Node) -> list[Any] | None:
    if name_of(node) not in {*RESHAPES, "squeeze", "unsqueeze"} or not views.is_view(node):
        return None
    if name_of(node) == "reshape" and isinstance(given := node.args[-1], list) and len(node.all_input_nodes) == 1:
        return list(given)  # A packed graph's examples are those of its padded tensors.
    sizes = [size_from_inputs(node.graph, each) for each in shape_of(node)]
    if None in sizes and (sizes.count(None) > 1 or 0 in sizes):
        return None
    return [-1 if each is None else each for each in sizes]


def _replace(members: dict[Node, None], before: Node) -> None:
    """Makes the members one call, and forgets them."""
    for node in [each for each in members if each.target is take_rows and first(each) not in members]:
        if not members.keys() >= node.users.keys():  # A backward pass through its other readers must not enter here.
            del members[node]
    before = _move_glue_out(members, before)
    if not members:
        return
    plan, slots = Plan(), dict[Node, Any]()
    for node in members:
        slots[node] = _add(plan, node, slots)
    leaving = [node for node in members if not members.keys() >= node.users.keys()]
    # `effects` takes this call to write and draw, as it lies in no pattern.
    results = call(before, plan.build(*map(slots.__getitem__, leaving)), plan.tensors, plan.numbers)
    for index, node in enumerate(leaving):
        result = call(before, operator.getitem, results, index, like=node)
        node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in members)
    for node in reversed(members):
        node.graph.erase_node(node)
    members.clear()


def _move_glue_out(members: dict[Node, None], before: Node) -> Node:
    """Has torch make each view that is read outside the plan, for autograd to know. Returns where the plan goes."""
    outside = before
    for node in [each for each in reversed(members) if not Step.at(each) and name_of(each) != "getitem"]:
        is_read_inside = any(user in members for user in node.users)
        if _is_copy(node) and (is_read_inside or first(node) in members):
            continue
        if any(user not in members for user in node.users):
            outside = call(outside, node.target, *node.args, like=node, **node.kwargs)
            node.replace_all_uses_with(outside, delete_user_cb=lambda user: user not in members)
        if not is_read_inside:
            del members[node]
            node.graph.erase_node(node)
    return outside


def _add(plan: Plan, node: Node, slots: dict[Node, Any]) -> Slot | tuple[Slot, ...]:
    """Adds the node's step to the plan."""
    if not (original := Step.at(node)):
        x = slots.get(first(node), first(node))
        if name_of(node) == "getitem":
            return x[node.args[1]]  # type: ignore[no-any-return]
        if node.target is take_rows:
            return plan.take_rows(x, node.args[1], node.args[2], bool(node.args[3]))
        if _is_copy(node):
            return plan.cast(x, dtype_of(node))
        if (dims := permutation(node)) is None:
            return plan.reshape(x, _new_sizes(node) or [])
        return x if dims == sorted(dims) and isinstance(x, Slot) else plan.permute(x, dims)
    step: Any = type(original)(*map_arg(node.args, lambda each: slots.get(each, each)))
    match step:
        case LinearEpilogue(x, None, bias, activation, dropout, residual):
            return plan.bias_dropout_add(x, bias, residual, activation, dropout)
        case LinearEpilogue(x, weight, bias, activation, dropout, residual):
            return plan.linear(x, [weight], [bias], residual, activation, dropout)
        case JoinedLinear(x, weights, biases):
            return plan.linear(x, weights, biases)
        case Linear4Bit(x, quantised):
            return plan.linear_4bit(x, quantised)
        case Lora(x, down, up, scale, dropout, _, weight, bias, base):
            return plan.lora(x, down, up, scale, dropout, weight=weight, bias=bias, base=base)
        case Norm(x, weight, bias, kind, eps, weight_offset):
            return plan.norm(x, NormOptions(weight, bias, kind, eps, weight_offset, dtype_of(node)))
        case AddNorm(x, bias, residual, dropout, norm, wants_copy):
            return plan.add_norm(x, bias, residual, dropout, norm, wants_copy)
        case GatedActivation(gate, up, activation, dropout):
            return plan.gate(gate, up, activation, dropout)
        case Rope(query, key, cos, sin, interleaved, norms):
            return plan.rope(query, key, Rotation(cos, sin, interleaved, norms))
    options = AttentionOptions._make(getattr(step, name) for name in AttentionOptions._fields)
    if isinstance(step, FusedQkvSdpa):
        rotation = Rotation(step.cos, step.sin, step.interleaved, step.norms)
        return plan.fused_qkv_attention(step.qkv, step.heads, step.key_heads, rotation, options)
    assert isinstance(step, Sdpa), step
    return plan.attention(step.query, step.key, step.value, options, step.enable_gqa)
