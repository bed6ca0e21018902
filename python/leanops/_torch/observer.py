"""Tells an observer, in plain Python terms, what the code that Dynamo traces does at each step."""

import dis
import functools
import linecache
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch

from leanops._patches import module_running, package_of
from leanops._torch import capturing
from leanops._torch.isolation import Overrides

_READS = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR"}


@dataclass
class Frame:
    """A call that Dynamo is tracing."""

    code: CodeType
    globals: dict[str, Any]
    function: FunctionType | None
    """None if the traced code has made it."""
    is_tracked: bool
    """Whether Dynamo knows where the function came from, and so can guard what that holds."""
    line: int = 0

    @functools.cached_property
    def module(self) -> str:
        """The name of its Python module."""
        return module_running(self.code, self.globals)

    @property
    def place(self) -> str:
        """The present line, for a message."""
        text = linecache.getline(self.code.co_filename, self.line).strip()
        return f"at `{text}` in {self.code.co_name}" if text else f"in {self.code.co_name}"


class Owner(NamedTuple):
    """What an attribute belongs to."""

    cls: type
    value: Any
    """The object itself if it is an instance, class or Python module that Dynamo holds, else None."""
    is_tracked: bool
    node: torch.fx.Node | None = None
    """That of a tensor, in the graph so far."""


class Observer(Protocol):
    """Each method may raise to end the capture."""

    def enter(self, frame: Frame) -> None:
        """The frame takes its first step."""

    def read_global(self, frame: Frame, name: str) -> None:
        """The frame reads a global or a builtin."""

    def read_attribute(self, frame: Frame, owner: Owner, name: str) -> None:
        """The frame reads an attribute, or asks whether there is one."""

    def write(self, frame: Frame, owner: Owner | None, name: str) -> None:
        """The frame sets or deletes an attribute, or without an owner a global or a variable of its closure."""

    def use(self, frame: Frame, value: object, home: str) -> bool:
        """A value from outside is used. Returns whether a write to it counts.

        `home` is the Python module whose globals led to it, or empty.
        """

    def catch(self, frame: Frame) -> None:
        """A tensor op runs inside one of the frame's `try` statements."""

    def grow(self, frame: Frame, calls: int) -> None:
        """The frame makes a call, and the graph has this many so far."""


class Observation:
    """One trace under an observer. It also adds the guards on instances that Dynamo leaves out."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._frames: dict[Any, Frame] = {}
        self._stack: list[Frame] = []
        self._outside: list[object] = []
        self._output: Any = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the capture, inside the capture lock."""
        translator, builder = capturing.Translator, capturing.Builder
        step, call, build = translator.step, translator.call_function, builder.__call__

        def calling(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
            self._call(function, args)
            if self._stack:
                graph = tx.output.graph
                inputs = graph.find_nodes(op="placeholder", sort=False)
                self._observer.grow(self._stack[-1], len(graph.nodes) - len(inputs))
            return call(tx, function, args, kwargs)

        def building(builder: Any, value: object) -> Any:
            self._use(builder.tx, builder.source, value)
            return build(builder, value)

        with Overrides() as overrides:
            overrides.set_for_thread(translator, "step", functools.partial(self._step, step))
            overrides.set_for_thread(translator, "call_function", calling)
            overrides.set_for_thread(builder, "__call__", building)
            overrides.callback(vars(self).clear)  # Dynamo keeps a back end for good, and that refers to this object.
            yield

    def changed(self) -> list[object]:
        """The Python objects from outside that the code has changed. Dynamo repeats such writes after the graph."""
        effects = self._output.side_effects
        return [each for each in self._outside if each in effects and effects.is_modified(effects[each])]

    def _step(self, step: Any, tx: Any) -> Any:
        if tx.instruction_pointer is None:
            return step(tx)
        instruction, self._output = tx.instructions[tx.instruction_pointer], tx.output
        frame = self._frames.get(tx) or self._enter(tx)
        frame.line = instruction.starts_line or frame.line
        self._stack.append(frame)
        try:
            if instruction.opname == "LOAD_GLOBAL":
                self._observer.read_global(frame, instruction.argval)
            elif _writes_outside(frame, instruction.opname, instruction.argval):
                self._observer.write(frame, None, instruction.argval)
            elif instruction.opname in _READS:
                self._read(tx, tx.stack[-1], instruction.argval)
            elif instruction.opname == "LOAD_SUPER_ATTR":
                self._observer.read_attribute(frame, Owner(super, None, True), instruction.argval)
            elif instruction.opname in _WRITES:
                self._observer.write(frame, _owner(tx.stack[-1]), instruction.argval)
            if not ((instruction.exn_tab_entry or tx.block_stack) and _has_try(frame.code)):
                return step(tx)
            last_op = self._last_op()
            goes_on = step(tx)
            if self._last_op() is not last_op:
                self._observer.catch(frame)
            return goes_on
        finally:
            self._stack.pop()

    def _enter(self, tx: Any) -> Frame:
        variable: Any = getattr(tx, "funcvar", None)
        variable = getattr(variable, "vt", variable)  # That of a generator.
        is_real = isinstance(variable, (capturing.FunctionVariable, capturing.MethodVariable))
        function = variable.fn if is_real else None
        frame = Frame(tx.f_code, tx.f_globals, function, not is_real or variable.get_source() is not None)
        self._frames[tx] = frame
        self._observer.enter(frame)
        return frame

    def _last_op(self) -> object:
        return next((node for node in reversed(self._output.graph.nodes) if node.op != "placeholder"), None)

    def _call(self, variable: Any, args: list[Any]) -> None:
        function = getattr(variable, "fn", None)
        if len(args) < 2:
            return
        if function is getattr or function is hasattr:
            self._read(self._output.current_tx, args[0], args[1].as_python_constant())
        elif function is setattr or function is delattr:
            self._observer.write(self._stack[-1], _owner(args[0]), args[1].as_python_constant())

    def _read(self, tx: Any, variable: Any, name: str) -> None:
        variable = variable.realize()
        owner = _owner(variable)
        self._observer.read_attribute(self._stack[-1], owner, name)
        is_instance = isinstance(variable, capturing.ObjectVariable) and owner.cls.__dictoffset__
        if not (is_instance and owner.is_tracked) or name.startswith("__"):
            return
        members = object.__getattribute__(owner.value, "__dict__")
        if name not in members:  # An entry there would hide a parameter, a child or a member of the class.
            _guard(
                variable.source, functools.partial(capturing.guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
            )
        elif isinstance(members[name], MethodType):
            self._use(tx, capturing.AttrSource(variable.source, name), members[name])

    def _use(self, tx: Any, source: Any, value: object) -> None:
        if not self._stack:
            return
        if self._observer.use(self._stack[-1], value, _root_of(source.name)):
            self._outside.append(value)
        checks = capturing.guards.GuardBuilder
        if isinstance(value, type) and "cell_contents" in source.name:  # Dynamo takes a closure's class as fixed.
            _guard(source, checks.ID_MATCH)
        elif isinstance(value, MethodType):  # It guards neither the function nor what that is bound to.
            is_ours = package_of(value.__func__) == "leanops"  # Each module has its own copy.
            _guard(capturing.AttrSource(source, "__func__"), checks.CLOSURE_MATCH if is_ours else checks.ID_MATCH)
            capturing.Builder(tx, capturing.AttrSource(source, "__self__"))(value.__self__)


def _writes_outside(frame: Frame, opname: str, name: object) -> bool:
    if opname in ("STORE_DEREF", "DELETE_DEREF"):
        return frame.function is not None and name in frame.code.co_freevars
    return opname in ("STORE_GLOBAL", "DELETE_GLOBAL")


def _guard(source: Any, check: Any) -> None:
    capturing.guards.install_guard(source.make_guard(check))


def _owner(variable: Any) -> Owner:
    variable, cls = variable.realize(), object
    with suppress(NotImplementedError):
        cls = variable.python_type()
    node = variable.as_proxy().node if isinstance(variable, capturing.TensorVariable) else None
    return Owner(cls, vars(variable).get("value"), variable.source is not None, node)


def _root_of(source: str) -> str:
    """The Python module at the root of Dynamo's name for a value, or an empty string."""
    root = source.removeprefix("G['").partition("'")[0]
    if not source.startswith("G['") or root.startswith("___"):
        return ""
    if root.startswith("__import_"):
        return root.removeprefix("__import_").replace("_dot_", ".")
    return "builtins" if root.startswith("__builtins") else __name__


def _has_try(code: CodeType) -> bool:
    """Whether the code has a `try` statement. The handler of a `with` starts alike, but calls `__exit__` at once."""
    names = " ".join(each.opname for each in dis.get_instructions(code))
    return "SETUP_FINALLY" in names or names.count("PUSH_EXC_INFO") > names.count("PUSH_EXC_INFO WITH_EXCEPT_START")


def asks_if_compiling(function: object) -> bool:
    """Whether Dynamo answers this function with True, as it does `torch.compiler.is_compiling`."""
    return any(function is each and answer for each, answer in capturing.tracing_answers().items())


def is_taken_as_constant(function: object) -> bool:
    """Whether Dynamo calls the function only while it traces, as after `torch.compiler.assume_constant_result`."""
    return bool(getattr(function, "_dynamo_marked_constant", False))


@functools.cache
def is_tensor_op(name: str) -> bool:
    """Whether ATen has an op of this name that returns tensors. Dynamo puts such a call in the graph."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    return any("Tensor" in str(result.type) for schema in schemas for result in schema.returns)
