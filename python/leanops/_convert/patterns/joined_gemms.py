"""Several GEMMs of one input become one. Query, key and value come in that order, for attention to read."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, memory, views
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import call, first, replace
from leanops._convert.patterns.ir.steps import JoinedLinear, LinearEpilogue, Norm, Sdpa
from leanops._convert.patterns.ir.tensors import dtype_of, requires_grad, shape_of
from leanops._ops.front import ops
from leanops._torch.graphs import example_of


def join_gemms(graph: Graph) -> None:
    """Joins the GEMMs that the same backward passes reach. Their one node runs for all of them, or for none."""
    gradients = StockGradients(graph)
    groups: dict[object, list[Node]] = defaultdict(list)
    for node, gemm in LinearEpilogue.all_in(graph):
        if not (gemm.weight and is_projection(node) and _is_worth_joining(node, gemm.weight, gemm.bias)):
            continue
        # Passes from a cache's keys and from its values meet in x anyway, if that has a gradient.
        reached = gradients.reached_but_for_cache(node) if requires_grad(gemm.x) else gradients.reached_by(node)
        if bool(reached) == requires_grad(node) and not _needs_own_rows(node):
            dtypes = dtype_of(gemm.weight), dtype_of(gemm.bias or gemm.weight), dtype_of(node)
            groups[gemm.x, reached, requires_grad(gemm.weight), dtypes].append(node)
    for attention, sdpa in Sdpa.all_in(graph):
        sources = [views.origin_of(each).source for each in (sdpa.query, sdpa.key, sdpa.value)]
        for group in list(groups.values()):
            if len(set(sources)) == 3 and set(sources) <= set(group):
                group[:] = [node for node in group if node not in sources]
                groups[attention] = sources
                break
    for group in groups.values():
        if len(group) > 1 and effects.is_undisturbed(min(group), max(group)):
            _join(group, feeds_a_cache=len(set(map(gradients.reached_by, group))) > 1)


def is_projection(node: Node) -> bool:
    """Whether it is one or more GEMMs, with nothing after them but a bias."""
    if step := LinearEpilogue.at(node):
        return step.stages in (("weight",), ("weight", "bias")) and step.dtype == dtype_of(node)
    return JoinedLinear.at(node) is not None


def _is_worth_joining(node: Node, *parameters: Any) -> bool:
    """Joining copies the weights. Backward repays that, and so do the launches saved for small weights on a GPU."""
    if any(each and each.op != "placeholder" for each in parameters) or not isinstance(shape_of(node)[-1], int):
        return False
    weight = example_of(parameters[0])
    is_cheap = weight.is_cuda and (weight.dtype != dtype_of(node) or weight.numel() <= ops._largest_joined_weight())
    return requires_grad(node) or bool(is_cheap)


def _needs_own_rows(node: Node) -> bool:
    """A part of a wider tensor would be copied if it left the block, and by the norm kernels."""
    return any(
        memory.is_fence(user) or Norm.at(user) or (views.is_view(user) and _needs_own_rows(user)) for user in node.users
    )


def _join(group: list[Node], feeds_a_cache: bool) -> None:
    start, widths = min(group), [shape_of(node)[-1] for node in group]
    gemms: list[Any] = [LinearEpilogue.at(node) for node in group]
    weights, biases = tuple(gemm.weight for gemm in gemms), tuple(gemm.bias for gemm in gemms)
    like = example_of(start).new_empty((*shape_of(start)[:-1], sum(widths))).requires_grad_(requires_grad(start))
    whole = JoinedLinear(first(start), weights, biases, like.dtype).insert(start, like=like)
    # Unlike those of `split`, these parts have version counters of their own.
    split: Any = (torch.unsafe_split_with_sizes, whole, widths, -1)
    if feeds_a_cache:
        inputs = [(None, first(start)), *enumerate(weights), *enumerate(biases)]
        owners = {each: tuple(i for i, other in inputs if other is each) for _, each in inputs if requires_grad(each)}
        split = (split_keeping_none, whole, widths, tuple(owners.values()))
    parts = call(start, *split, like=[example_of(node) for node in group])
    for node, part in [(node, call(start, operator.getitem, parts, i, like=node)) for i, node in enumerate(group)]:
        replace(node, part)


def split_keeping_none(
    whole: Tensor, widths: list[int], owners: tuple[tuple[int | None, ...], ...]
) -> Sequence[Tensor]:
    """A loss on a cache's keys alone must give the other weights `None`, where their joined node gives zeros.

    `owners` has an entry for each input of that node: the parts that it is a parameter of, or None for x.
    """
    unused: list[int | None] = []

    def note(of_parts: tuple[Tensor | None, ...]) -> None:
        unused[:] = [index for index, each in enumerate(of_parts) if each is None]

    def withhold(of_inputs: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        if not unused or len(of_inputs) != len(owners):
            return None
        return tuple(None if set(owner) <= set(unused) else each for owner, each in zip(owners, of_inputs, strict=True))

    parts = torch.unsafe_split_with_sizes(whole, widths, -1)
    if parts[0].grad_fn and whole.grad_fn:
        parts[0].grad_fn.register_prehook(note)
        whole.grad_fn.register_hook(withhold)
    return parts
