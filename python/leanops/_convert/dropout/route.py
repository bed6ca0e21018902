"""What a module whose code is routed keeps: its part of the batch, and when each of its methods may drop."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol


class Place(Protocol):
    """Where keys are drawn, and the part of the batch. A `Route` has these, and so has each keyed module."""

    portable: bool
    _shard_index: int
    _shard_count: int
    _shard_dim: int


class Gate(NamedTuple):
    """When a method may drop. At other times it runs without the mode, and so at the speed of stock."""

    in_training: bool = True
    in_eval: bool = True
    rates: tuple[tuple[str, ...], ...] = ()
    """Paths of attributes, from the module. If there are any, the method drops only while one is above zero."""
    checkpoints: bool = False
    """Whether its code speaks of a checkpoint."""
    has_loss: bool = False
    """Whether it may call `F.cross_entropy`, for which eager code runs under the mode at all times."""

    def is_open(self, module: Any) -> bool:
        """Whether the method may drop at present."""
        return (self.in_training if module.training else self.in_eval) and self.has_rate(module)

    def has_rate(self, module: Any) -> bool:
        """False only if every rate that the method can use is zero."""
        for path in self.rates:
            rate = follow(module, path)
            if not isinstance(rate, (int, float)) or rate != 0:
                return True
        return not self.rates


def follow(module: Any, path: tuple[str, ...]) -> Any:
    """The value at the end of a path of attributes, or None."""
    for name in path:
        module = getattr(module, name, None)
    return module


SHUT = Gate(in_training=False, in_eval=False)
"""For a method that is wrapped only so that its caller's mode stays out of it."""


class Route:
    """The attribute `_route` of a routed module. It is no child, since a `Sequential` would call it as a layer."""

    audit: Any = None
    """What `shard_batch` has left to watch the next training pass."""
    capture: Any = None
    """What runs `forward` as a fused graph, if the module is a block."""
    has_sdpa = False
    """Whether `convert` gave the module the child `sdpa`, which is then the place of its draws."""

    def __init__(self, gates: Mapping[str, Gate], portable: bool, told: set[str]) -> None:
        self.gates, self.portable = dict(gates), portable
        self.told = told
        """The warnings that have been given. A model's routes share it, so that its layers do not repeat them."""
        self._shard_index, self._shard_count, self._shard_dim = 0, 1, 0

    def may_drop(self, module: Any) -> bool:
        """Whether any of the module's methods may drop at present."""
        return any(gate.is_open(module) for gate in self.gates.values())
