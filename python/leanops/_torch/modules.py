"""The private parts of `torch.nn.Module`. Dynamo traces these functions, so they spell their names out."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from leanops._torch import MissingFromTorch, fusion, routing

REPLICATE = "_replicate_for_data_parallel"
"""The method by which `DataParallel` makes a shallow copy of a module."""


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has any of its own that run when it is called."""
    try:
        return bool(
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        )
    except AttributeError as error:
        raise fusion.missing(f"such hook table ({error})") from error


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]] | None:
    """The hooks that take the module, its arguments and its output. None if it has any of another kind."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return None
    if module._forward_hooks_with_kwargs or module._forward_hooks_always_called:
        return None
    return list(module._forward_hooks.values())


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Those of all kinds that run when it is called."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def has_global_hooks() -> bool:
    """Those that run for every module."""
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """The submodules by name, in a tenth of the time that attribute access takes."""
    try:
        return module._modules
    except AttributeError as error:
        raise fusion.missing("Module._modules") from error


def weight_and_bias(module: nn.Module, weight: str = "weight", bias: str = "bias") -> tuple[Any, Any]:
    """The two attributes, in a fraction of the time that `Module.__getattr__` takes."""
    own, table = module.__dict__, module._parameters
    if weight in table and bias in table and weight not in own and bias not in own:
        return table[weight], table[bias]
    return getattr(module, weight), getattr(module, bias)


def own_parameter(module: nn.Module, name: str) -> Any:
    """The parameter or None. Unlike the attribute, this does not make DeepSpeed gather it."""
    return module._parameters.get(name)


def fake_tensor_types() -> tuple[type, ...]:
    """None if torch has moved the class, which `check_fusion` reports."""
    try:
        return (fusion.FakeTensor,)
    except MissingFromTorch:
        return ()


ORDINARY_TENSORS = (nn.Parameter, Tensor, *fake_tensor_types())
"""`torch.func` puts tensors in the parameters' places, and `torch.export` fake ones."""


def check_fusion() -> None:
    """Raises MissingFromTorch if a fused block could not tell which of its parts it may skip."""
    fusion.check()
    routing.check()
    module = nn.Module()
    has_hooks(module)
    children_of(module)


def is_dynamo_running() -> bool:
    """Whether the caller is Dynamo's own Python code, at work on a frame."""
    try:
        return torch._guards.CompileContext.try_get() is not None
    except AttributeError:
        return True


def keep_exported_path(module: nn.Module) -> None:
    """Strict export names a module's children by the way in which it last reached the module: here, by a weakref."""
    if torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
        torch._dynamo.comptime.comptime(_use_first_path)


def _use_first_path(context: Any) -> None:
    with suppress(AttributeError):
        module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        module.set_nn_module_stack_source(module.source)


def never_compiled(code: CodeType) -> CodeType:
    """Has Dynamo, when eager code calls this code, compile its callees in its place."""
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(code, strategy)
    return code


def script_only_method(function: Callable[..., Any]) -> MethodType:
    """In a module's `__dict__`, has `torch.jit.script` compile the function as one of that module's methods."""
    return MethodType(_Exported(function), object)


class _Exported:
    """A function with the mark of `torch.jit.export` only while a script is made. A trace would compile it too."""

    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"leanops.convert: {self.__wrapped__.__name__} is a method for TorchScript alone")

    def __getattr__(self, name: str) -> Any:
        if name == "_torchscript_modifier" and not getattr(torch.jit._script, "_TOPLEVEL", False):
            return torch._jit_internal.FunctionModifiers.EXPORT
        if name not in ("__name__", "__globals__", "__code__", "__closure__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class ModuleWithEntries(nn.Module):
    """Has entries in its state dict that are neither parameters nor buffers."""

    def _entries(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _entry_setters(self) -> dict[str, Callable[[Tensor], None]]:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: entry for name, entry in self._entries().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name, set_entry in self._entry_setters().items():
            if prefix + name in state_dict:
                set_entry(state_dict.pop(prefix + name))
            else:
                missing_keys.append(prefix + name)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def is_parameter_table(module: nn.Module, value: object) -> bool:
    """Whether the value is the dict in which the module keeps its parameters."""
    return value is module._parameters
