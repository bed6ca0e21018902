"""Captures a method's graph with Dynamo, for a back end that generates no code.

Dynamo keeps graphs by code object, and its settings are global. So each graph has a code object of its own, and our
settings hold only while it is captured. A user's own `torch.compile` then notices nothing. Afterwards Dynamo has no
part in a call: the caller checks a graph's guards, and calls the code that Dynamo wrote.
"""

import builtins
import copy
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch import empty
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule

from leanops._torch import capturing, routing
from leanops._torch.call_sites import CallSite, Finder, finding_objects, present_objects, routing_calls, take_objects
from leanops._torch.guard_tree import GuardTree
from leanops._torch.isolation import leaving_no_trace
from leanops._torch.modes import present_modes, restoring_modes
from leanops._torch.observer import Observation, Observer
from leanops._torch.symbols import Symbols

_SETTINGS = {
    # Notice hooks, default arguments, and parameters that are changed in place.
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # The C++ form is faster.
    # Patterns read widths as constants. Other sizes become symbols once they are seen to change.
    "specialize_float": False,  # `Symbols` decides for each.
    "allow_unspec_int_on_nn_module": False,
    "force_parameter_static_shapes": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    # An export changes these for as long as it runs.
    "replay_side_effects": True,
    "side_effect_replay_policy": "silent",
    "specialize_int": False,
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
_GLOBAL = re.compile(r"G\['(__import_\w+)'\]((?:\.\w+)*)(.*)")
"""How Dynamo names a Python module, the attributes that follow, and the rest of the way to a value."""
_SPARE_HOOK_TABLES = re.compile(
    r"(^G\['__import_torch_dot_nn_dot_modules_dot_module'\]\._global_\w+|_hooks_with_kwargs)$"
)
"""The caller checks the global hooks, and a table of keyword flags is empty if its table of hooks is."""
_CLASS_MEMBER = re.compile(r"(dict\()?type\([^()]*\)(\.__mro__(\[\d+\])?)?(\.__dict__\))?(\.\w+|\['\w+'\])?")
"""How it names a class's bases, their dicts, and one member."""
_FOR_AOT_AUTOGRAD = "AUTOGRAD_SAVED_TENSORS_HOOKS"
"""That back end compiles saved-tensor hooks into a graph. Our graphs call whichever are set."""
_serial = itertools.count()

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
"""From a graph's function, makes the one that is called in its place."""


class _Captured(Exception):
    """Ends the call that captures, before the graph has run."""


def _enter(method: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        empty(0)  # Dynamo would run a method that calls no op, rather than hand it to the back end.
        return method(module, *args, **kwargs)
    return None


class Client(Observer, Protocol):
    """The caller's part in a capture."""

    def route(self, site: CallSite, changed: Callable[[], list[object]]) -> Any:
        """Takes a call in one of the site's ways. `changed` gives the objects that the code has written to so far."""

    def edit(self, graph: Graph, inputs: Sequence[object]) -> Wrapper:
        """Changes the graph in place, or raises. `inputs` are the real values of its tensors and sizes."""

    def takes_over(self, namespace: dict[str, Any], name: str) -> bool:
        """Whether the client will check this global itself, so that Dynamo's guard on it can go."""

    def takes_over_member(self, name: str, value: object) -> bool:
        """The same for a member of the class of an object that the trace has used."""


class Trace:
    """One graph, with its guards."""

    def __init__(self, entry: FunctionType, has_writes: bool) -> None:
        self.has_writes = has_writes
        """Whether `run` changes Python objects. It does so last, and so not at all if the graph raises."""
        self._key, self._modes = entry.__code__, present_modes()
        (cached,) = capturing.cache_entries(self._key)
        self._guards = cached.guard_manager
        self._tree = GuardTree(self._guards.root, entry.__globals__)
        self.run: Callable[..., Any] = FunctionType(cached.code, entry.__globals__)
        """Takes the method, module, args and kwargs, and checks nothing."""

    def supports(self, method: Any, module: Any, args: Any, kwargs: Any) -> bool:
        """Whether its guards hold for the call."""
        if capturing.dispatch_modes():
            if is_tracing_dispatch():
                return False
            with without_dispatch_modes():
                return self.supports(method, module, args, kwargs)
        scope = {"method": method, "module": module, "args": args, "kwargs": kwargs}
        return present_modes() == self._modes and self._tree.holds(scope) and self.is_valid()

    def is_valid(self) -> bool:
        """Whether the guards still stand. Dynamo withdraws them when an object that they know by address dies."""
        if hasattr(self._guards, "cache_entry"):  # This is faster, but later torches keep no such link.
            return self._guards.cache_entry is not None
        cached = capturing.cache_entries(self._key)
        return bool(cached) and cached[0].guard_manager is self._guards

    def was_reset(self) -> bool:
        """Whether `torch.compiler.reset` has dropped the graph."""
        return not capturing.cache_entries(self._key)


class Tracer:
    """Captures one method. A size that differs from the last capture's becomes a symbol."""

    def __init__(self) -> None:
        self._name = f"leanops_block_{next(_serial)}"  # Dynamo remembers sizes by name.

    def capture(self, client: Client, *call: Any, symbols: Symbols) -> Trace:
        """Takes the arguments of `Trace.run`, and runs nothing. It needs `capture_lock`, and raises a refusal."""
        names: dict[str, Any] = {"is_dynamo_compiling": is_dynamo_compiling, "empty": empty}
        names |= {"__name__": __name__, "__builtins__": vars(builtins)}
        entry = FunctionType(_enter.__code__.replace(co_name=self._name), names)
        clients, observation, is_armed, has_writes = [client], Observation(client), False, False
        finders: list[Finder] = []

        def backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
            nonlocal has_writes
            has_writes = bool(observation.changed())
            graph = copy.deepcopy(module.graph)  # Dynamo goes on to read the inputs of its own.
            finders[:] = take_objects(graph)
            wrap = clients[0].edit(graph, inputs)
            forward = restoring_modes(wrap(_function_of(module, graph)), graph)

            def run(*inputs: Any) -> Any:
                if not is_armed:
                    raise _Captured
                return forward(*inputs, *present_objects()) if finders else forward(*inputs)

            return run

        def needed(guards: Sequence[Any]) -> list[bool]:
            return [
                not (guard.guard_type == _FOR_AOT_AUTOGRAD or _is_redundant(guard.name, guard.value, names, clients[0]))
                for guard in guards
            ]

        routes = routing_calls(lambda site: clients[0].route(site, observation.changed))
        choice = symbols.chosen()
        with without_dispatch_modes(), _our_settings(), leaving_no_trace(), choice, observation.running(), routes:
            try:
                capturing.optimize(backend, nopython=True, guard_filter_fn=needed)(entry)(*call)
            except _Captured:
                is_armed = True
                trace = Trace(entry, has_writes)
                trace.run = finding_objects(trace.run, finders) if finders else trace.run
                return trace
            finally:
                clients.clear()  # Dynamo keeps the two functions above for good.
        raise RuntimeError("Dynamo is switched off")


def _function_of(module: GraphModule, graph: Graph) -> Callable[..., Any]:
    """The edited graph's code without its nodes, which hold fake tensors and the model's classes."""
    compiled = GraphModule(module, graph)
    roots = {str(node.target).partition(".")[0] for node in graph.nodes if node.op in ("get_attr", "call_module")}
    return MethodType(type(compiled).forward, SimpleNamespace(**{name: getattr(compiled, name) for name in roots}))


def _is_redundant(source: str, value: object, roots: dict[str, Any], client: Client) -> bool:
    """Half of a block's guards, and of their time, would go to our own constants and to what the caller checks."""
    if source.startswith("G['__builtins") or _SPARE_HOOK_TABLES.search(source):
        return True
    if (member := _CLASS_MEMBER.fullmatch(source)) and any(member.groups()):
        return not member[5] or client.takes_over_member(member[5].strip(".[']"), value)
    if not (path := _GLOBAL.fullmatch(source.removeprefix("list(dict.keys("))):
        return False
    home, names = roots[path[1]], path[2].split(".")[1:]
    while len(names) > 1 and isinstance(vars(home).get(names[0]), ModuleType):
        home = vars(home)[names.pop(0)]
    if home.__name__.startswith(("leanops.", "torch._dynamo.")):
        return not isinstance(value, torch.Tensor)
    if not names:
        return not path[3]
    return len(names) == 1 and not path[3] and client.takes_over(vars(home), names[0])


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
def without_dispatch_modes() -> Iterator[None]:
    """Dynamo does nothing under one, such as a FLOP counter or selective checkpointing's, and no guard holds."""
    modes = [capturing.pop_dispatch_mode(None) for _ in range(capturing.dispatch_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            capturing.push_dispatch_mode(mode)


def has_foreign_function_mode() -> bool:
    """Whether a function mode is on that must see the stock code's calls. That of `torch.device` need not."""
    return routing.has_mode() and any(type(mode) is not capturing.DeviceMode for mode in capturing.function_modes())


def has_dispatch_mode() -> bool:
    """Whether a tool such as a FLOP counter is looking on."""
    return bool(capturing.dispatch_modes())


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
