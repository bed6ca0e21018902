"""Which numbers of a captured call become symbols, so that one graph serves when they change."""

import dataclasses
import re
from collections.abc import Iterator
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


@contextmanager
def choosing_symbols(batch: int | None) -> Iterator[None]:
    """Surrounds a capture, inside the capture lock. `batch` is the first size of the call's first tensor."""
    build, run = capturing.Builder.__call__, capturing.utils.run_node
    record = capturing.builder.record_automatic_dynamic

    def building(builder: Any, value: object) -> Any:
        if type(value) is not float or value == 0 or not _RATE.search(builder.source.name):
            return build(builder, value)
        with capturing.config.patch(specialize_float=False):  # It is a symbol once it has had two values.
            return build(builder, value).realize()

    def running(tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
        name = leanops_name(node.target) or getattr(node.target, "__name__", node.target)
        if name in _TAKE_A_PROBABILITY:
            args, kwargs = tuple(map(_any_probability, args)), {key: _any_probability(x) for key, x in kwargs.items()}
        return run(tracer, node, args, kwargs, module)

    def recording(tx: Any, name: str, tensor: Tensor) -> Any:
        """Batches of several lengths nearly always end with a smaller one, which would cost another capture."""
        seen = record(tx, name, tensor)
        varying = [size for size in seen.size[1:] if type(size) is not int] if type(seen.size) is tuple else []
        if not varying or tensor.size(0) != batch:
            return seen
        return dataclasses.replace(seen, size=(varying[0], *seen.size[1:]))

    with Overrides() as overrides:
        overrides.set_for_thread(capturing.Builder, "__call__", building)
        overrides.set_for_thread(capturing.utils, "run_node", running)
        overrides.set_for_thread(capturing.builder, "record_automatic_dynamic", recording)
        yield


def _any_probability(value: Any) -> Any:
    """An op would fix the symbol to its present value, although its result has one form for all between 0 and 1."""
    return 0.5 if isinstance(value, torch.SymFloat) and value > 0 and value < 1 else value
