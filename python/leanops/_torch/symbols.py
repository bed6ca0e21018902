"""Which numbers of a captured call become symbols, so that one graph serves when they change."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from leanops._torch import capturing
from leanops._torch.graphs import leanops_name
from leanops._torch.isolation import Overrides

_RATE = re.compile(r"(\.(p|\w*(drop|prob|rate|keep)\w*)|\.scaling\[.*\])$")
"""The ways to a float that may differ by layer or by call: a probability, or the scale of one of PEFT's adapters.

Other floats stay constants, since the patterns must know them.
"""
_TAKE_A_PROBABILITY = ("bernoulli", "bernoulli_", "dropout", "dropout_", "scaled_dot_product_attention")


class Symbols:
    """The choice for one capture of this call's arguments."""

    def __init__(self, arguments: Iterable[object], fixes_rates: bool) -> None:
        first = next((each for each in arguments if isinstance(each, Tensor)), None)
        self._batch = None if first is None or first.is_nested or not first.dim() else first.size(0)
        self._fixes_rates = fixes_rates
        self.has_rates = False
        """Whether a rate has become a symbol."""

    @contextmanager
    def chosen(self) -> Iterator[None]:
        """Surrounds the capture, inside the capture lock."""
        with Overrides() as overrides:
            for owner, name, override in (
                (capturing.Builder, "__call__", self._build),
                (capturing.utils, "run_node", _run_for_any_probability),
                (capturing.builder, "record_automatic_dynamic", self._record_sizes),
            ):
                if name in vars(owner):
                    overrides.set_for_thread(owner, name, functools.partial(override, vars(owner)[name]))
            yield

    def _build(self, build: Any, builder: Any, value: object) -> Any:
        if type(value) is not float:
            return build(builder, value)
        is_rate = value != 0 and not self._fixes_rates and _RATE.search(builder.source.name)
        with capturing.config.patch(specialize_float=not is_rate):  # A rate is a symbol once it has had two values.
            variable = build(builder, value).realize()
        self.has_rates |= isinstance(variable, capturing.SymbolVariable)
        return variable

    def _record_sizes(self, record: Any, tx: Any, name: str, tensor: Tensor) -> Any:
        """Batches of several lengths nearly always end with a smaller one, which would cost another capture."""
        seen = record(tx, name, tensor)
        varying = [size for size in seen.size[1:] if type(size) is not int] if type(seen.size) is tuple else []
        if not varying or tensor.size(0) != self._batch:
            return seen
        return dataclasses.replace(seen, size=(varying[0], *seen.size[1:]))


def _run_for_any_probability(run: Any, tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
    target: Any = node.target
    if (leanops_name(target) or getattr(target, "__name__", target)) in _TAKE_A_PROBABILITY:
        args, kwargs = tuple(map(_any_probability, args)), {key: _any_probability(x) for key, x in kwargs.items()}
    return run(tracer, node, args, kwargs, module)


def _any_probability(value: Any) -> Any:
    """An op would fix the symbol to its present value, although its result has one form for all between 0 and 1."""
    return 0.5 if isinstance(value, torch.SymFloat) and 0 < value < 1 else value
