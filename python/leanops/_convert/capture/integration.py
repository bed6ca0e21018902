"""How the knowledge of a library, such as transformers or PEFT, reaches the capture of blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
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


class Result(NamedTuple):
    """A new tensor, on the device of the call's first."""

    shape: tuple[Any, ...]
    dtype: torch.dtype


class FourBitLayer(NamedTuple):
    """A frozen linear layer that a plan can run. It casts x to `dtype`, and its result back."""

    tensors: Callable[[Any], tuple[Tensor | None, ...]]
    """From the module, the tensors of its `FourBitWeights`."""
    shape: tuple[int, int]
    block_size: int
    dtype: torch.dtype
    is_double_quantised: bool
    has_bias: bool


class Opaque(NamedTuple):
    """A module or function that a graph calls as it is. It edits no argument, and nothing that the block may read."""

    name: str
    """What a user would call it."""
    predict: Callable[..., Result | tuple[Result | None, ...]]
    """Takes the callee and its arguments. It raises NotImplementedError for a call that it does not know."""
    traits: tuple[object, ...] = ()
    """All that `predict` reads from the callee."""
    has_trained_weights: bool = False
    is_row_wise: bool = False
    """Whether it maps each row of its one argument alone, whatever the leading shape."""
    may_draw: bool = False
    four_bit: FourBitLayer | None = None


class UnexpectedResult(RuntimeError):
    """An opaque call gave another result than was predicted. The graph has had no effect yet, so stock code can run."""


class Wrapper(NamedTuple):
    """A `forward` on the instance that only moves the arguments to a device, and calls another method."""

    method: str
    device: torch.device | None


class Loader(NamedTuple):
    """Hooks or a wrapper that only bring in a module's weights for its call, and move the arguments to a device."""

    device: torch.device | None


class Integration:
    """The answers for a library that needs nothing. A subclass overrides some, and adds itself to `INTEGRATIONS`."""

    def stand_in(self, call: Call, notes: dict[str, Any]) -> StandIn | Unfusable | None:
        """Is asked on every call. `notes` is the block's own, to keep what is slow to find out."""
        return None

    def checkpointing(self, block: Module, inner: Callable[..., Any]) -> Callable[..., Any] | None:
        """If the class's `forward` checkpoints its `__wrapped__`: the same function around `inner` instead."""
        return None

    def prepare(self, block: Module) -> None:
        """Runs before each call that no graph supports."""

    def shortcut(self, call: Call) -> tuple[str, Callable[..., Any]] | None:
        """For a block that cannot be captured: what a function would fuse, and that function, which takes the call."""
        return None

    def opaque(self, callee: Any) -> Opaque | None:
        """What is known of a function, or of a module's `forward`, that is not to be traced."""
        return None

    def wrapper_of(self, module: Module) -> Wrapper | None:
        """What the `forward` on the module's instance does, if the library has put it there."""
        return None

    def loader_of(self, module: Module) -> Loader | None:
        """What runs around the module's `forward`, if all of that is the library's and loads its weights."""
        return None

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        """The shape that a parameter has in use, if the library gives it another in between."""
        return None

    def unwrapped(self, module: Module) -> AbstractContextManager[object] | None:
        """If the library has wrapped the module's `forward`: a context that takes that off, and then wraps anew."""
        return None

    def is_watching(self, hook: Callable[..., Any]) -> bool | None:
        """For a forward hook of the library's that only keeps what it is given: whether it does so at present."""
        return None

    def is_private(self, value: object) -> bool:
        """Whether no opaque call reads the object, so that a write to it may come after the graph."""
        return False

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


def stand_in_for(call: Call, notes: dict[str, Any]) -> StandIn | Unfusable | None:
    """What the first integration that knows one of the call's arguments makes of it."""
    for integration in INTEGRATIONS:
        if (stand_in := integration.stand_in(call, notes)) is not None:
            return stand_in
    return None


def opaque_of(callee: object) -> Opaque | None:
    """What the first integration that knows the module or function says of it."""
    for integration in INTEGRATIONS:
        if (opaque := integration.opaque(callee)) is not None:
            return opaque
    return None


@contextmanager
def unwrapping(modules: Iterable[Module]) -> Iterator[None]:
    """Takes other libraries' wrappers off these modules for a while, so that ours go inside them."""
    with ExitStack() as stack:
        for context in filter(None, (each.unwrapped(module) for module in modules for each in INTEGRATIONS)):
            stack.enter_context(context)
        yield
