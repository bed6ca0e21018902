"""The call of a module or function that stays whole in a graph, and runs as it does in the stock code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.capture.integration import FourBitLayer, Result, UnexpectedResult


@dataclass(frozen=True, eq=False)
class OpaqueCall:
    """A node's target. The node's arguments are the callee, which is an input of the graph, and then the callee's."""

    name: str
    run: Callable[..., Any]
    """Takes the node's arguments."""
    predict: Callable[..., Any] | None = None
    """That of the `Opaque`. None if the result's form has been proved."""
    is_row_wise: bool = False
    """Whether it maps each row of its one tensor alone, whatever the leading shape, with no hook and no draw."""
    draws: bool = False
    keeps_arguments: bool = False
    """Whether its tensors leave the block, as they do for a hook. Otherwise it neither edits nor exposes them."""
    four_bit: FourBitLayer | None = None
    """What a plan needs to take the call's place."""

    __name__ = "opaque_call"

    @staticmethod
    def at(node: object) -> "OpaqueCall | None":
        """The node's target, if it is one."""
        return node.target if isinstance(node, Node) and isinstance(node.target, OpaqueCall) else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.run(*args, **kwargs)
        if self.predict is None:
            return result
        expected = self.predict(*args, **kwargs)
        if type(expected) is Result:
            return self._checked(result, expected)
        if type(result) is not tuple or len(result) != len(expected):
            raise self._unexpected(expected)
        return tuple(map(self._checked, result, expected))

    def _checked(self, result: Any, expected: Result | None) -> Any:
        if expected is None and result is None:
            return None
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != expected:
            raise self._unexpected(expected)
        return result.contiguous()

    def _unexpected(self, expected: object) -> UnexpectedResult:
        return UnexpectedResult(f"leanops.convert: the {self.name} should have given {expected}")


def move_hooks_last(graph: Graph) -> None:
    """They only keep what they are given. At the end they part no steps, and no call after them can fail."""
    for node in [each for each in graph.nodes if (call := OpaqueCall.at(each)) and call.keeps_arguments]:
        graph.output_node().prepend(node)
