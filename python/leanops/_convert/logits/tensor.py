"""The tensor that stands for deferred logits.

It is deferred below autograd, so it has an ordinary place in the graph: hooks, autograd Functions and any later use of
it get their gradients as from any tensor. Only a loss goes straight to the source.
"""

import functools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional as F

from leanops._convert.dropout.losses import in_torchs_dtype, keywords_of
from leanops._convert.logits.deferred import Deferred, Source
from leanops._convert.logits.loss import loss_of
from leanops._ops.front import ops
from leanops._patches import is_native
from leanops._torch import MissingFromTorch, capture, capturing, fusion, lazy_tensors
from leanops._torch.dynamo import only_inlined

_NO_MEMORY = "leanops.convert: with lazy_logits=True, logits have no memory; pass logits.clone()"
_WATCHING = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_WRAPPERS = ("torch.distributed.", "colossalai.", "deepspeed.", "fairscale.", "lightning.", "lightning_fabric.")
"""These packages hook every output of a model, only to learn when backward begins."""
_SCALARS = {Tensor.__float__, Tensor.__int__, Tensor.__complex__, Tensor.__bool__}
"""`torch.tensor` calls them on a list's items, with `__torch_dispatch__` switched off."""
_KEEPING = {Tensor.detach, torch.detach, Tensor.clone, torch.clone, Tensor.data.__get__}
"""They could wait, but a program calls them to keep the values for later."""
_NEEDING_MEMORY = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage}
_NEEDING_MEMORY |= {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__dlpack__}
_NEEDING_MEMORY |= {Tensor.__array__, Tensor.share_memory_, Tensor.is_shared, Tensor.is_set_to, Tensor.apply_}


class LazyLogits(Tensor):
    """Logits that `convert(lazy_logits=True)` computes when they are first read."""

    deferred: Deferred

    def __new__(cls, deferred: Deferred, device: torch.device) -> "LazyLogits":
        template = deferred.template
        tensor: LazyLogits = lazy_tensors.make_wrapper(
            cls, template.shape, template.stride(), template.storage_offset(), dtype=template.dtype, device=device
        )
        with lazy_tensors.without_overrides():
            ops._forbid_memory.default(tensor, _NO_MEMORY)
        tensor.deferred = deferred
        return tensor

    @classmethod
    @only_inlined
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with lazy_tensors.without_overrides():
            if func not in _NEEDING_MEMORY and all(each in (cls, Tensor, nn.Parameter) for each in types):
                if func is F.cross_entropy and (loss := _torchs_loss(*args, **kwargs)) is not None:
                    return loss
                if func is ops.cross_entropy.default and (loss := _our_loss(*args, **kwargs)) is not None:
                    return loss
                if func is Tensor.retain_grad or (func is Tensor.register_hook and not _is_a_wrappers_hook()):
                    _check_has_gradient(args[0])
                elif func is torch.autograd.grad:
                    _with_each(_check_has_gradient, args[1])
                if func in _WATCHING:
                    args[0].deferred.family.is_watched = True
                elif func in _SCALARS:
                    return func(_value_of(args[0]))
                elif func == Tensor.data.__set__ and type(args[0]) is cls:
                    _value_of(args[0]).data = _value_of(args[1])
                # DDP clones every output, only to hook its gradient.
                elif func in _KEEPING and sys._getframe(1).f_globals is not vars(nn.parallel.distributed):
                    _with_each(_value_of, [*args, *kwargs.values()])
                return func(*args, **kwargs)
            args, kwargs = _with_each(_ordinary, args), {name: _with_each(_ordinary, x) for name, x in kwargs.items()}
        return func(*args, **kwargs)

    @classmethod
    @only_inlined
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with lazy_tensors.without_overrides():
            if args and type(first := args[0]) is cls and (result := first.deferred.then(op, args[1:], kwargs)):
                return cls(result, first.device)
            result = op(*_with_each(_value_of, args), **{name: _with_each(_value_of, x) for name, x in kwargs.items()})
            changes_shape = torch.Tag.inplace_view in op.tags and type(args[0]) is cls
            return lazy_tensors.follow_write(op, args, kwargs, result) if changes_shape else result


def result_of(context: Any, source: Source) -> LazyLogits:
    """The source's logits, for the `forward` of the autograd Function that makes them."""
    context.makes_lazy_logits = True
    return LazyLogits(Deferred.of(source), source.device)


def _with_each(function: Any, argument: Any) -> Any:
    is_list = type(argument) in (list, tuple)
    return type(argument)(_with_each(function, each) for each in argument) if is_list else function(argument)


def _value_of(argument: Any) -> Any:
    if type(argument) is not LazyLogits:
        return argument
    argument.deferred.family.compute()
    return argument.deferred.value


def _ordinary(argument: Any) -> Any:
    """An alias of the values, in autograd's graph."""
    return argument if _value_of(argument) is argument else torch.ops.aten.alias.default(argument)


def _check_has_gradient(argument: Any) -> None:
    if type(argument) is LazyLogits and argument.deferred.family.is_bypassed:
        raise RuntimeError(
            "leanops.convert: with lazy_logits=True, a loss has been computed without these logits, so they would "
            "miss its gradient. Read them before the loss is computed, or convert without lazy_logits"
        )


def _is_a_wrappers_hook() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame.f_back for frame in frames if frame.f_code is Tensor.register_hook.__code__)
    return any(each and str(each.f_globals.get("__name__")).startswith(_WRAPPERS) for each in callers)


def _may_be_bypassed(logits: Any) -> bool:
    """Whether only torch's own derivatives lie between lazy logits and their source. A Function may have any other."""
    if type(logits) is not LazyLogits or logits.deferred.family.source is None:
        return False
    node = logits.grad_fn
    while node is not None and not isinstance(node, FunctionCtx) and "::" not in node.name():
        node = node.next_functions[0][0]
    return getattr(node, "makes_lazy_logits", False)


def _torchs_loss(input: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _may_be_bypassed(input) or (options := keywords_of(*args, **kwargs)) is None:
        return None
    loss = loss_of(input.deferred, min(input.dim() - 1, 1), target, options)
    return None if loss is None else in_torchs_dtype(loss, input)


def _our_loss(logits: Any, target: Any, **kwargs: Any) -> Tensor | None:
    if not _may_be_bypassed(logits) or (options := keywords_of(**kwargs)) is None:
        return None
    return loss_of(logits.deferred, -1, target, options)


@functools.cache
def missing_from_torch() -> str | None:
    """Why this torch can have no lazy logits, if it cannot."""
    try:
        for feature in (lazy_tensors, capturing, fusion):
            feature.check()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    return None


def may_defer(*operands: Tensor) -> bool:
    """Whether logits that follow from these may be lazy: in an eager pass that autograd records, and nothing else."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled() or missing_from_torch():
        return False
    for each in operands:
        if type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided or each.is_nested:
            return False
        if not (each.is_cpu or each.is_cuda) or each.device != operands[0].device or each.is_inference():
            return False
    is_traced = fusion.is_transformed() or capture.has_forward_derivatives() or capture.is_tracing_dispatch()
    if is_traced or capture.has_foreign_function_mode() or not is_native(F, "cross_entropy"):
        return False
    # A CUDA graph's outputs get new values with each replay.
    is_captured = operands[0].is_cuda and torch.cuda.is_current_stream_capturing()
    return not is_captured and any(each.requires_grad for each in operands)
