"""A frozen linear layer with 4-bit weights. As an opaque call, its Python would take the host longer than all else."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph

from leanops._convert.capture.integration import FourBitLayer
from leanops._convert.patterns.ir.nodes import call, replace, surviving
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.steps import Linear4Bit
from leanops._convert.patterns.ir.tensors import dtype_of
from leanops._plans import FourBitWeights
from leanops._torch.graphs import example_of


def find_four_bit_layers(graph: Graph) -> None:
    """The layer stays an input of the graph, and each call reads its tensors afresh."""
    for node in surviving(graph, OpaqueCall.at):
        opaque: Any = node.target
        if (layer := opaque.four_bit) is None or len(node.args) != 2:
            continue
        operands: Any = node.args
        module, x = operands
        tensors = call(node, _reader_of(layer), module)
        are_given = (True,) * 3 + (layer.is_double_quantised,) * 3 + (layer.has_bias,)
        parts = [call(node, operator.getitem, tensors, i) if is_given else None for i, is_given in enumerate(are_given)]
        step = Linear4Bit(x, FourBitWeights._make([*parts, *layer.shape, layer.block_size]), layer.dtype)
        y = step.insert(node, like=example_of(node).to(layer.dtype))
        replace(node, y if layer.dtype == dtype_of(node) else call(node, "to", y, dtype_of(node), like=node))


def _reader_of(layer: FourBitLayer) -> Callable[[object], object]:
    """As a function of the patterns' own, it is known to have no effects."""
    return lambda module: layer.tensors(module)
