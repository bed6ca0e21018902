"""DeepSpeed's ZeRO-3, whose hooks gather a module's weights for each pass through it, and free them afterwards.

A graph leaves out none of those hooks. DeepSpeed groups its all-gathers by the order in which they run, so a rank that
skipped some would hang one that ran the stock code. A layer is therefore one graph only if it is one of DeepSpeed's
leaf modules, which have no hooks inside.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS, Integration, Loader, Opaque, Result
from leanops._convert.integrations import linear_calls
from leanops._patches import home_of
from leanops._torch.modules import hooks_of

_HOOKS = "deepspeed.runtime.zero.parameter_offload"
_LINEAR = "deepspeed.runtime.zero.linear"
_PROFILING = "deepspeed.utils.nvtx"


def _linear(_function: object, x: Tensor, weight: Tensor, _bias: Tensor | None = None, /) -> Result:
    if weight.dim() != 2:
        raise NotImplementedError
    return Result((*x.shape[:-1], weight.shape[0]), linear_calls.dtype_of_gemm(x))


_PATCH = Opaque("ZeRO-3 linear function", _linear)


class Zero3(Integration):
    """DeepSpeed's patch of `F.linear` is an opaque call. So is a linear layer that runs it, or has those hooks."""

    def __init__(self) -> None:
        self._verdicts = weakref.WeakKeyDictionary[Callable[..., Any], bool]()

    def loader_of(self, module: Module) -> Loader | None:
        """For a module whose hooks are all ZeRO-3's."""
        hooks = hooks_of(module) if "ds_id" in vars(module) else ()
        is_known = hooks and all(map(self._is_its_hook, hooks)) and not methods.has_foreign_forward(module)
        return Loader(None) if is_known else None

    def opaque(self, callee: Any) -> Opaque | None:
        """The patch saves the parameter itself for backward, so that the gathered weight can be freed."""
        if inspect.isfunction(callee):
            return _PATCH if (home_of(callee), callee.__name__) == (_LINEAR, "zero3_linear_wrap") else None
        if not linear_calls.is_ordinary(callee):
            return None
        is_hooked = "ds_id" in vars(callee) and linear_calls.is_function_torchs()
        if not (is_hooked or self.opaque(F.linear)):
            return None
        return linear_calls.opaque_linear("ZeRO-3", callee, linear_calls.in_autocasts_dtype, is_row_wise=True)

    def whole_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        """Between uses, the parameter itself is empty."""
        return getattr(parameter, "ds_shape", None)

    def may_ask_if_compiling(self, module: str, function: str) -> bool:
        """Its table of parameters then gathers none that is missing, and the guards on their shapes refuse such."""
        return (module, function) == (_HOOKS, "__getitem__")

    def _is_its_hook(self, hook: Callable[..., Any]) -> bool:
        if not inspect.isfunction(hook):
            return False
        if hook not in self._verdicts:
            inner = inspect.unwrap(hook)
            if home_of(inner) == _PROFILING:
                inner = inspect.getclosurevars(inner).nonlocals.get("func")
            self._verdicts[hook] = home_of(inner) == _HOOKS
        return self._verdicts[hook]


INTEGRATIONS.append(Zero3())
