"""How a graph takes the call of a module or function that is not plain Python on plain tensors.

| The callee | In the graph |
|---|---|
| A module whose hooks and wrapper an integration knows | Its own `forward` is traced, and hooks that watch get a call |
| A module or function that an integration declares `Opaque` | One opaque call, with any hooks that load its weights |
| A function under `torch.compile` | One opaque call, once a trace has shown that it has no effects |

Other code could change what the rest of the block reads, after the guards have been checked. Its block runs in parts.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture.arguments import leaves_of, tensors_in
from leanops._convert.capture.integration import INTEGRATIONS, Call, Opaque, Result, Wrapper, opaque_of
from leanops._torch import modules
from leanops._torch.call_sites import CallSite, Finder, Untraceable, is_compiled_function, scope_of

_NO_WRAPPER = Wrapper("forward", None)
_OPENED = (tuple, dict)
"""Another container, such as a mapping with a `to` method, reaches a callee as one object."""


class Handling(NamedTuple):
    """All that a graph takes for granted of a module that it does not simply trace."""

    cls: "weakref.ref[type]"
    wrapper: Wrapper
    is_watched: bool
    opaque: Opaque | None


def handling_of(module: Module) -> Handling | None:
    """None if the module has hooks or a `forward` that no integration knows."""
    cls, wrapper, is_watched = type(module), _NO_WRAPPER, False
    if not _is_plain(module):
        known, watching = _wrapper_of(module), _are_watching(module)
        if cls.__call__ is not Module.__call__:
            return None
        if known is None or watching is None:
            return _with_loader(module)
        wrapper, is_watched = known, watching
    return Handling(weakref.ref(cls), wrapper, is_watched, opaque_of(module))


def is_loaded_for_its_call(module: Module) -> bool:
    """Whether a graph calls the module with the hooks that bring in its weights."""
    return _with_loader(module) is not None


def _with_loader(module: Module) -> Handling | None:
    loader = next(filter(None, (each.loader_of(module) for each in INTEGRATIONS)), None)
    if loader is None or (opaque := opaque_of(module)) is None:
        return None
    # A draw is never dropped or reordered, and nor may these hooks be.
    in_turn = opaque._replace(may_draw=True, four_bit=None)
    return Handling(weakref.ref(type(module)), Wrapper("__call__", loader.device), False, in_turn)


def _is_plain(module: Module) -> bool:
    return not (methods.has_foreign_forward(module) or modules.has_hooks(module))


def _wrapper_of(module: Module) -> Wrapper | None:
    if methods.is_own_forward(module, "forward"):
        return _NO_WRAPPER
    wrapper = next(filter(None, (each.wrapper_of(module) for each in INTEGRATIONS)), None)
    return wrapper if wrapper and methods.is_own_forward(module, wrapper.method) else None


def _are_watching(module: Module) -> bool | None:
    """Whether any hook keeps what it is given. None if one may do more."""
    if (hooks := modules.forward_hooks_of(module)) is None:
        return None
    answers = [next((x for each in INTEGRATIONS if (x := each.is_watching(hook)) is not None), None) for hook in hooks]
    return None if None in answers else any(answers)


class Callees:
    """Routes the calls of one trace. Afterwards it is the guard on what it took for granted."""

    def __init__(self) -> None:
        self._expected: list[tuple[Finder, Callable[[Any], object], object]] = []

    def hold(self, call: Call) -> bool:
        """Whether each callee would be taken in the same way. Dynamo's guards must hold."""
        if not self._expected:
            return True
        scope = scope_of(*call)
        return all(describe(find(scope)) == expected for find, describe, expected in self._expected)

    def route(self, site: CallSite, changed: Callable[[], list[object]]) -> Any:
        """Returns the call's result, as Dynamo has it."""
        callee = site.callee
        if isinstance(callee, Module):
            handling = handling_of(callee)
            if handling is None or (_is_plain(callee) and not handling.opaque):
                return site.as_usual()
            if not self._expect(site, handling_of, handling):
                raise Untraceable(f"it calls a {type(callee).__name__} that is not its own")
            return _call_module(site, handling, changed)
        if is_compiled_function(callee):
            self._expect(site, is_compiled_function, True)
            return _call_compiled(site, changed)
        if (opaque := opaque_of(callee)) is None:
            return site.as_usual()
        self._expect(site, opaque_of, opaque)
        return _call_opaque(site, opaque, _call, changed)

    def _expect(self, site: CallSite, describe: Callable[[Any], object], expected: object) -> bool:
        """False for a callee that the graph holds itself, since it is a global."""
        if (finder := site.finder()) is not None:
            self._expected.append((finder, describe, expected))
        return finder is not None


def _call_module(site: CallSite, handling: Handling, changed: Callable[[], list[object]]) -> Any:
    from leanops._convert.patterns.ir.opaque import OpaqueCall  # Only a program that captures needs the patterns.

    method, device = handling.wrapper
    if device is not None:
        for each in leaves_of(site.arguments(), _OPENED):
            if each.device != device if isinstance(each, Tensor) else hasattr(each, "to"):
                raise Untraceable(f"its {type(site.callee).__name__} moves an argument to {device}")
    if handling.opaque is None:
        result = site.through(method)
    else:
        result = _call_opaque(site, handling.opaque, functools.partial(_call_method, method), changed)
    if handling.is_watched:
        site.show(OpaqueCall("hook", _call_hooks, keeps_arguments=True), result)
    return result


def _call_opaque(site: CallSite, opaque: Opaque, run: Callable[..., Any], changed: Callable[[], list[object]]) -> Any:
    from leanops._convert.patterns.ir import memory
    from leanops._convert.patterns.ir.opaque import OpaqueCall

    for value in changed():
        if not (type(value) is list or any(each.is_private(value) for each in INTEGRATIONS)):
            raise Untraceable(f"it changes a {type(value).__name__} before its {opaque.name}, which may read that")
    args, kwargs = site.arguments()
    try:
        predicted = opaque.predict(site.callee, *args, **kwargs)
    except (NotImplementedError, TypeError) as error:
        raise Untraceable(f"it calls its {opaque.name} in a way that leanops does not know") from error
    if memory.edits_an_input(site.nodes()):  # The stock code could not start again after an `UnexpectedResult`.
        raise Untraceable(f"it may edit an input or a buffer before its {opaque.name}")
    tensors = list(tensors_in((args, kwargs), _OPENED))
    four_bit = opaque.four_bit if opaque.four_bit and _is_left_by_autocast(opaque.four_bit.dtype, tensors[0]) else None
    call = OpaqueCall(opaque.name, run, opaque.predict, opaque.is_row_wise, opaque.may_draw, four_bit=four_bit)
    return site.as_one_node(call, functools.partial(_example_of, predicted, tensors, opaque.has_trained_weights))


def _is_left_by_autocast(dtype: torch.dtype, x: Tensor) -> bool:
    """Otherwise a quantised layer's result depends on which of its library's kernels runs."""
    return not torch.is_autocast_enabled(x.device.type) or torch.get_autocast_dtype(x.device.type) == dtype


def _example_of(predicted: Any, arguments: list[Tensor], has_trained_weights: bool) -> Any:
    """The patterns read autograd's graph, so each result descends from each argument."""
    if predicted is None:
        return None
    if type(predicted) is not Result:
        return tuple(_example_of(each, arguments, has_trained_weights) for each in predicted)
    weights = arguments[0].new_empty((), dtype=predicted.dtype).requires_grad_(has_trained_weights)
    sums = (each.sum().to(predicted.dtype) for each in arguments if each.requires_grad)
    return arguments[0].new_empty(predicted.shape, dtype=predicted.dtype) + sum(sums, weights)


def _call_compiled(site: CallSite, changed: Callable[[], list[object]]) -> Any:
    """The trace gives the guards and the result's form. Its nodes are then unread, and go."""
    from leanops._convert.patterns.ir import effects
    from leanops._convert.patterns.ir.opaque import OpaqueCall

    before = set(site.nodes())
    traced = site.as_usual()
    has_effects = any(effects.writes(node) or effects.draws(node) for node in site.nodes() if node not in before)
    if has_effects or not all(any(each.is_private(value) for each in INTEGRATIONS) for value in changed()):
        raise Untraceable("it calls a compiled function that may edit or draw, or that follows a write")
    for each in leaves_of(site.arguments(), _OPENED):
        if any(integration.is_private(each) for integration in INTEGRATIONS):
            raise Untraceable(f"it hands a {type(each).__name__} to a compiled function")
    return site.as_one_node_like(OpaqueCall("compiled function", _call), traced)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_method(name: str, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def _call_hooks(module: Module, output: object, /, *args: object) -> None:
    for hook in modules.forward_hooks_of(module) or ():
        hook(module, args, output)
