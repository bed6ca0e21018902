"""Tells whether transformers' code is still code that a fused block was written to stand in for."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType

import torch

from leanops._convert.known_code import KNOWN_CODE

Source = type | FunctionType

# These can differ between releases, of transformers or of Python, while the result stays the same.
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "exc", "decorator_list"}
# These modules' wrappers rename arguments and apply gradient checkpointing.
_HARMLESS_WRAPPERS = {"transformers.utils.deprecation", "transformers.modeling_layers"}


def if_known(fused: type[torch.nn.Module], *others: Source) -> Callable[[torch.nn.Module], type[torch.nn.Module] | str]:
    """A rule that gives `fused` if its last base, the stock class, and the `others` it replaces are known code."""

    def rule(_: torch.nn.Module) -> type[torch.nn.Module] | str:
        for source in (fused.__bases__[-1], *others):
            try:
                found = fingerprint(source)
            except (OSError, SyntaxError):
                return f"the source of {source.__name__} cannot be read, so leanops cannot recognise it"
            if found not in KNOWN_CODE.get(source.__name__, ()):
                return f"the code of {source.__name__} is not a version that leanops recognises ({found})"
        return fused

    return rule


def fingerprint(source: Source) -> str:
    """A hash of a function, or of a class's methods but for the special ones such as `__init__`."""
    members = vars(source) if isinstance(source, type) else {"": source}
    functions = [getattr(member, "__func__", member) for name, member in sorted(members.items()) if name[:2] != "__"]
    return _digest(_outline(code) for function in functions for code in _layers(function))


def _digest(outlines: Iterable[str]) -> str:
    return hashlib.sha256("".join(outlines).encode()).hexdigest()[:8]


def _layers(function: object) -> Iterator[CodeType]:
    """A patch made with `functools.wraps` looks like the original, but for its code."""
    while isinstance(function, FunctionType):
        if function.__globals__.get("__name__") not in _HARMLESS_WRAPPERS:
            yield function.__code__
        function = getattr(function, "__wrapped__", None)


@functools.cache
def _outline(code: CodeType) -> str:
    return " ".join(_words(ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]))


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        yield "["
        for item in node:
            yield from _words(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # Not a docstring.
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if field not in _IGNORED_FIELDS:
                yield from _words(value)
