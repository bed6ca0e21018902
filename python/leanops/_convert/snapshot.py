"""Undoes what one forward pass does to a model, to its arguments and to the generators, for `explain`."""

import functools
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from leanops._convert.methods import stock_attributes
from leanops._patches import home_of, package_of
from leanops._torch.modules import is_parameter_table

_ARGUMENT_DEPTH = 3
"""How many objects deep the arguments are kept: transformers' caches hold caches, which hold layers."""


class Snapshot(ExitStack):
    """Puts everything back when it closes. Tensors other than buffers are copied only by `before_write`."""

    def __init__(self, model: Module, arguments: object) -> None:
        super().__init__()
        self._seen: dict[int, object] = {}
        self._by_memory: defaultdict[int, list[Tensor]] = defaultdict(list)
        self.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
        )
        self.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            self.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        for buffer in model.buffers():  # Batch norm does not declare that it writes to its statistics.
            self._copy(buffer)
        self._keep(arguments, _ARGUMENT_DEPTH)
        self._keep(model, 1)

    def before_write(self, tensor: object) -> None:
        """Copies the tensors of the model and the arguments that share this one's memory."""
        if _is_in_memory(tensor):
            for each in self._by_memory.pop(_address(tensor), ()):
                self._copy(each)

    def _copy(self, tensor: Tensor) -> None:
        if not (is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided):
            self.callback(_restore_values, tensor.data, tensor.detach().clone())

    def _keep(self, value: Any, depth: int) -> None:
        """`depth` counts objects other than modules and containers. A module's may lead anywhere, as to its trainer."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        items: Any = ()
        if _is_in_memory(value):
            self._by_memory[_address(value)].append(value)
            self.callback(_restore_data, value, value.data)
        elif isinstance(value, Module):
            items = self._keep_module(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            items = list(value.values() if isinstance(value, dict) else value)
            if type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple):
                self.callback(_restore_items, value, value.copy())
        elif restore := _generator_restorer(value):
            self.callback(restore)
        elif depth and _is_users_object(value):
            self._keep(vars(value), depth - 1)
        for item in items:
            self._keep(item, depth)

    def _keep_module(self, module: Module) -> list[object]:
        """A lazy module is left initialised, and a wrapper such as DDP or FSDP keeps its own books."""
        is_wrapper = home_of(type(module)).startswith(("torch.nn.parallel.", "torch.distributed.", "torch.jit."))
        if is_wrapper or any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
            return list(module.children())
        attributes = stock_attributes(module)
        self.callback(_restore_attributes, module, attributes)
        return [
            *module.parameters(recurse=False),
            *(x for x in attributes.values() if not is_parameter_table(module, x)),
        ]


def _is_in_memory(value: Any) -> bool:
    return (
        type(value) in (Tensor, Parameter) and value.layout == torch.strided and not (value.is_nested or value.is_meta)
    )


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _is_users_object(value: object) -> bool:
    is_library = package_of(type(value)) in ("torch", "leanops", *sys.stdlib_module_names - {"types", "argparse"})
    return hasattr(value, "__dict__") and not (
        is_library or isinstance(value, type | ModuleType | FunctionType | Tensor)
    )


def _generator_restorer(value: Any) -> Callable[[], object] | None:
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, torch.Generator) or type(value).__name__ == "RandomState":
        return functools.partial(value.set_state, value.get_state())
    if home_of(type(value)).startswith("numpy.random") and hasattr(value, "bit_generator"):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _restore_values(data: Tensor, before: Tensor) -> None:
    if data.shape == before.shape and not torch.equal(data, before):
        with torch.inference_mode(data.is_inference()):
            data.copy_(before)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    """Undoes `tensor.data = ...`, unless that has moved, cast or resized it, as offloading and sharding do."""
    is_alike = (tensor.shape, tensor.dtype, tensor.device) == (data.shape, data.dtype, data.device)
    if is_alike and _address(tensor) != _address(data):
        tensor.data = data


def _restore_items(container: Any, before: Any) -> None:
    def contents(each: Any) -> list[int]:
        return list(map(id, (*each, *each.values()) if isinstance(each, dict) else each))

    if contents(container) != contents(before):
        container.clear()
        if isinstance(container, dict):
            for key, value in before.items():
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)


def _restore_attributes(module: Module, before: dict[str, Any]) -> None:
    for name in stock_attributes(module).keys() - before.keys():
        del vars(module)[name]
    vars(module).update(before)
