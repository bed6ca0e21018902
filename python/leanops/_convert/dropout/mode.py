"""The function mode, and the scope in which eager code runs under it."""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import functools
import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from leanops._convert.dropout.condition import MaskSettings, is_portable_or_sharded
from leanops._convert.dropout.functions import IDLE, NOISE, PER_SAMPLE, ROUTED, part_of_torchs_draw
from leanops._convert.dropout.losses import routed_cross_entropy
from leanops._convert.logits.watcher import WATCHED, LogitsWatcher
from leanops._convert.state import ModuleState
from leanops._patches import is_native
from leanops._torch import checkpoints, routing
from leanops._torch.dynamo import allow_modes, is_traced_checkpoint, only_inlined, run_while_tracing, show_to_modes

ENTRANCES: set[str] = set()
"""The files whose functions enter scopes. The nearest of their frames is where the current scope began."""
_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
_CROSS_ENTROPY: Any = F.cross_entropy if is_native(F, "cross_entropy") else None
_BY_CODE = {each.__code__: each for each in (*ROUTED, _CROSS_ENTROPY) if isinstance(each, FunctionType)}
_told: set[str] = set()
"""The warnings given for mask settings that keep no record of their own."""


class DropoutMode(TorchFunctionMode):
    """Runs our form of each function that drops, with the keys and the window of `settings`.

    Dynamo follows a mode across a graph break only if it is entered in the default way, so `Scope` does the rest.
    """

    def __init__(
        self, settings: MaskSettings, owner: str, may_checkpoint: bool = False, is_pinned: bool = False
    ) -> None:
        super().__init__()
        self.settings, self.owner, self.may_checkpoint, self.is_pinned = settings, owner, may_checkpoint, is_pinned
        self.saving_hook: object = Ellipsis
        """Autograd's when the scope was entered. Compiled code cannot tell."""
        self.watcher: LogitsWatcher | None = None
        """Only in eager code, and until the scope ends. A recomputation has none."""

    @only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            if func is Tensor.unflatten:  # Dynamo cannot trace the method under a mode, and breaks the graph.
                return torch.unflatten(*args, **kwargs)
            if is_traced_checkpoint(func):  # The mode is off while it handles a call, and so for the whole body.
                return func(self._around(args[0]), *args[1:], **kwargs)
        elif self.watcher is not None and func in WATCHED and checkpoints.saving_hook() is self.saving_hook:
            return self.watcher.call(func, args, kwargs)
        elif not isinstance(func, _NATIVE):
            func = unpatched(func)
            if func is _CROSS_ENTROPY and not (is_compiling() or torch.jit.is_tracing()):
                loss = routed_cross_entropy(*args, **kwargs) if self._reaches_recomputation() else NotImplemented
                return func(*args, **kwargs) if loss is NotImplemented else loss
        if func not in ROUTED:
            return func(*args, **kwargs)
        is_torchs_draw = func in PER_SAMPLE and not (self.settings.portable or self.is_pinned)
        if is_torchs_draw and self.settings._shard_count == 1:
            return func(*args, **kwargs)
        if func not in NOISE and not self._reaches_recomputation():
            self._warn(func, " inside a checkpoint or an autograd Function that leanops cannot follow")
            return func(*args, **kwargs)
        if is_torchs_draw:
            result = part_of_torchs_draw(self.settings, func, *args, **kwargs)
        else:
            result = ROUTED[func](self.settings, *args, **kwargs)
        if result is NotImplemented:
            self._warn(func, "" if func in NOISE else " with arguments that leanops does not support")
        elif result is not IDLE:
            return result
        return func(*args, **kwargs)

    def traceable(self) -> "DropoutMode":
        """Itself, for code that Dynamo is tracing to enter."""
        _show_routed()
        allow_modes()
        return self

    def _around(self, function: Any) -> Any:
        def routed(*args: Any, **kwargs: Any) -> Any:
            with DropoutMode(self.settings, self.owner, False, self.is_pinned).traceable():
                return function(*args, **kwargs)

        return routed

    def _reaches_recomputation(self) -> bool:
        """Has each checkpoint between the scope and this call recompute under the mode. False if one cannot.

        A checkpoint restores no mode, so backward would otherwise get torch's mask where forward had ours.
        """
        if is_dynamo_compiling():
            # A checkpoint inside the graph repeats our op. One around the graph, in eager code, cannot be seen.
            return self.saving_hook is Ellipsis or not self.may_checkpoint
        replays: list[tuple[object, str]] = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code.co_filename not in ENTRANCES and frame.f_code is not _ENTER:
            if checkpoints.is_foreign_function(frame):
                return False
            replays += checkpoints.replays_in(frame)
            frame = frame.f_back
        if self.saving_hook is not Ellipsis and checkpoints.saving_hook() is not self.saving_hook:
            innermost, _ = checkpoints.current_checkpoint()
            if not any(holder is innermost for holder, _ in replays):
                return False
        for holder, name in replays:
            if getattr(function := getattr(holder, name), "func", None) is not call_routed:
                setattr(holder, name, functools.partial(call_routed, self, function))
        return True

    def _warn(self, func: Any, how: str) -> None:
        if not is_portable_or_sharded(self.settings):
            return
        message = f"{self.owner} calls {func.__name__}{how}"
        if is_dynamo_compiling():
            _log(message)
        elif message not in (told := self.settings.model.told if isinstance(self.settings, ModuleState) else _told):
            told.add(message)
            _log(message)


def unpatched(func: Any) -> Any:
    """For a mode's `__torch_function__` to call: the function that has handed the call to the mode.

    One in `torch.nn.functional` hands over whatever has its name there. If that is a patch around it, which has already
    begun, a mode that called `func` would apply the patch twice.
    """
    if getattr(func, "__globals__", None) is vars(F):
        return func
    try:
        frame = sys._getframe(3)
    except ValueError:
        return func
    if frame.f_globals is not vars(F) or vars(F).get(frame.f_code.co_name) is not func:
        return func
    return _BY_CODE.get(frame.f_code) or FunctionType(frame.f_code, frame.f_globals)


@run_while_tracing
def _show_routed() -> bool:
    show_to_modes(ROUTED)
    return True


@run_while_tracing
def _log(message: str) -> bool:
    logging.getLogger("leanops").warning(
        "leanops: %s. That draws from torch's generator, and follows neither portable nor shard_batch", message
    )
    return True


class Scope:
    """Puts `mode`, or none, in the place of the caller's, so that a call never passes through more than one."""

    def __init__(self, mode: DropoutMode | None) -> None:
        self._mode = mode

    @only_inlined
    def __enter__(self) -> None:
        self._outer = routing.pop_mode() if is_routing() else None
        if self._mode is not None:
            self._mode.saving_hook = checkpoints.saving_hook()
            routing.push_mode(self._mode)

    @only_inlined
    def __exit__(self, *error: object) -> None:
        if self._mode is not None:
            self._mode.watcher = None
            routing.pop_mode()
        if self._outer is not None:
            routing.push_mode(self._outer)


def is_routing() -> bool:
    """Whether the innermost function mode is ours."""
    return routing.has_mode() and type(routing.top_mode()) is DropoutMode


@only_inlined
def scope_of(mode: DropoutMode) -> AbstractContextManager[object]:
    """The context in which code runs under the mode."""
    return mode.traceable() if is_dynamo_compiling() else Scope(mode)


def call_routed(like: DropoutMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under a new mode with the settings of `like`."""
    if is_exporting_onnx():
        return function(*args, **kwargs)
    with scope_of(DropoutMode(like.settings, like.owner, like.may_checkpoint, like.is_pinned)):
        return function(*args, **kwargs)


_ENTER = call_routed.__code__


def is_exporting_onnx() -> bool:
    """ONNX has a form for torch's dropout and layers, and the older exporter none for any op of ours."""
    return not is_dynamo_compiling() and (is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()
