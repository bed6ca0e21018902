"""The private parts of `torch.nn.Module`. Dynamo traces these functions, so they spell their names out."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from leanops._torch import MissingFromTorch, fusion, routing


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    try:
        return not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in module.__dict__
            or has_global_hooks()
        )
    except AttributeError as error:
        raise fusion.missing(f"such hook table ({error})") from error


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
    is_unhooked(module)
    children_of(module)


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
