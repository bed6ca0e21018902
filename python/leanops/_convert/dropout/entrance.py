"""The ways into routed code: a method that wraps a stock one, a call, and a checkpoint's recomputation."""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from leanops._convert.dropout.mode import ENTRANCES, Router, Scope, is_routing
from leanops._convert.dropout.route import Place
from leanops._torch import routing
from leanops._torch.dynamo import only_inlined


def call_routed(place: Place, owner: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under the mode. Warnings name `owner`."""
    with _scope(Router(place, owner)):
        return function(*args, **kwargs)


def replay(router: Router, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` under a mode like `router`."""
    with _scope(Router(router.place, router.owner, router.may_checkpoint)):
        return function(*args, **kwargs)


ENTRANCES.add(call_routed.__code__.co_filename)


def routed_method(cls: type, name: str) -> Callable[..., Any]:
    """A method that runs the one of `cls`, as it is at the time, in the scope that the module's route asks for."""
    # `disguised` gives the method other globals.
    is_idle, scope_for, look_up, fused, declined = _is_idle, _scope_for, getattr, _fused, NotImplemented

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_idle(self, name, args):
            return look_up(cls, name)(self, *args, **kwargs)
        if name == "forward" and (output := fused(routed, self, args, kwargs)) is not declined:
            return output
        scope = scope_for(self, name, args, kwargs)
        if scope is None:
            return look_up(cls, name)(self, *args, **kwargs)
        with scope:
            return look_up(cls, name)(self, *args, **kwargs)

    routed = disguised(method, getattr(cls, name))
    vars(routed)["__signature__"] = inspect.signature(routed)  # `getfullargspec` does not unwrap.
    return routed


def disguised(wrapper: Any, original: Any) -> Callable[..., Any]:
    """A copy of `wrapper`, which must use no global, that has the signature of `original` and scripts as that does.

    TorchScript reads the source of the wrapped function, but looks its names up in the wrapper's globals. Dynamo keeps
    graphs, and counts recompilations, by code object, so the copy has one of its own.
    """
    names = dict(getattr(original, "__globals__", {}))
    if inspect.isfunction(original):
        for name, cell in zip(original.__code__.co_freevars, original.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                names[name] = cell.cell_contents
    code = wrapper.__code__.replace(co_name=getattr(original, "__name__", wrapper.__name__))
    return functools.wraps(original)(FunctionType(code, names, closure=wrapper.__closure__))


@only_inlined
def _is_idle(module: Any, name: str, args: object) -> bool:
    """Whether there is surely nothing to route or fuse. Generation comes this way for each layer and token."""
    if is_dynamo_compiling() or module.training or (route := module.__dict__.get("_route")) is None:
        return False
    gate = route.gates.get(name)
    if gate is None or gate.in_eval or gate.has_loss or routing.has_mode():
        return False
    return route.capture is None or (not torch.jit.is_tracing() and route.capture.sits_out(module, args))


@only_inlined
def _fused(forward: Callable[..., Any], module: Any, args: object, kwargs: object) -> Any:
    """The output of a block's fused graph, or NotImplemented. Scripts and the user's own graphs get the stock code."""
    if is_compiling() or torch.jit.is_tracing():
        return NotImplemented
    route = module.__dict__.get("_route")
    if route is None or route.capture is None or route.audit is not None:
        return NotImplemented
    if not is_routing():
        return route.capture.run(forward, module, args, kwargs)
    with Scope(None):
        return route.capture.run(forward, module, args, kwargs)


@only_inlined
def _scope_for(module: Any, name: str, args: object, kwargs: object) -> AbstractContextManager[object] | None:
    route = getattr(module, "_route", None)
    scope: AbstractContextManager[object] | None = None
    if route is None or name not in route.gates or _is_exporting_onnx():
        return None if is_dynamo_compiling() or not is_routing() else Scope(None)
    if route.gates[name].is_open(module) or (
        not is_compiling() and route.gates[name].has_loss and not torch.jit.is_tracing()
    ):
        scope = _scope(
            Router(module.sdpa if route.has_sdpa else route, type(module).__name__, route.gates[name].checkpoints)
        )
    elif not is_dynamo_compiling() and is_routing():
        scope = Scope(None)
    if not is_compiling() and (audit := route.audit) is not None and module.training and not torch.jit.is_tracing():
        scope = audit.watching(module, (args, kwargs), scope)
    return scope


def _is_exporting_onnx() -> bool:
    """ONNX has a form for torch's dropout, and none for ours. Some models drop in eval too."""
    return not is_dynamo_compiling() and (is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


@only_inlined
def _scope(router: Router) -> AbstractContextManager[object]:
    return router.traceable() if is_dynamo_compiling() else Scope(router)
