"""Puts leanops' ops in a captured graph, by what the graph computes. Each pattern stands alone, in its own file."""

from typing import NamedTuple

from torch.fx import Graph

from leanops._convert.patterns.activations import find_activations
from leanops._convert.patterns.adapters import find_adapters
from leanops._convert.patterns.attention import find_attention, spare_casts, spare_copies
from leanops._convert.patterns.backward import copy_edited_inputs, fence_grad_modes
from leanops._convert.patterns.chains import find_dropouts, join_chains
from leanops._convert.patterns.gates import find_gates, pack_gates
from leanops._convert.patterns.head_norms import join_head_norms
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.views import allow_other_layouts
from leanops._convert.patterns.leftovers import leftovers
from leanops._convert.patterns.losses import find_losses
from leanops._convert.patterns.lowering import lower
from leanops._convert.patterns.norms import find_norms
from leanops._convert.patterns.packed_attention import pack_attention
from leanops._convert.patterns.products import find_products
from leanops._convert.patterns.projections import join_projections
from leanops._convert.patterns.rotations import find_rotations
from leanops._convert.patterns.spelled_attention import find_spelled_attention
from leanops._convert.patterns.tidying import remove_round_trips, tidy

_PASSES = (
    find_products,
    find_norms,
    find_activations,
    find_dropouts,
    find_adapters,
    remove_round_trips,
    find_gates,
    find_rotations,
    find_attention,
    find_spelled_attention,
    spare_copies,
    spare_casts,
    find_losses,
    join_chains,
    join_head_norms,
    join_projections,
    pack_attention,
    pack_gates,
    allow_other_layouts,
    copy_edited_inputs,
)


class Summary(NamedTuple):
    """What a graph runs, in words, with a line for each call."""

    fused: tuple[str, ...]
    stock: tuple[str, ...]


def fuse(graph: Graph) -> Summary:
    """Edits the graph. Its results stay the same to rounding, with the same dtypes and the same masks."""
    fence_grad_modes(graph)
    tidy(graph)
    for each in _PASSES:
        each(graph)
        effects.remove_unused(graph)
    fused = lower(graph)
    effects.remove_unused(graph)
    graph.lint()
    return Summary(tuple(fused), tuple(leftovers(graph)))
