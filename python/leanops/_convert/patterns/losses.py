"""Cross entropy on class indices, without the float32 copy of its logits."""

from torch.fx import Graph, Node

from leanops._convert.dropout.losses import options_of
from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import before_widening, first, is_float, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import CrossEntropy
from leanops._torch.graphs import example_of


def find_losses(graph: Graph) -> None:
    """The loss keeps its stock dtype."""
    for node in named(graph, "cross_entropy"):
        args = [example_of(each) if isinstance(each, Node) else each for each in node.args]
        kwargs = {name: example_of(each) if isinstance(each, Node) else each for name, each in node.kwargs.items()}
        if len(args) >= 2 and is_float(first(node)) and (options := options_of(*args, **kwargs)) is not None:
            _without_widening(first(node), node)
            CrossEntropy(first(node), operand(node, 1, "target"), **options).replace(node)


def _without_widening(logits: Node, loss: Node) -> None:
    while only_user(logits) and views.is_view(logits):
        logits = first(logits)
    narrow = before_widening(logits)
    if narrow is not logits and only_user(logits) and effects.is_functional(loss.graph):
        replace(logits, narrow)
