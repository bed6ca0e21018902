"""Makes the twin of a fused graph that runs on a batch's real rows alone. It takes and gives padded tensors."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from leanops._convert.padding.skipping import PackedGraph, Unpackable
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.steps import FusedQkvSdpa, JoinedLinear, LinearEpilogue, Lora, Rope, Sdpa, Step
from leanops._convert.patterns.ir.tensors import is_float, same, shape_of
from leanops._convert.patterns.packing.layouts import Refusal
from leanops._convert.patterns.packing.masks import MaskReader
from leanops._convert.patterns.packing.rewriting import Packer
from leanops._torch.graphs import example_of, sample_of
from leanops._torch.modes import switches_gradients


def packed_twin(graph: Graph, finish: Callable[[Graph], None]) -> PackedGraph | Unpackable:
    """Takes a graph of lowered steps, and leaves it as it is. `finish` gathers the twin's plans."""
    try:
        return _twin(copy.deepcopy(graph), finish)
    except Refusal as refusal:
        reason, may_mix = str(refusal), refusal.may_mix
    except Exception as error:  # The padded graph is sound all the same.
        reason, may_mix = f"could not be packed: {error!r}", True
    return Unpackable(reason, may_mix, has_attention=any(map(_attention_at, graph.nodes)))


def _twin(graph: Graph, finish: Callable[[Graph], None]) -> PackedGraph:
    if any(switches_gradients(node) or node.op in ("get_attr", "call_module") for node in graph.nodes):
        raise Refusal("switches the grad mode or holds constants")
    inputs = list(graph.find_nodes(op="placeholder"))
    attentions = [node for node in graph.nodes if _attention_at(node)]
    batches = _batches_of(inputs, attentions)
    reader = MaskReader(graph, {seed for seeds in batches for seed in seeds})
    masks = {node: reader.masks_of(node, batches[0][0]) for node in attentions}
    packer = Packer(graph, batches)
    output = packer.rewrite()
    by_keys: list[list[Any]] = [[] for _ in batches]
    for node, (queries, keys) in packer.attentions.items():
        if queries != 0:
            raise Refusal("has queries from more than one batch")
        by_keys[keys].append(masks[node]._replace(is_self=keys == queries))
    sources, read, recipe = reader.finish(by_keys)
    run = None
    if any(is_tensor for _, is_tensor in sources) if attentions else _has_wide_gemm(graph, batches[0][0]):
        effects.remove_unused(graph)
        finish(graph)
        run = _function_of(graph)
    seeds, places = (tuple(map(inputs.index, each)) for each in ([x[0] for x in batches], [x for x, _ in sources]))
    return PackedGraph(run, seeds, places, _function_of(read) if attentions else None, recipe, output)


def _attention_at(node: Node) -> Sdpa | FusedQkvSdpa | None:
    return Sdpa.at(node) or FusedQkvSdpa.at(node)


def _batches_of(inputs: list[Node], attentions: list[Node]) -> list[list[Node]]:
    """The `[batch, length, width]` inputs that attention's values come from, grouped by the attentions that share them.

    This is a guess, which the rewriting then proves or refuses.
    """
    tokens = [x for x in inputs if is_float(x) and len(shape_of(x)) == 3 and type(example_of(x)) is not nn.Parameter]
    batches = [] if attentions else [tokens[:1]]
    for node in attentions:
        step: Any = _attention_at(node)
        value = step.value if isinstance(step, Sdpa) else step.qkv
        ancestors = set(_ancestors(value))
        seeds = [x for x in tokens if x in ancestors and same(shape_of(x)[1:2], shape_of(value)[-2:-1])]
        widest = max((sample_of(shape_of(x)[0]) for x in seeds), default=0)
        seeds = [x for x in seeds if sample_of(shape_of(x)[0]) == widest]
        if not any(x in batch for batch in batches for x in seeds):
            batches.append(seeds)
    if not all(batches):
        raise Refusal("takes no [batch, length, width] input that its values come from")
    return batches


def _ancestors(node: Node) -> Iterator[Node]:
    """They are not sought through masks, or through RoPE's cos and sin."""
    waiting, found = [node], {node}
    while waiting:
        yield (node := waiting.pop())
        is_narrowed = isinstance(Step.at(node), Sdpa | FusedQkvSdpa | Rope)
        new = set(node.all_input_nodes[:1] if is_narrowed else node.all_input_nodes) - found
        found |= new
        waiting += new


def _has_wide_gemm(graph: Graph, x: Node) -> bool:
    """Whether a block without attention does enough work a row to pay for packing."""
    gemms = (node for node, step in Step.all_in(graph) if _is_gemm(step))
    return any(sample_of(shape_of(node)[-1]) >= sample_of(shape_of(x)[-1]) for node in gemms)


def _is_gemm(step: Step) -> bool:
    return isinstance(step, JoinedLinear | Lora) or (isinstance(step, LinearEpilogue) and step.weight is not None)


def _function_of(graph: Graph) -> Callable[..., Any]:
    """The graph's code without its nodes, which hold fake tensors."""
    return functools.partial(type(GraphModule(nn.Module(), graph)).forward, None)
