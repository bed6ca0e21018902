"""What a function mode needs of torch's compiler. Its own decorators would import it, which takes seconds."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.overrides import BaseTorchFunctionMode

_Function = TypeVar("_Function", bound=Callable[..., object])


def run_while_tracing(function: _Function) -> _Function:
    """Dynamo calls the function once, with constant arguments, and leaves it out of the graph."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def only_inlined(function: _Function) -> _Function:
    """Dynamo still traces into the function, but compiles neither it nor its callees when eager code calls it.

    Without the mark the results are the same, after needless compilations.
    """
    with suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_traced_checkpoint(function: object) -> bool:
    """While Dynamo traces, whether a function mode has been handed a checkpoint. The body is its first argument."""
    ops = torch.ops.higher_order
    return function is ops.tag_activation_checkpoint or function is ops.wrap_activation_checkpoint


def show_to_modes(functions: Iterable[object]) -> None:
    """Has Dynamo hand these functions to a mode, as eager code does. It leaves out some, such as `torch.rand`."""
    with suppress(AttributeError):
        torch._dynamo.variables.torch.get_overridable_functions().update(functions)  # type: ignore[arg-type]


def allow_modes() -> None:
    """While Dynamo traces, lets a function mode be entered inside a checkpoint.

    Dynamo takes the first change to the stack of modes for a side effect, even one that is undone, and would break the
    graph for it there.
    """
    unchecked = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    if unchecked is not None:
        unchecked(_enter_a_mode)


def _enter_a_mode() -> None:
    with BaseTorchFunctionMode():
        pass


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module comes from `torch.compile`, or has had its own `compile` called."""
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
