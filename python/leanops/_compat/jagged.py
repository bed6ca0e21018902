"""Runs an op on a jagged nested tensor as the same op on its packed `values()`, whose mask it therefore gets."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.leanops


def register(library: torch.library.Library) -> None:
    """Adds a kernel for nested tensors to each op that takes them."""
    kernels = {
        "dropout": _dropout,
        "dropout_": _dropout_,
        "bias_add": _bias_add,
        "bias_dropout_add": _bias_dropout_add,
        "bias_dropout_add_norm": _bias_dropout_add_norm,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CompositeImplicitAutogradNestedTensor")


def _refuse(op: str, options: dict[str, Any], *names: str) -> None:
    for name in names:
        if options.get(name):
            raise ValueError(f"leanops.{op}: a nested x has no {name}, but got {options[name]}")


def _values(x: Any) -> Tensor:
    # In inference mode, `values()` fails on a tensor that was made outside it.
    values: Tensor = x._values if torch.is_inference_mode_enabled() else x.values()
    return values


class _Call:
    """One call's jagged x: translates arguments to the packed values, and results back."""

    def __init__(self, op: str, x: Any, *others: object, **options: object) -> None:
        self._prefix, self._x = f"leanops.{op}:", x
        if any(isinstance(other, Tensor) and other.is_nested for other in (*others, *options.values())):
            raise TypeError(f"{self._prefix} only x and the residual may be nested tensors, but another argument is")
        if x.layout != torch.jagged:
            raise TypeError(f"{self._prefix} with nested tensors, x must be jagged, but its layout is {x.layout}")
        if x.lengths() is not None:
            raise ValueError(f"{self._prefix} x must have no holes, but it has lengths; call x.contiguous()")
        _refuse(op, options, "global_size", "global_offset")
        self.values = _values(x)

    def dim(self, name: str, dim: int) -> int:
        """The dimension of `values` that is x's `dim`."""
        rank = self._x.dim()
        if not -rank <= dim < rank or dim % rank in (0, self._x._ragged_idx):
            raise ValueError(
                f"{self._prefix} {name} must be a regular dimension of the jagged x {list(self._x.shape)}, "
                f"neither the batch nor the ragged one, but got {dim}"
            )
        return int(dim % rank - 1)

    def residual(self, residual: Tensor | None) -> Tensor | None:
        if residual is None:
            return None
        if residual.layout != torch.jagged or residual.shape != self._x.shape:
            raise ValueError(
                f"{self._prefix} residual must be jagged with x's own offsets, as in {list(self._x.shape)}, but got "
                f"{'another nested tensor' if residual.is_nested else list(residual.shape)}"
            )
        return _values(residual)

    def result(self, values: Tensor) -> Tensor:
        # torch.nested.nested_tensor_from_jagged refuses to be traced. This import is slow, and x has paid for it.
        from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

        x = self._x
        result: Tensor = nested_view_from_values_offsets_lengths(
            values, x.offsets(), None, x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
        )
        return result


def _dropped_strided(op: str, x: Tensor, *args: object, **options: object) -> Tensor:
    """torch's dropout also takes the older, strided layout, and `nn.Dropout` must be able to replace it."""
    _refuse(op, options, "shared_dims", "global_size", "global_offset")
    parts = x.unbind()
    packed = torch.cat([part.flatten() for part in parts])
    dropped = _ops.dropout.default(packed, *args, **options)
    if dropped is packed:
        return x
    pieces = dropped.split([part.numel() for part in parts])
    return torch.nested.as_nested_tensor([piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)])


def _dropped(op: str, x: Tensor, *args: object, **options: Any) -> Tensor:
    if x.is_nested and x.layout == torch.strided:
        return _dropped_strided(op, x, *args, **options)
    call = _Call(op, x, **options)
    options["shared_dims"] = [call.dim("each of shared_dims", dim) for dim in options.get("shared_dims", ())]
    values = _ops.dropout.default(call.values, *args, **options)
    return x if values is call.values else call.result(values)


def _dropout(x: Tensor, *args: object, **options: object) -> Tensor:
    return _dropped("dropout", x, *args, **options)


def _dropout_(x: Tensor, *args: object, **options: object) -> Tensor:
    # Autograd cannot follow a write to a nested tensor whose `values()` it has recorded.
    source = x.clone() if x.requires_grad else x
    y = _dropped("dropout_", source, *args, **options)
    return x if y is source else x.copy_(y)


def _bias_add(x: Tensor, bias: Tensor, dim: int = -1, **options: object) -> Tensor:
    call = _Call("bias_add", x, bias)
    return call.result(_ops.bias_add.default(call.values, bias, call.dim("dim", dim), **options))


def _bias_dropout_add(
    x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *args: object, **options: object
) -> Tensor:
    call = _Call("bias_dropout_add", x, bias, **options)
    if bias is not None:
        call.dim("the bias's dim", -1)
    return call.result(_ops.bias_dropout_add.default(call.values, bias, call.residual(residual), *args, **options))


def _bias_dropout_add_norm(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, *args: object, **options: object
) -> tuple[Tensor, Tensor]:
    call = _Call("bias_dropout_add_norm", x, bias, *args, **options)
    call.dim("the norm's dim", -1)
    normed, total = _ops.bias_dropout_add_norm.default(call.values, bias, call.residual(residual), *args, **options)
    return call.result(normed), call.result(total)
