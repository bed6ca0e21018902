"""Puts leanops' ops in a captured graph, by what the graph computes. Each pattern stands alone, in its own file."""

from collections.abc import Collection

from torch.fx import Graph

from leanops._convert.log import Summary
from leanops._convert.padding.skipping import PackedGraph, Unpackable
from leanops._convert.patterns import escapes
from leanops._convert.patterns.activations import find_activations
from leanops._convert.patterns.attention import find_attention, spare_casts, spare_copies
from leanops._convert.patterns.decomposed_attention import find_decomposed_attention
from leanops._convert.patterns.epilogues import find_dropouts, join_epilogues
from leanops._convert.patterns.four_bit import find_four_bit_layers
from leanops._convert.patterns.fused_qkv import fuse_qkv
from leanops._convert.patterns.gates import find_gates, join_gate_halves
from leanops._convert.patterns.gemms import find_gemms
from leanops._convert.patterns.head_norms import join_head_norms
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.gradients import note_routed_attention
from leanops._convert.patterns.joined_gemms import join_gemms
from leanops._convert.patterns.leftovers import leftovers
from leanops._convert.patterns.lora import find_lora
from leanops._convert.patterns.losses import find_losses
from leanops._convert.patterns.lowering import lower
from leanops._convert.patterns.norms import find_norms
from leanops._convert.patterns.packing import packed_twin
from leanops._convert.patterns.planning import gather_plans
from leanops._convert.patterns.rope import find_rope
from leanops._convert.patterns.tidying import einsums_as_matmuls, remove_round_trips, tidy

# The only place that says which pass needs which before it.
_PASSES = (
    einsums_as_matmuls,
    # These turn torch's calls into steps of one stage, in any order.
    find_gemms,
    find_norms,
    find_activations,
    find_dropouts,
    # These match such single stages, so they come before any are joined.
    find_lora,
    remove_round_trips,  # It undoes the casts that `find_lora` leaves, which would hide gates and RoPE.
    find_gates,
    find_rope,
    find_attention,
    find_decomposed_attention,
    find_losses,
    # These simplify the operands of `Sdpa`, so that `join_gemms` can see where they come from.
    spare_copies,
    spare_casts,
    join_epilogues,  # A GEMM with an epilogue is not joined to others.
    join_head_norms,  # Nor is one that feeds a `Norm`.
    join_gemms,
    # These read a joined GEMM's result whole.
    fuse_qkv,
    join_gate_halves,
    find_four_bit_layers,  # Until here, patterns go round each as an opaque call.
)


def fuse(graph: Graph) -> tuple[Summary, PackedGraph | Unpackable]:
    """Edits the graph, and makes its packed twin. Results stay the same to rounding, with the same dtypes and masks."""
    match(graph)
    escapes.copy_before_saving(graph)
    fused = lower(graph)
    effects.remove_unused(graph)
    twin = packed_twin(graph, _finish)
    _finish(graph)
    return Summary(tuple(fused), tuple(leftovers(graph))), twin


def match(graph: Graph, without: Collection[object] = ()) -> None:
    """Puts steps in the graph, by all passes but those named."""
    note_routed_attention(graph)
    escapes.fence_grad_modes(graph)
    traced = set(graph.nodes)
    tidy(graph)
    stock_operands = escapes.fence_escapes(graph, traced)
    for each in _PASSES:
        if each not in without:
            each(graph)
            effects.remove_unused(graph)
    escapes.restore_layouts(graph, stock_operands)


def _finish(graph: Graph) -> None:
    gather_plans(graph)
    escapes.remove_fences(graph)
    effects.remove_unused(graph)
    graph.lint()
