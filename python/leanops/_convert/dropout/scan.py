"""Finds the random functions that a module's own code can call, from its bytecode, and so with no need of its source.

The code of a method includes its closures and the functions that it refers to. It does not include other methods of the
module, or its children, which are scanned in their turn.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanops._convert.dropout.condition import NEVER, DropoutCondition
from leanops._convert.dropout.functions import ATTENTIONS, DROPOUTS, PER_SAMPLE, ROUTED
from leanops._convert.methods import is_ours
from leanops._torch.isolation import forget_inspected_classes
from leanops._torch.modules import children_of

_UNKNOWN = object()
_LIBRARIES = {"torch", "numpy", "leanops", *sys.stdlib_module_names}
"""Their functions are known by name, and are not read."""
_RATE = re.compile(r"drop|stochastic_depth|^p$", re.IGNORECASE)
_NO_RATE = re.compile(r"scal|eps|softcap|multiplier", re.IGNORECASE)
_BY_NAME: dict[str, Any] = {function.__name__: function for function in ROUTED if hasattr(function, "__name__")}
_TENSOR_METHODS = {name for name in _BY_NAME if getattr(Tensor, name, None) in ROUTED}
_LOSSES = {"cross_entropy", "CrossEntropyLoss"}
_CAPPED_LOSS = {"loss_function", "tanh"}
"""transformers' loss needs the mode only to learn of a soft cap."""
_TORCH_DROPOUTS = nn.Dropout.__mro__[1]


class Draws(NamedTuple):
    """What a module's own code draws."""

    conditions: dict[str, DropoutCondition]
    """For each method that must be routed."""
    noise: set[str]
    """The names of the random functions, outside those methods or beyond a mode's reach, that stay as they are."""
    per_sample: set[str]
    """The names of those that may draw a number for each sample, and so are noise unless the module is routed."""
    calls_sdpa: bool = False
    """Whether `forward` can reach `F.scaled_dot_product_attention`."""


class _Path(NamedTuple):
    """A variable and the attributes that the code then takes, such as `nn.functional.dropout`."""

    scope: str
    names: tuple[str, ...]
    is_condition: bool
    """Whether it is the left side of an `or`, so that something else may overrule it."""


@dataclass
class _Findings:
    functions: set[Any] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    sites: int = 0
    """The method's own mentions of a dropout function. The next two count what may switch those off."""
    training_reads: int = 0
    rates: list[tuple[str, ...]] = field(default_factory=list)
    numbers: list[tuple[str, ...]] = field(default_factory=list)
    """Attributes that may be rates under another name."""
    has_other_rate: bool = False
    ignores_training: bool = False
    seen: set[object] = field(default_factory=set)
    helpers: "dict[FunctionType, _Findings] | None" = None
    """What is known of the functions that methods refer to. None while one of those is being read."""


class Scanner:
    """Reads each function once, however many layers call it. Code can be patched, so one serves a single walk."""

    def __init__(self) -> None:
        self._helpers: dict[FunctionType, _Findings] = {}
        self._draws: dict[nn.Module, Draws] = {}

    def draws_of(self, module: nn.Module) -> Draws:
        """Scans `forward`, the methods that it calls, and the others of the classes that are the module's own."""
        if module not in self._draws:
            try:
                self._draws[module] = _scan(module, self._helpers)
            except Exception as error:  # Even to ask an object for its class can run its author's code.
                self._helpers.clear()  # One may be half read.
                self._draws[module] = Draws({}, {f"anything, since reading its code raised {error!r}"}, set())
            forget_inspected_classes()
        return self._draws[module]


def _scan(module: nn.Module, helpers: dict[FunctionType, _Findings]) -> Draws:
    found: dict[str, _Findings] = {}
    _visit(module, "forward", found, helpers)
    _read(vars(module).get("forward"), None, found["forward"])
    in_forward = set(found)
    for name in _own_methods(type(module)):
        _visit(module, name, found, helpers)

    reads_training = any(findings.training_reads for findings in found.values())
    calls_sdpa = _BY_NAME["scaled_dot_product_attention"] in found["forward"].functions
    draws = Draws({}, set(), set(), calls_sdpa)
    for name, findings in found.items():
        is_routable = not _runs_later(_member(module, name))
        drops = is_routable and any(each in DROPOUTS or each in ATTENTIONS for each in findings.functions)
        condition = _condition(findings, reads_training) if drops else NEVER
        if name in in_forward:
            per_sample = findings.functions & PER_SAMPLE.keys() if is_routable else set()
            has_loss = is_routable and (not _LOSSES.isdisjoint(findings.words) or findings.words >= _CAPPED_LOSS)
            condition = condition._replace(has_loss=has_loss, per_sample=bool(per_sample))
            draws.per_sample.update(each.__name__ for each in per_sample)
            draws.noise.update(findings.foreign, () if drops else (f.__name__ for f in findings.functions - per_sample))
            if "loss_function" in findings.words and isinstance(_member(module, "loss_function"), property):
                draws.conditions["loss_function"] = NEVER
        if condition != NEVER:
            checkpoints = any("checkpoint" in word.lower() for word in findings.words)
            draws.conditions[name] = condition._replace(checkpoints=checkpoints)
    return draws


def _visit(module: nn.Module, name: str, found: dict[str, _Findings], helpers: dict[FunctionType, _Findings]) -> None:
    """Reads a method and those that it calls. As a closure it would be a cycle, and keep the module."""
    if name not in found:
        found[name] = findings = _Findings(helpers=helpers)
        _read(_member(module, name), module, findings, is_own=True)
        for other in sorted(findings.methods):
            _visit(module, other, found, helpers)


def random_ops_in(graph: Any) -> set[str]:
    """The names of torch's random ops in a TorchScript graph."""
    called = set(re.findall(r'(?:aten::|Function = prim::Constant\[name=")(\w+)', str(graph)))
    return called & _BY_NAME.keys()


def _condition(findings: _Findings, module_reads_training: bool) -> DropoutCondition:
    """Errs towards routing, which costs only time."""
    if findings.sites:
        in_eval = findings.training_reads < findings.sites
    elif findings.functions - PER_SAMPLE.keys() <= ATTENTIONS.keys():
        in_eval = not module_reads_training and any(_RATE.search(word) for word in findings.words)
    else:
        in_eval = not module_reads_training and "training" not in findings.words
    needed = max(1, findings.sites + any(each in ATTENTIONS for each in findings.functions))
    rates_decide = not findings.has_other_rate and len(findings.rates) >= needed
    rates = tuple(dict.fromkeys(findings.rates + findings.numbers)) if rates_decide else ()
    return DropoutCondition(True, in_eval or findings.ignores_training, rates)


def _member(module: nn.Module, name: str) -> object:
    """The method as the module's class has it."""
    return next((vars(cls)[name] for cls in type(module).__mro__ if name in vars(cls)), None)


def _own_methods(cls: type) -> Iterator[str]:
    """A framework's base class, which has no `forward`, has hundreds of methods that compute nothing."""
    for index, base in enumerate(cls.__mro__):
        if (index == 0 or "forward" in vars(base)) and base.__module__.partition(".")[0] not in _LIBRARIES:
            yield from (name for name, member in vars(base).items() if _is_method(name, member))


def _is_method(name: str, member: object) -> bool:
    return isinstance(member, FunctionType) and not name.startswith("__")


def _runs_later(method: object) -> bool:
    """Whether its body runs after the call has returned, and so under the mode of whoever asks for the results."""
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(test(method) for test in tests)


def _is_library(module_name: object) -> bool:
    name = str(module_name)
    has_layers = name.startswith("torch.nn.modules.") and name != nn.Module.__module__
    return name.partition(".")[0] in _LIBRARIES and not has_layers


def _read(target: Any, owner: Any, findings: _Findings, is_own: bool = False) -> None:
    """Follows anything that code can call. `owner` is what its first argument is, if that is known."""
    if isinstance(target, FunctionType | BuiltinFunctionType | MethodDescriptorType) and target in ROUTED:
        findings.functions.add(target)
    elif isinstance(target, FunctionType) and owner is None and findings.helpers is not None:
        _read_helper(target, findings.helpers, findings)
    elif isinstance(target, FunctionType):
        _read_function(target, owner, findings, is_own)
    elif is_ours(target):
        return
    elif isinstance(target, MethodType):
        _read(target.__func__, target.__self__, findings)
    elif isinstance(target, functools.partial):
        _read(target.func, None, findings)
        findings.has_other_rate |= any(_RATE.search(name) for name in target.keywords)
    elif isinstance(target, staticmethod | classmethod):
        _read(target.__func__, None, findings)
    elif isinstance(target, property):
        _read(target.fget, owner, findings)
    elif isinstance(target, torch.jit.ScriptFunction):
        findings.foreign.update(f"{op} in TorchScript" for op in random_ops_in(target.inlined_graph))
    elif isinstance(target, type):
        if issubclass(target, _TORCH_DROPOUTS):  # One that is built for the call is always in training.
            findings.functions.add(_BY_NAME["dropout"])
            findings.ignores_training = findings.has_other_rate = True
    elif id(target) not in findings.seen and not isinstance(target, nn.Module | Tensor | ModuleType):
        findings.seen.add(id(target))
        for entry in _callables_in(target):
            _read(entry, None, findings)
        if callable(target):
            _read(inspect.getattr_static(type(target), "__call__", None), target, findings)


def _callables_in(table: object) -> list[object]:
    """Those of a table of functions. Another kind of mapping may load its values lazily, so its dicts are read."""
    if isinstance(table, Mapping) and not isinstance(table, dict):
        holders = (getattr(table, "__dict__", {}), *(vars(cls) for cls in type(table).__mro__))
        return [
            each for holder in holders for part in holder.values() if type(part) is dict for each in _callables_in(part)
        ]
    if isinstance(table, dict | list | tuple) and type(table) in (dict, list, tuple) and len(table) <= 100:
        return [each for each in (table.values() if isinstance(table, dict) else table) if callable(each)]
    return []


def _read_helper(function: FunctionType, helpers: dict[FunctionType, _Findings], findings: _Findings) -> None:
    if function not in helpers:
        helpers[function] = _Findings()
        _read_function(function, None, helpers[function], False)
    known = helpers[function]
    findings.functions |= known.functions
    findings.foreign |= known.foreign
    findings.has_other_rate |= known.has_other_rate
    findings.ignores_training |= known.ignores_training


def _read_function(function: FunctionType, owner: Any, findings: _Findings, is_own: bool) -> None:
    if (function, id(owner)) in findings.seen:
        return
    findings.seen.add((function, id(owner)))
    _read(vars(function).get("__wrapped__"), owner, findings, is_own)
    if _is_library(function.__globals__.get("__name__")):
        return
    code = function.__code__
    paths, words, has_fraction = _outline(code)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    takes_rate = any(_RATE.search(name) for name in arguments)
    if is_own:
        findings.words |= words
        findings.has_other_rate |= has_fraction or takes_rate
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    sites = 0
    for path in paths:
        root, *attributes = path.names
        is_self = owner is not None and path.scope == "local" and (root,) == arguments[:1]
        if (
            is_self
            and attributes
            and isinstance(owner, nn.Module)
            and _is_method(attributes[0], _member(owner, attributes[0]))
        ):
            if _runs_later(method := _member(owner, attributes[0])):
                _read(method, owner, findings, is_own)
            elif is_own:
                findings.methods.add(attributes[0])
            continue
        target = _follow(owner if is_self else _variable(function, cells, path), attributes, findings)
        if target is _UNKNOWN and attributes:
            target = _guess(attributes[-1], "import" in words)
        if is_own and attributes[-1:] == ["training"] and not path.is_condition:
            findings.training_reads += 1
        if is_own and attributes:
            _note_rate(target, attributes, is_self, findings)
        if target is _UNKNOWN or target is None:
            continue
        sites += isinstance(target, FunctionType | BuiltinFunctionType) and target in DROPOUTS
        # A decorator holds the method in its closure.
        is_wrapped = root in cells and isinstance(target, FunctionType) and target.__code__.co_varnames[:1] == ("self",)
        _read(target, owner if is_wrapped else None, findings, is_own and is_wrapped)
    if is_own:
        findings.sites += sites
    elif sites:
        findings.ignores_training |= not any("train" in word for word in (*words, *arguments))
        findings.has_other_rate |= not takes_rate
    if "super" in code.co_names and owner is not None:
        for base in type(owner).__mro__:
            for name in vars(base).keys() & {path.names[1] for path in paths if path.scope == "super"}:
                _read(vars(base)[name], owner, findings, is_own)


def _note_rate(target: object, attributes: list[str], is_self: bool, findings: _Findings) -> None:
    if callable(target):
        return
    if not _RATE.search(attributes[-1]):
        if is_self and type(target) is float and not _NO_RATE.search(attributes[-1]):
            findings.numbers.append(tuple(attributes))
    elif is_self and type(target) in (int, float):
        findings.rates.append(tuple(attributes))
    else:
        findings.has_other_rate = True


def _variable(function: FunctionType, cells: dict[str, Any], path: _Path) -> object:
    name = path.names[0]
    if path.scope == "global":
        return function.__globals__.get(name, _UNKNOWN)
    if path.scope == "local" and name in cells:
        try:
            return cells[name].cell_contents
        except ValueError:
            return _UNKNOWN
    if not (function.__defaults__ or function.__kwdefaults__):
        return _UNKNOWN
    code, defaults = function.__code__, function.__defaults__ or ()
    positional = code.co_varnames[: code.co_argcount][::-1]
    by_name = dict(zip(positional, defaults[::-1], strict=False)) | (function.__kwdefaults__ or {})
    return by_name[name] if path.scope == "local" and callable(by_name.get(name)) else _UNKNOWN


def _follow(target: object, attributes: list[str], findings: _Findings) -> object:
    """Takes the attributes without running anybody's code: a property, or a lazy import."""
    for name in attributes:
        if target is _UNKNOWN or isinstance(target, Tensor):
            return _UNKNOWN
        if isinstance(target, ModuleType) and target.__name__ == "numpy" and name == "random":
            findings.foreign.add("numpy.random")
        if isinstance(target, Mapping):
            _read(target, None, findings)
        if isinstance(target, nn.Module) and name in children_of(target):
            target = children_of(target)[name]
            continue
        holder, target = target, inspect.getattr_static(target, name, _UNKNOWN)
        if name == "loss_function" and isinstance(target, property):
            target = _chosen_loss(holder, target)
            continue
        is_of_class = not isinstance(holder, type | ModuleType) and target is inspect.getattr_static(
            type(holder), name, None
        )
        if is_of_class and isinstance(target, FunctionType):
            # A child's methods are its own affair.
            target = None if isinstance(holder, nn.Module) else MethodType(target, holder)
    return target


def _chosen_loss(model: object, lookup: property) -> object:
    """transformers takes it from a table of every model's losses, some of which draw."""
    table = getattr(lookup.fget, "__globals__", {}).get("LOSS_MAPPING")
    if type(table) is not dict:
        return lookup
    return table.get(str(inspect.getattr_static(model, "loss_type", None))) or table.get("ForCausalLM", lookup)


def _guess(name: str, imports: bool) -> object:
    """The function that an attribute of an unknown object may be: a tensor's method, or one imported on the spot."""
    return _BY_NAME.get(name) if imports or name in _TENSOR_METHODS or name.endswith("product_attention") else None


@functools.lru_cache(maxsize=8192)
def _outline(code: CodeType) -> tuple[list[_Path], set[str], bool]:
    """The paths that the code loads, the names in it, and whether it has a constant that could be a rate."""
    paths: list[_Path] = []
    words = {code.co_name, *code.co_names, *code.co_varnames}
    scope, names = "", list[str]()
    for step in dis.get_instructions(code):
        op, operand = step.opname, step.argval
        if op == "EXTENDED_ARG":
            continue
        if op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            if op == "LOAD_SUPER_ATTR" or not names:
                scope, names = "super", ["result"]
            names.append(operand)
            continue
        if names:
            paths.append(_Path(scope, tuple(names), op in ("JUMP_IF_TRUE_OR_POP", "COPY")))
        scope, names = "", []
        if op == "IMPORT_NAME":
            words.add("import")
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op:
            # From Python 3.13 one instruction may name two variables.
            *earlier, last = operand if isinstance(operand, tuple) else (operand,)
            paths += (_Path("local", (name,), False) for name in earlier)
            scope, names = "global" if op == "LOAD_GLOBAL" else "local", [last]
    has_fraction = False
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_paths, inner_words, inner_fraction = _outline(constant)
            paths, words, has_fraction = paths + inner_paths, words | inner_words, has_fraction or inner_fraction
        elif isinstance(constant, tuple):  # The keywords of a call.
            words.update(word for word in constant if isinstance(word, str))
        else:
            has_fraction |= isinstance(constant, float) and 0 < constant < 1
    return paths, words, has_fraction
