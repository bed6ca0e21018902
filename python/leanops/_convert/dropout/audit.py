"""Watches the first training pass of a sharded model, for what its code alone does not show.

That is a dropout whose input lacks the batch where `shard_batch` takes it to be, and a draw that routing has missed.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from leanops._convert import methods
from leanops._convert.capture.arguments import tensors_in
from leanops._convert.dropout import entrance, unconverted_rng
from leanops._convert.dropout.condition import NEVER
from leanops._convert.dropout.functions import ROUTED
from leanops._convert.dropout.mode import DropoutMode, unpatched
from leanops._convert.explanation import caller_among
from leanops._convert.state import has_rule, is_converted, replacement_of, state_of
from leanops._ops import OPS
from leanops._ops.front import ops
from leanops._torch.dynamo import is_compiled, only_inlined


class Audit:
    """Waits in the record of a model's outermost module, and leaves after one pass."""

    def __init__(self, batch_dims: set[int], reported: set[str]) -> None:
        self.batch_dims, self.reported = batch_dims, reported

    @contextmanager
    def watching(self, model: Any, inputs: object, scope: AbstractContextManager[object] | None) -> Iterator[None]:
        """Runs around `scope`, and so sees the calls that routing makes."""
        first = next((x for x in tensors_in(inputs) if x.dim() > 0 and not x.is_nested), None)
        sizes = (
            set()
            if first is None
            else {first.size(dim) for dim in self.batch_dims if -first.dim() <= dim < first.dim()}
        )
        watcher = _Watcher(model, sizes - {0})
        entrance.wrap_forward(model).audit = None
        try:
            # A compiled part would be compiled once more, for the mode.
            with nullcontext() if any(map(is_compiled, model.modules())) else watcher, scope or nullcontext():
                yield
        finally:
            cancel(model)
        names = {module: name for name, module in model.named_modules(prefix="model")}
        unconverted_rng.log_grouped(
            "distributed.shard_batch",
            (
                (logging.WARNING, f"{unconverted_rng.kind_of(module)} {problem}", names[module])
                for module, problem in watcher.problems
                if module is not None and module in names and unconverted_rng.kind_of(module) not in self.reported
            ),
        )


def arm(model: Module, batch_dims: set[int], reported: set[str]) -> None:
    """Audits the next training pass of a converted model. The batch is one of the `batch_dims` of its first input."""
    root = _outermost(model)
    if replacement_of(root) or isinstance(root, torch.jit.ScriptModule) or methods.fallback_reason(root, ["forward"]):
        return
    if type(root).forward is not Module.forward and any(map(is_converted, root.modules())):
        entrance.wrap_forward(root).audit = Audit(batch_dims, reported)


def cancel(model: Module) -> None:
    """Ends an audit, and takes the record away if the audit alone needed it."""
    root = _outermost(model)
    if (state := state_of(root)) is not None:
        state.audit = None
        if state.conditions == {"forward": NEVER} and state.capture is None and not has_rule(root):
            methods.detach(root)


def _outermost(model: Module) -> Module:
    return _outermost(model.module) if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


class _Watcher(TorchFunctionMode):
    def __init__(self, model: Module, batch_sizes: set[int]) -> None:
        super().__init__()
        self.problems: list[tuple[Module | None, str]] = []
        self._modules_by_id, self._batch_sizes = set(map(id, model.modules())), batch_sizes
        self._our_dropouts = {getattr(ops, op.name).default: op.name for op in OPS if op.drops_if}
        self._constants = WeakIdKeyDictionary(dict.fromkeys(model.buffers()))
        """The tensors, other than parameters, that do not depend on the model's inputs."""

    @only_inlined
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        func = unpatched(func)
        is_whole = func in self._our_dropouts and kwargs.get("global_size") is None
        before = _generator_states() if (func in ROUTED or is_whole) and not _is_from_mode() else None
        result = func(*args, **kwargs)
        if before is not None and before != _generator_states() and any(x.numel() > 1 for x in tensors_in(result)):
            if not is_whole:
                self._note(f"calls {func.__name__} where convert did not find it, {unconverted_rng.SHARDS_MAY_DIFFER}")
            elif not _places_itself(self._caller()):
                self._note(
                    f"calls leanops.{self._our_dropouts[func]} without global_size, {unconverted_rng.SHARDS_MAY_DIFFER}"
                )
        if kwargs.get("global_size") is not None and args and not self._has_batch(args[0], kwargs["global_size"]):
            self._note(
                f"drops from a tensor that seems not to have the batch along dim, {unconverted_rng.SHARDS_MAY_DIFFER}. "
                "Call shard_batch on that module too, with its own dim, or with count=1 if it sees no batch"
            )
        is_constant = all(map(self._is_constant, tensors_in((args, kwargs))))
        for x in tensors_in(args[0] if getattr(func, "__name__", "") == "__setitem__" else result):
            if is_constant:
                self._constants[x] = None
            else:
                self._constants.pop(x, None)
        return result

    def _is_constant(self, x: Tensor) -> bool:
        return isinstance(x, torch.nn.Parameter) or x in self._constants

    def _has_batch(self, x: Any, whole: list[int]) -> bool:
        """Heads or windows may be folded into the batch, so a multiple of its size can pass."""
        shape = x.shape if isinstance(x, Tensor) else x
        split = next((dim for dim, (part, size) in enumerate(zip(shape, whole, strict=False)) if part != size), None)
        if split is None or not self._batch_sizes or shape[split] in self._batch_sizes:
            return True
        if isinstance(x, Tensor) and self._is_constant(x):
            return False
        is_elsewhere = len(shape) == 3 and split < 2 and shape[1 - split] in self._batch_sizes
        return not is_elsewhere and any(shape[split] % size == 0 for size in self._batch_sizes)

    def _note(self, problem: str) -> None:
        self.problems.append((self._caller(), problem))

    def _caller(self) -> Module | None:
        return caller_among(self._modules_by_id, sys._getframe())


def _places_itself(module: Module | None) -> bool:
    """Whether the module gives our ops its own part of the batch, if it has one."""
    return module is not None and (hasattr(module, "_shard_count") or replacement_of(module) is not None)


def _is_from_mode() -> bool:
    """A mode that hands a call to torch has warned of it."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not DropoutMode.__torch_function__.__code__:
        frame = frame.f_back
    return frame is not None


def _generator_states() -> list[list[int]]:
    # While a CUDA graph is captured, its generator's state cannot be read.
    is_readable = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    on_gpu = [torch.cuda.get_rng_state()] if is_readable else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpu)]
