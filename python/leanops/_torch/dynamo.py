"""Marks that torch's compiler reads. Its own decorators would import it, which takes seconds."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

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


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module comes from `torch.compile`, or has had its own `compile` called."""
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
