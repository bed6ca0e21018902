"""The private parts of `torch.utils.checkpoint`: which call a frame belongs to, and what backward will run again.

Where torch has changed them, these functions find nothing, and their callers take the course that is always right.
"""

import enum
import inspect
from collections.abc import Iterator
from types import CellType, FrameType, GeneratorType
from typing import Any

import torch.utils.checkpoint
from torch.autograd.function import Function, FunctionCtx

from leanops._torch import routing

_APPLY = getattr(Function.apply, "__code__", None)


def _holds(hooks: str, variable: str) -> bool:
    code = getattr(getattr(torch.utils.checkpoint, hooks, object).__init__, "__code__", None)
    return code is not None and variable in code.co_cellvars


# Knowing recomputation but not the forward pass would be worse than knowing neither.
_HOOKS_ARE_KNOWN = _holds("_checkpoint_hook", "frame") and _holds("_recomputation_hook", "target_frame_ref")


def replays_in(frame: FrameType) -> Iterator[tuple[object, str]]:
    """If the frame is one of torch's checkpoint, the object and attribute that hold the function to run again."""
    if frame.f_globals is not vars(torch.utils.checkpoint):
        return
    for local in frame.f_locals.values():
        if isinstance(local, GeneratorType) and local.gi_frame is not None:
            state = local.gi_frame.f_locals.get("new_frame")
            if hasattr(state, "recompute_fn"):
                yield state, "recompute_fn"
        elif isinstance(local, FunctionCtx) and hasattr(local, "run_function"):
            yield local, "run_function"


def is_foreign_function(frame: FrameType) -> bool:
    """Whether the frame runs an autograd Function other than torch's checkpoint. Backward may repeat that."""
    code = frame.f_code
    if _APPLY is not None:
        return code is _APPLY and frame.f_locals.get("cls") is not torch.utils.checkpoint.CheckpointFunction
    # Where `apply` is native it has no frame. A Function's `forward` is static, and a module's is not.
    is_static = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
    return is_static and frame.f_globals is not vars(torch.utils.checkpoint)


def saving_hook() -> object:
    """The function that autograd packs saved tensors with at present, if any. A non-reentrant checkpoint sets one."""
    hooks = routing.saving_hooks(False)
    return hooks and hooks[0]


def current_checkpoint() -> tuple[object, bool]:
    """The innermost non-reentrant checkpoint that is running, or None, and whether it is recomputing."""
    cells = _cells_of_hook()
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


class Saving(enum.IntEnum):
    """How a plan hands over what backward needs. `ops/plan/saving.h` explains each."""

    EACH = 0
    NOTHING = 1
    AS_ONE = 2
    AS_ONE_LAST = 3


def present_saving() -> Saving:
    """What suits the innermost checkpoint, if there is one."""
    cells = _cells_of_hook()
    if "target_frame_ref" not in cells:
        return Saving.NOTHING if "frame" in cells else Saving.EACH
    frame: Any = cells["target_frame_ref"].cell_contents()
    try:
        is_last = frame.early_stop and frame.recomp_counter[cells["gid"].cell_contents] + 1 == len(frame.weak_holders)
    except (AttributeError, KeyError):
        is_last = False
    return Saving.AS_ONE_LAST if is_last else Saving.AS_ONE


def _cells_of_hook() -> dict[str, CellType]:
    """The closure of a checkpoint's hook. Any other hook gives none."""
    hook = saving_hook()
    if not (hook and inspect.isfunction(hook) and _HOOKS_ARE_KNOWN):
        return {}
    hook = inspect.unwrap(hook) if hasattr(hook, "__wrapped__") else hook
    if hook.__module__ != torch.utils.checkpoint.__name__:
        return {}
    return dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
