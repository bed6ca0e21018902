"""Lets a client choose how Dynamo takes a call: traced as usual, through another method, or as one node."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

from torch.fx import Graph, Node

from leanops._patches import home_of
from leanops._torch import capturing
from leanops._torch.graphs import example_of
from leanops._torch.isolation import Overrides

Finder = Callable[[dict[str, Any]], Any]
"""Gives an object that the traced code reaches from its arguments. Takes `scope_of` a call whose guards hold."""

_FINDER = "leanops_finder"
_INNER = "_torchdynamo_inline"
_present = threading.local()


class Untraceable(Exception):
    """A call cannot be taken in the way that was chosen. The text is the reason."""


def scope_of(method: Any, module: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A captured call's arguments, by the names that Dynamo knows them by."""
    return {"method": method, "module": module, "args": args, "kwargs": kwargs}


def is_compiled_function(function: object) -> bool:
    """Whether `torch.compile` has returned it."""
    return _is_looked_through(function) and home_of(function) == capturing.eval_frame.__name__


def _is_looked_through(function: object) -> bool:
    """`functools.wraps` copies the mark of a compiled function to any decorator's wrapper."""
    return isinstance(function, FunctionType) and _INNER in vars(function)


class CallSite:
    """One call of a module or a function. The methods that take it return Dynamo's variable for the result."""

    def __init__(self, usual: Any, variable: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> None:
        self.as_usual: Callable[[], Any] = functools.partial(usual, variable, tx, args, kwargs)
        self._tx, self._variable, self._args, self._kwargs = tx, variable, args, kwargs
        self.callee: Any
        if isinstance(variable, capturing.ModuleVariable):
            self.callee, self._source = variable.value, variable.source
        else:
            self._args = [*variable.self_args(), *args]
            self.callee, self._source = _function_called(tx, variable, self._args)

    def finder(self) -> Finder | None:
        """How to find the callee in a later call, unless the way starts at a global or a class."""
        return _finder_of(self._tx, self._source, self.callee)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's, with tensors that have no data. An object that the traced code has made raises."""
        return _map_leaves(self._args, self._kwargs, _example)

    def through(self, method: str) -> Any:
        """Traces the module's method of this name in place of the call."""
        function = capturing.FunctionVariable(_call_method)
        name = capturing.ConstantVariable.create(method)
        return function.call_function(self._tx, [self._variable, name, *self._args], self._kwargs)

    def as_one_node(self, target: Callable[..., Any], make_result: Callable[[], Any]) -> Any:
        """Adds `target(callee, *args, **kwargs)` to the graph. `make_result` runs where new tensors get no data."""
        return self._add(target, self._args, self._kwargs, make_result)

    def as_one_node_like(self, target: Callable[..., Any], traced: Any) -> Any:
        """The same, for a call that has been `traced` to learn its result. What that added is left unread."""
        result = _map_leaves([traced], {}, _example)[0][0]
        return self._add(target, self._args, self._kwargs, lambda: result)

    def show(self, target: Callable[..., Any], result: Any) -> None:
        """Adds `target(callee, result, *args)` to the graph."""
        self._add(target, [result, *self._args], {}, lambda: None)

    def nodes(self) -> list[Node]:
        """The graph so far, without what stands for objects."""
        return [node for node in self._tx.output.graph.nodes if _FINDER not in node.meta]

    def _add(self, target: Callable[..., Any], args: Any, kwargs: Any, make_result: Callable[[], Any]) -> Any:
        callee = self._callee_in_graph()
        args, kwargs = _map_leaves(args, kwargs, self._operand)
        proxy = self._tx.output.create_proxy("call_function", lambda: make_result(), (), {}, name=target.__name__)
        variable = capturing.wrap_proxy(self._tx, proxy)
        proxy.node.target, proxy.node.args, proxy.node.kwargs = target, (callee, *args), kwargs
        return variable

    def _callee_in_graph(self) -> Node:
        if (finder := self.finder()) is None and self._source is not None:
            capturing.guards.install_guard(self._source.make_guard(capturing.guards.GuardBuilder.ID_MATCH))
        return self._object(finder or functools.partial(_itself, self.callee))

    def _operand(self, variable: Any) -> Any:
        if isinstance(variable, (capturing.TensorVariable, capturing.SymbolVariable)):
            return variable.as_proxy().node
        if isinstance(variable, capturing.ConstantVariable):
            return variable.as_python_constant()
        if (finder := _finder_of(self._tx, variable.source, _example(variable))) is None:
            raise Untraceable(f"it hands on a {variable.python_type().__name__} that is not its argument")
        return self._object(finder)

    def _object(self, finder: Finder) -> Node:
        """Dynamo's graphs take no objects, so this stands for one until `take_objects`."""
        node: Node = self._tx.output.create_proxy("call_function", _itself, (), {}).node
        node.meta.update({_FINDER: finder, "example_value": None})
        return node


def _call_method(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def _itself(value: object, _scope: object) -> object:
    return value


def _map_leaves(args: Any, kwargs: Any, function: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def mapped(variable: Any) -> Any:
        variable = variable.realize()
        is_tuple = type(variable) is capturing.TupleVariable
        return tuple(map(mapped, variable.items)) if is_tuple else function(variable)

    return tuple(map(mapped, args)), {name: mapped(each) for name, each in kwargs.items()}


def _example(variable: Any) -> Any:
    if isinstance(variable, (capturing.TensorVariable, capturing.SymbolVariable)):
        return example_of(variable.as_proxy().node)
    if isinstance(variable, capturing.ConstantVariable):
        return variable.as_python_constant()
    if isinstance(variable, capturing.ObjectVariable) and variable.source is not None:
        return variable.value
    raise Untraceable(f"it hands a {variable.python_type().__name__} to code that runs outside its graph")


def _function_called(tx: Any, variable: Any, args: Sequence[Any]) -> tuple[Any, Any]:
    """The function and its source, if that holds it as it is. Dynamo looks through a compiled one without saying."""
    function, source = variable.fn, variable.source
    if getattr(source, "member", None) == _INNER:
        with suppress(NameError):
            outer = eval(source.base.name, {"L": tx.output.local_scope, "G": tx.output.global_scope})
            return (_compiled(outer), source.base) if _is_looked_through(outer) else (function, source)
    if args and args[0].is_realized() and isinstance(owner := args[0].realize(), capturing.ObjectVariable):
        member = inspect.getattr_static(type(owner.value), function.__name__, None)
        if _is_looked_through(member) and getattr(member, _INNER) is function:
            return _compiled(member), None
    return function, None if variable.self_args() else source


def _compiled(function: object) -> object:
    if not is_compiled_function(function):
        raise Untraceable("it calls a decorator around a compiled function, which Dynamo would skip")
    return function


def _finder_of(tx: Any, source: Any, value: object) -> Finder | None:
    if source is None:
        return None
    # Dynamo's name for a value is an expression in the frame's locals, `L`, and globals, `G`.
    finder: Finder = eval(f"lambda L: {source.name}", {})
    with suppress(NameError):
        return finder if finder(tx.output.local_scope) is value else None
    return None


@contextmanager
def routing_calls(route: Callable[[CallSite], Any]) -> Iterator[None]:
    """Surrounds a capture, inside the capture lock. `route` takes each call of a module or a Python function."""

    def routed(usual: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return route(CallSite(usual, variable, tx, args, kwargs))

    with Overrides() as overrides:
        for cls in (capturing.ModuleVariable, capturing.FunctionVariable):
            overrides.set_for_thread(cls, "call_function", functools.partial(routed, cls.call_function))
        yield


def take_objects(graph: Graph) -> list[Finder]:
    """Makes the objects that a graph's nodes take its last inputs. Returns what finds each."""
    finders: list[Finder] = []
    last = graph.find_nodes(op="placeholder")[-1:]
    for node in [each for each in graph.nodes if _FINDER in each.meta]:
        with graph.inserting_after(last[0]) if last else graph.inserting_before(None):
            last = [graph.placeholder(f"object_{len(finders)}")]
        finders.append(node.meta[_FINDER])
        node.replace_all_uses_with(last[0])
        graph.erase_node(node)
    return finders


def finding_objects(run: Callable[..., Any], finders: Sequence[Finder]) -> Callable[..., Any]:
    """Wraps the code that Dynamo wrote. That calls the graph, which gets its objects from `present_objects`."""

    def run_with_objects(*call: Any) -> Any:
        scope = scope_of(*call)
        _present.objects = [find(scope) for find in finders]
        try:
            return run(*call)
        finally:
            _present.objects = None

    return run_with_objects


def present_objects() -> list[Any]:
    """Those of the graph that is about to run."""
    return _present.objects  # type: ignore[no-any-return]
