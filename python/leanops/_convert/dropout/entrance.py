"""The way into a module's routed or captured code: a method on the instance, around that of its class."""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS
from leanops._convert.dropout import unconverted_rng
from leanops._convert.dropout.condition import NEVER, DropoutCondition, follow
from leanops._convert.dropout.mode import ENTRANCES, DropoutMode, Scope, is_exporting_onnx, is_routing, scope_of
from leanops._convert.logits.heads import lazy_output
from leanops._convert.logits.watcher import LogitsWatcher
from leanops._convert.state import ModuleState, state_of
from leanops._torch import routing
from leanops._torch.dynamo import only_inlined
from leanops._torch.modules import keep_exported_path


def route(module: Module, conditions: Mapping[str, DropoutCondition]) -> None:
    """Wraps the methods that `conditions` names."""
    state = methods.attach(module, ModuleState())
    state.conditions.update(conditions)
    _bind(module, state, scripts=False)
    if "__prepare_scriptable__" not in state.methods:
        methods.bind(module, "__prepare_scriptable__", _prepare_scriptable)


def wrap_forward(module: Module) -> ModuleState:
    """The module's record, made or extended so that it wraps `forward`."""
    state = methods.attach(module, ModuleState())
    if "forward" not in state.conditions:
        route(module, {"forward": NEVER})
    return state


def _bind(module: Module, state: ModuleState, scripts: bool) -> None:
    cls = type(module)
    for name in state.conditions:
        if callable(source := getattr(cls, name, None)):
            code = _code_for(f"{cls.__module__}.{cls.__qualname__}", name)
            methods.bind(module, name, FunctionType(code, globals()), source, scripts)


def _prepare_scriptable(self: Module) -> object:
    """TorchScript compiles the class's methods, as they are now."""
    if (state := state_of(self)) is not None:
        unconverted_rng.warn_of_scripting(self, state)
        _bind(self, state, scripts=True)
    return type(self).__prepare_scriptable__(self) if hasattr(type(self), "__prepare_scriptable__") else self


@functools.lru_cache(maxsize=4096)
def _code_for(_class_name: str, name: str) -> CodeType:
    """`_method` under that name. Dynamo keeps graphs, and counts recompilations, by code, so each class has its own."""
    code = _method.__code__
    return code.replace(co_name=name, co_consts=tuple(name if each == "<name>" else each for each in code.co_consts))


def _method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = "<name>"
    if not is_dynamo_compiling():
        if _is_idle(self, name, args):
            return getattr(type(self), name)(self, *args, **kwargs)
        if name == "forward" and (output := _fused(self, args, kwargs)) is not NotImplemented:
            return output
    else:
        keep_exported_path(self)
    scope = _scope_for(self, name, args, kwargs)
    if scope is None:
        return getattr(type(self), name)(self, *args, **kwargs)
    with scope:
        return getattr(type(self), name)(self, *args, **kwargs)


def routed_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the `forward` of the module's class, with its dropout routed, and never a fused graph."""
    scope = _scope_for(self, "forward", args, kwargs)
    if scope is None:
        return type(self).forward(self, *args, **kwargs)
    with scope:
        return type(self).forward(self, *args, **kwargs)


def _routed_wrapped_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same for the function that the class's `forward` checkpoints."""
    scope = _scope_for(self, "forward", args, kwargs)
    if scope is None:
        return type(self).forward.__wrapped__(self, *args, **kwargs)
    with scope:
        return type(self).forward.__wrapped__(self, *args, **kwargs)


def _inside_checkpoint(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = _fused(self, args, kwargs, _routed_wrapped_forward)
    return _routed_wrapped_forward(self, *args, **kwargs) if output is NotImplemented else output


ENTRANCES.add(_method.__code__.co_filename)


@only_inlined
def _is_idle(module: Module, name: str, args: tuple[Any, ...]) -> bool:
    """Whether there is surely nothing to route or fuse. Generation comes this way for each layer and token."""
    if module.training or (state := state_of(module)) is None:
        return False
    condition = state.conditions.get(name)
    if condition is None or condition.in_eval or condition.has_loss or condition.per_sample or routing.has_mode():
        return False
    if state.lazy_weights and torch.is_grad_enabled():
        return False
    return state.capture is None or (not torch.jit.is_tracing() and state.capture.sits_out(module, args))


@only_inlined
def _fused(
    module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Callable[..., Any] = routed_forward
) -> Any:
    """A block's output, or NotImplemented. Scripts and the user's own graphs get the stock code."""
    state = state_of(module)
    if state is None or state.capture is None or state.audit is not None:
        return NotImplemented
    if is_compiling() or torch.jit.is_tracing():
        return state.capture.record(stock, module, args, kwargs)
    for integration in INTEGRATIONS if module.training and stock is routed_forward else ():
        if (checkpointing := integration.checkpointing(module, _inside_checkpoint)) is not None:
            return checkpointing(module, *args, **kwargs)
    if not (is_routing() or state.lazy_weights):
        return state.capture.run(stock, module, args, kwargs)
    with Scope(None):
        if state.lazy_weights and (logits := lazy_output(module, args, kwargs)) is not None:
            return logits
        return state.capture.run(stock, module, args, kwargs)


@only_inlined
def _scope_for(module: Module, name: str, args: object, kwargs: object) -> AbstractContextManager[object] | None:
    state = state_of(module)
    scope: AbstractContextManager[object] | None = None
    if state is None or name not in state.conditions or is_exporting_onnx():
        return None if is_dynamo_compiling() or not is_routing() else Scope(None)
    condition, settings = state.conditions[name], state.mask_settings()
    is_eager = not (is_compiling() or torch.jit.is_tracing())
    # `_fused` has already decided whether a linear layer's logits are lazy.
    tables = state.lazy_weights if is_eager and not isinstance(module, torch.nn.Linear) else ()
    has_logits = is_eager and (condition.has_loss or bool(tables))
    if has_logits or condition.holds(module, settings):
        mode = DropoutMode(settings, type(module).__name__, condition.checkpoints, state.is_pinned)
        if has_logits:
            mode.watcher = LogitsWatcher([follow(module, path) for path in tables])
        scope = scope_of(mode)
    elif not is_dynamo_compiling() and is_routing():
        scope = Scope(None)
    if is_eager and state.audit is not None and module.training:
        scope = state.audit.watching(module, (args, kwargs), scope)
    return scope
