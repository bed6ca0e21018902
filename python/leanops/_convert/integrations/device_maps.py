"""accelerate's `dispatch_model`, which wraps the `forward` of each module that has weights."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS, Integration, Loader, Opaque, Wrapper
from leanops._convert.integrations import linear_calls
from leanops._patches import home_of
from leanops._torch.modules import has_hooks

_HOME = "accelerate.hooks"
_INNER = "_old_forward"


class DeviceMaps(Integration):
    """Inside a block the arguments are on the right device already, so a graph can leave the wrappers out."""

    def wrapper_of(self, module: Module) -> Wrapper | None:
        """Not for a hook that loads offloaded weights."""
        hook = _aligning_hook(module)
        return Wrapper(_INNER, _device(hook.execution_device)) if hook and not hook.offload else None

    def loader_of(self, module: Module) -> Loader | None:
        """For a hook that loads offloaded weights."""
        hook = _aligning_hook(module)
        is_known = hook and hook.offload and not has_hooks(module) and methods.is_own_forward(module, _INNER)
        return Loader(_device(hook.execution_device)) if is_known else None

    def opaque(self, callee: Any) -> Opaque | None:
        """For torch's linear layer with an offloaded weight."""
        if not (linear_calls.is_ordinary(callee) and self.loader_of(callee) and linear_calls.is_function_torchs()):
            return None
        return linear_calls.opaque_linear("offloaded", callee, linear_calls.in_autocasts_dtype, is_row_wise=True)

    def unwrapped(self, module: Module) -> AbstractContextManager[object] | None:
        """With this, a model that was dispatched before `convert` ends up as one that was dispatched after."""
        return _unwrapped(module) if _is_wrapped(module) and methods.is_own_forward(module, _INNER) else None


_METHODS = ("pre_forward", "post_forward")
INTEGRATIONS.append(DeviceMaps())


def _aligning_hook(module: Module) -> Any:
    """The hook that the module's wrapper runs, if that does no more than to move arguments and weights."""
    hook: Any = vars(module).get("_hf_hook")
    if not _is_wrapped(module) or (type(hook).__module__, type(hook).__name__) != (_HOME, "AlignDevicesHook"):
        return None
    if hook.io_same_device or hook.no_grad or not vars(hook).keys().isdisjoint(_METHODS):
        return None
    is_stock = all(home_of(getattr(type(hook), name)).startswith(("accelerate.", "torch.")) for name in _METHODS)
    return hook if is_stock else None


def _is_wrapped(module: Module) -> bool:
    forward = vars(module).get("forward")
    if type(forward) is not functools.partial or home_of(forward.func) != _HOME:
        return False
    return len(forward.args) == 1 and forward.args[0] is module and _INNER in vars(module)


def _device(given: Any) -> torch.device | None:
    """As a tensor would have it. A number means a GPU."""
    if given is None:
        return None
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    is_present_gpu = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_present_gpu else device


@contextmanager
def _unwrapped(module: Module) -> Iterator[None]:
    attributes = vars(module)
    wrapper = attributes.pop("forward")
    if methods.is_ours(attributes[_INNER]):
        attributes["forward"] = attributes[_INNER]
    try:
        yield
    finally:
        attributes[_INNER], attributes["forward"] = module.forward, wrapper
