"""How the knowledge of a library, such as transformers or PEFT, reaches the capture of blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

Call = tuple[Callable[..., Any], Module, tuple[Any, ...], dict[str, Any]]
"""A function that runs a block's routed stock code, the block, and the arguments."""


class StandIn(NamedTuple):
    """A call with one argument replaced, so that a graph can serve more layers than one."""

    call: Call
    finish: Callable[[Any], Any]
    """Takes the graph's output, passes what the replacement was given on to the real argument, and returns stock's."""


class Unfusable(NamedTuple):
    """Why a call with such an argument runs the stock code."""

    reason: str
    is_expected: bool
    """If so, the block's parts are not captured in its place, and nothing warns."""


class Integration:
    """The answers for a library that needs nothing. A subclass overrides some, and adds itself to `INTEGRATIONS`."""

    def stand_in(self, call: Call, notes: dict[str, Any]) -> StandIn | Unfusable | None:
        """Is asked on every call. `notes` is the block's own, to keep what is slow to find out."""
        return None

    def prepare(self, block: Module) -> None:
        """Runs before each call that no graph supports."""

    def shortcut(self, call: Call) -> tuple[str, Callable[..., Any]] | None:
        """For a block that cannot be captured: what a function would fuse, and that function, which takes the call."""
        return None

    def trusts(self, module: str, function: str) -> bool:
        """Whether the library's function is exempt from the allow-list, as torch's own are."""
        return False

    def asks_if_compiling(self, module: str, function: str) -> bool:
        """Whether the library's function passes on the answer of `is_compiling()`."""
        return False

    def may_ask_if_compiling(self, module: str, function: str) -> bool:
        """Whether the library's function gives eager's result whatever that answer is."""
        return False


INTEGRATIONS: list[Integration] = []
