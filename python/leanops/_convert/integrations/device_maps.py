"""accelerate's `dispatch_model`, which wraps the `forward` of each module that has weights."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS, Integration, Wrapper
from leanops._patches import home_of

_HOME = "accelerate.hooks"
_INNER = "_old_forward"


class DeviceMaps(Integration):
    """Inside a block the arguments are on the right device already, so a graph can leave the wrappers out."""

    def wrapper_of(self, module: Module) -> Wrapper | None:
        """Not for a hook that loads offloaded weights, or that moves the output."""
        hook: Any = vars(module).get("_hf_hook")
        if not _is_wrapped(module) or (type(hook).__module__, type(hook).__name__) != (_HOME, "AlignDevicesHook"):
            return None
        if hook.offload or hook.io_same_device or hook.no_grad or not vars(hook).keys().isdisjoint(_METHODS):
            return None
        is_stock = all(home_of(getattr(type(hook), name)).startswith(("accelerate.", "torch.")) for name in _METHODS)
        return Wrapper(_INNER, _device(hook.execution_device)) if is_stock else None

    def unwrapped(self, module: Module) -> AbstractContextManager[object] | None:
        """With this, a model that was dispatched before `convert` ends up as one that was dispatched after."""
        return _unwrapped(module) if _is_wrapped(module) and methods.is_own_forward(module, _INNER) else None


_METHODS = ("pre_forward", "post_forward")
INTEGRATIONS.append(DeviceMaps())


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
