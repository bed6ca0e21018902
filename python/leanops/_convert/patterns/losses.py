"""Cross entropy on class indices, without the float32 copy of its logits."""

from torch.fx import Graph, Node, map_arg

from leanops._convert.dropout.losses import options_of
from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import first, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import CrossEntropy
from leanops._convert.patterns.ir.tensors import before_upcast, is_float
from leanops._torch.graphs import example_of


def find_losses(graph: Graph) -> None:
    """Makes a step of each cross entropy that the op supports."""
    for node in named(graph, "cross_entropy"):
        args, kwargs = map_arg((node.args, node.kwargs), example_of)
        if len(args) >= 2 and is_float(first(node)) and (options := options_of(*args, **kwargs)) is not None:
            _without_upcast(first(node), node)
            CrossEntropy(first(node), operand(node, 1, "target"), **options).replace(node)


def _without_upcast(logits: Node, loss: Node) -> None:
    while only_user(logits) and views.is_view(logits):
        logits = first(logits)
    source = before_upcast(logits)
    if source is not logits and only_user(logits) and effects.is_functional(loss.graph):
        replace(logits, source)
