"""Captures a method's graph with Dynamo, for a back end that generates no code.

Dynamo keeps graphs by code object, and its settings are global. So each graph has a code object of its own, and our
settings hold only while it is captured. A user's own `torch.compile` then notices nothing. Afterwards Dynamo has no
part in a call: the caller checks a graph's guards, and calls the code that Dynamo wrote.
"""

import builtins
import itertools
import logging
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import empty
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule

from leanops._torch import capturing, routing
from leanops._torch.modes import restoring_modes

_SETTINGS = {
    # Notice hooks, and parameters that are changed in place.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # Patterns read rates, scales and widths as constants. Other sizes become symbols once they are seen to change.
    "specialize_float": True,
    "allow_unspec_int_on_nn_module": False,
    "force_parameter_static_shapes": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    # Refuse what would otherwise run differently, or not at all.
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
    "reorderable_logging_functions": set(),
    "ignore_logger_methods": set(),
    "optimize_ddp": False,
    "caching_precompile": False,
    "record_runtime_overhead": False,
    "recompile_limit": 8,
    "accumulated_recompile_limit": 8,
}
_DIFFER_BY_LAYER = r".*\.layer_idx$"
"""Attributes that are symbols from the start, so that one graph serves all layers."""
_LIBRARY_CODE = re.compile(
    r"G\['__(import_(leanops_dot_|torch_dot_nn_|torch_dot__dynamo_)|builtins)|^L\['method'\]|\['forward'\]\.__closure__"
)
"""How Dynamo names what it finds in our own modules, torch's layers and its own code."""
_serial = itertools.count()


class _Captured(Exception):
    """Ends the call that captures, before the graph has run."""


def _enter(method: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        empty(0)  # Dynamo would run a method that calls no op, rather than hand it to the back end.
        return method(module, *args, **kwargs)
    return None


class Trace:
    """One graph, with its guards."""

    def __init__(self, entry: FunctionType) -> None:
        self._key = entry.__code__
        (cached,) = capturing.cache_entries(self._key)
        self._guards = cached.guard_manager
        self._check = self._guards.root.check
        self.run = FunctionType(cached.code, entry.__globals__)
        """Takes the method, module, args and kwargs, and checks nothing."""

    def serves(self, method: Any, module: Any, args: Any, kwargs: Any) -> bool:
        """Whether its guards hold for the call."""
        if capturing.dispatch_modes():
            if is_tracing_dispatch():
                return False
            with _without_dispatch_modes():
                return self.serves(method, module, args, kwargs)
        return self._check({"method": method, "module": module, "args": args, "kwargs": kwargs}) and self.is_valid()

    def is_valid(self) -> bool:
        """Guards know some objects by address, so Dynamo withdraws them when one of those dies."""
        cached = capturing.cache_entries(self._key)
        return bool(cached) and cached[0].guard_manager is self._guards

    def was_reset(self) -> bool:
        """By `torch.compiler.reset`."""
        return not capturing.cache_entries(self._key)


class Tracer:
    """Captures one method. A size that differs from the last capture's becomes a symbol."""

    def __init__(self) -> None:
        self._name = f"leanops_block_{next(_serial)}"  # Dynamo remembers sizes by name.

    def capture(self, edit: Callable[[GraphModule], None], *call: Any) -> Trace:
        """Takes the arguments of `Trace.run`, and runs nothing. `edit` changes the graph in place. Either may raise."""
        names: dict[str, object] = {"is_dynamo_compiling": is_dynamo_compiling, "empty": empty}
        names |= {"__name__": __name__, "__builtins__": vars(builtins)}
        entry = FunctionType(_enter.__code__.replace(co_name=self._name), names)
        is_armed = False

        def backend(module: GraphModule, _examples: object) -> Callable[..., Any]:
            edit(module)
            forward = restoring_modes(GraphModule(module, module.graph).forward, module.graph)

            def run(*inputs: Any) -> Any:
                if not is_armed:
                    raise _Captured
                return forward(*inputs)

            return run

        with capturing.lock, _without_dispatch_modes(), _our_settings(), _leaving_no_mark():
            try:
                capturing.optimize(backend, nopython=True, guard_filter_fn=_needed_guards)(entry)(*call)
            except _Captured:
                is_armed = True
                return Trace(entry)
        raise RuntimeError("Dynamo is switched off")


@contextmanager
def _our_settings() -> Iterator[None]:
    config = capturing.config
    public: Any = torch.compiler.config
    with (
        config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
        capturing.shape_config.patch(use_duck_shape=False),
        public.patch(dynamic_sources=_DIFFER_BY_LAYER),
    ):
        yield


@contextmanager
def _leaving_no_mark() -> Iterator[None]:
    """The user has not asked for Dynamo, and so wants neither its changes to the process nor its advice."""

    def refuse(_: logging.LogRecord) -> bool:
        return False

    with ExitStack() as undo:
        for owner, name in (
            # It switches off the checks in `torch.distributions`.
            (getattr(capturing.eval_frame, "TorchPatcher", object), "patch"),
            # Without a GPU it installs a fake one, which dies with the thread. The next capture would crash.
            (torch._C, "_ensureCUDADeviceGuardSet"),
        ):
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, lambda: None)
        # A guard on a missing attribute leaves its owner in this shared dict, and with it the whole block.
        undo.callback(setattr, capturing.guards, "_get_closure_vars", shared := capturing.guards._get_closure_vars)
        capturing.guards._get_closure_vars = lambda: dict(shared())
        log = logging.getLogger("torch._subclasses.fake_tensor")
        log.addFilter(refuse)
        undo.callback(log.removeFilter, refuse)
        undo.callback(random.setstate, random.getstate())  # Dynamo's code draws before it calls the graph.
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    """Half of a block's guards, and of their time, would go to code that does not change or that the caller watches."""
    return [not (_LIBRARY_CODE.search(guard.name) and _is_library(guard.name, guard.value)) for guard in guards]


def _is_library(name: str, value: object) -> bool:
    """Dynamo names an object after its first use, so what our code reaches through `torch` may be the user's too."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0] in {
            "torch",
            "leanops",
            *sys.stdlib_module_names,
        }
    return isinstance(value, ModuleType | type | BuiltinFunctionType) or (".torch." not in name and not callable(value))


@contextmanager
def _without_dispatch_modes() -> Iterator[None]:
    """Dynamo does nothing under one, such as a FLOP counter or selective checkpointing's, and no guard holds."""
    modes = [capturing.pop_dispatch_mode(None) for _ in range(capturing.dispatch_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            capturing.push_dispatch_mode(mode)


def has_foreign_function_mode() -> bool:
    """One other than that behind `torch.device` and `set_default_device`. It must see the stock code's calls."""
    return routing.has_mode() and any(type(mode) is not capturing.DeviceMode for mode in capturing.function_modes())


def is_tracing_dispatch() -> bool:
    """Whether tensors are fake, or their ops are being recorded."""
    return any(mode.is_infra_mode() for mode in capturing.all_dispatch_modes()) if capturing.dispatch_modes() else False


def has_forward_derivatives() -> bool:
    """Whether a level of forward-mode AD is open."""
    return bool(capturing.forward_ad._current_level >= 0)


def has_other_stance() -> bool:
    """Whether `torch.compiler.set_stance` has told Dynamo not to compile as usual."""
    return getattr(getattr(capturing.eval_frame, "_stance", None), "stance", "default") != "default"


def reason_for(error: BaseException) -> str:
    """What stopped a capture, in one line, with the place in the user's code if Dynamo gives one."""
    error = getattr(error, "inner_exception", error)
    raised = re.search(r"raised exception (.*)", str(error))
    what = raised[0] if raised else next(iter(str(error).strip().splitlines()), type(error).__name__)
    frames = [frame for frame in getattr(error, "real_stack", None) or () if "leanops" not in frame.filename]
    return f"{what} (at `{frames[-1].line}` in {frames[-1].name})" if frames and frames[-1].line else what
