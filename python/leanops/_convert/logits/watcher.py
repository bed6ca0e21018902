"""Follows the calls that make logits in a module's own code: a GEMM by an embedding table, and a soft cap."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert.logits.head import lazy_linear
from leanops._convert.logits.soft_cap import Capped

_ORDINARY = (Tensor, torch.nn.Parameter)
_MATMULS = {torch.matmul, Tensor.matmul, Tensor.__matmul__}
_TANHS = {torch.tanh, Tensor.tanh}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
WATCHED = {F.linear, *_MATMULS, *_TANHS, *_PRODUCTS}


class LogitsWatcher:
    """Lives for one call of a routed method. A GEMM by one of the `tables` is lazy."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._tables = [each for each in tables if type(each) in _ORDINARY]
        self._bounded: Tensor | None = None
        self.capped: Capped | None = None
        """The latest logits that came from a soft cap."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls one of the `WATCHED` functions."""
        if (logits := self._lazy(func, args, kwargs)) is not None:
            return logits
        result = func(*args, **kwargs)
        if kwargs or type(result) is not Tensor or not result.requires_grad:
            return result
        if func in _TANHS:
            self._bounded = result
        elif func in _PRODUCTS and (bounded := self._bounded) is not None and args[0] is bounded and _is_cap(args[1]):
            self.capped = Capped(result, bounded, float(args[1]))
        return result

    def _lazy(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if len(args) < 2 or type(weight := args[1]) not in _ORDINARY:
            return None
        if func is F.linear and any(weight is table for table in self._tables):
            return lazy_linear(*args, **kwargs)
        if func in _MATMULS and not kwargs and any(_is_transpose_of(weight, table) for table in self._tables):
            return lazy_linear(args[0], weight.T)
        return None


def _is_transpose_of(matrix: Tensor, table: Tensor) -> bool:
    return matrix.dim() == 2 and matrix.shape == table.shape[::-1] and matrix.T.is_set_to(table)


def _is_cap(factor: Any) -> bool:
    return type(factor) in (int, float) and bool(0 < factor < math.inf)
