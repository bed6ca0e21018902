"""The record of what `convert` has done to a module."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch.nn import Module

from leanops._convert.dropout.condition import DropoutCondition, MaskSettings
from leanops._convert.padding.stacks import Place, Stack
from leanops.nn import ScaledDotProductAttention

ATTRIBUTE = "_leanops"
STOCK_CLASS = "_stock_class"
"""The attribute of a module to which a user's rule has given another class. Its pickle needs no record."""

Paths = tuple[tuple[str, ...], ...]
"""Paths of attributes, from a module."""


class BlockRunner(Protocol):
    """Runs a block's `forward` as a fused graph."""

    def sits_out(self, block: Module, args: tuple[Any, ...]) -> bool: ...

    def run(self, routed: Callable[..., Any], block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class PendingAudit(Protocol):
    """Watches the next training pass of a sharded model."""

    batch_dims: set[int]
    reported: set[str]

    def watching(
        self, model: Module, inputs: object, scope: AbstractContextManager[object] | None
    ) -> AbstractContextManager[None]: ...


class Replacement:
    """Runs in place of the `forward` of one of torch's classes. One object serves every module of that class."""

    stock: type[Module]
    forward: Callable[..., Any]
    """A static method with the stock one's signature. Its first argument is the module."""
    fuses = ""
    """For the report. Empty if it only drops."""
    attributes: tuple[str, ...] = ()
    """Those that it may add to a module, for TorchScript."""

    def refusal(self, module: Any) -> str | None:
        """Why the module cannot have it, if it cannot."""
        return None

    def adopt(self, module: Any, state: "ModuleState") -> None:
        """Adds what the module needs, with the mask settings of `state`."""

    def script_source(self, module: Any) -> Callable[..., Any]:
        """Readies the module for TorchScript, and returns the function to compile as its `forward`."""
        return self.forward

    def is_patched(self, module: Any) -> bool:
        """Whether the stock code has been changed, on its class or on this module, and must therefore run."""
        return False

    def unfused_parts(self, module: Any) -> Iterable[str]:
        """Why the stock code runs at present, for each part that makes it."""
        return ()


@dataclass(eq=False)
class ModelState:
    """What the modules of one call of `convert` share, so that its layers do not repeat each other's warnings."""

    told: set[str] = field(default_factory=set)
    kinds: dict[str, Any] = field(default_factory=dict)
    """What the captures of each class of block share."""
    stacks: dict[object, Stack] = field(default_factory=dict)
    """Those that unpickling has made."""


@dataclass(eq=False, repr=False)
class ModuleState:
    """Lies in the module's `__dict__`, and holds no reference to the module."""

    name: str = "model"
    model: ModelState = field(default_factory=ModelState)
    portable: bool = False
    _shard_index: int = 0
    _shard_count: int = 1
    _shard_dim: int = 0
    sdpa: ScaledDotProductAttention | None = None
    """An attention module's attribute of that name, which is no child. It then holds the mask settings."""
    methods: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """The functions that are bound to the instance, by name."""
    conditions: dict[str, DropoutCondition] = field(default_factory=dict)
    """For each routed method."""
    is_pinned: bool = False
    """Whether 0.2 routed the module. Its conditions then stay, and its per-sample draws always come from keys."""
    replacement: Replacement | None = None
    is_block: bool = False
    """Whether `convert` chose it for capture. The parts of a block that cannot be captured are not."""
    lazy_weights: Paths = ()
    """Under `lazy_logits`, the weights by which its `forward` multiplies to make logits."""
    capture: BlockRunner | None = None
    audit: PendingAudit | None = None
    place: Place | None = None
    """A block or a transformer layer has one under `skip_padding`."""

    def __copy__(self) -> "ModuleState":
        own = {"methods": dict(self.methods), "conditions": dict(self.conditions), "capture": copy.copy(self.capture)}
        return replace(self, **own)  # type: ignore[arg-type]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleState":
        state = copy.copy(self)
        state.model, state.sdpa, state.capture = copy.deepcopy((self.model, self.sdpa, self.capture), memo)
        state.place = copy.deepcopy(self.place, memo)
        return state

    def mask_settings(self) -> MaskSettings:
        """Those of the module's routed code."""
        return self if self.sdpa is None else self.sdpa

    def may_drop(self, module: Module) -> bool:
        """Whether any of the module's routed methods may drop at present."""
        return any(condition.holds(module, self.mask_settings()) for condition in self.conditions.values())


def state_of(module: Module) -> ModuleState | None:
    """The module's own record. A wrapper that forwards attributes does not have its inner module's."""
    return module.__dict__.get(ATTRIBUTE)


def place_of(module: Module) -> Place | None:
    """Its place in a stack, if it may skip padding."""
    state = module.__dict__.get(ATTRIBUTE)
    return None if state is None else state.place


def is_converted(module: Module) -> bool:
    """Whether `convert` has changed this very module."""
    return state_of(module) is not None or has_rule(module)


def has_rule(module: Module) -> bool:
    """Whether a rule from `register_rule` has given the module its class."""
    return STOCK_CLASS in vars(module)


def replacement_of(module: Module) -> Replacement | None:
    """What runs in place of the module's `forward`, if it is a converted one of torch's."""
    state = state_of(module)
    return None if state is None else state.replacement


def is_fused_layer(module: Module) -> bool:
    """Whether it is a converted `nn.MultiheadAttention` or transformer layer."""
    replacement = replacement_of(module)
    return replacement is not None and bool(replacement.fuses)


def mask_settings_of(module: Any) -> MaskSettings | None:
    """What holds the module's mask settings. A keyed module, a converted dropout and a script hold their own."""
    state = state_of(module)
    if state is not None and (state.conditions or state.sdpa is not None):
        return state.mask_settings()
    return module if hasattr(module, "_shard_count") else None
