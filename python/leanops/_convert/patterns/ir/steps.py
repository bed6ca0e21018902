"""The nodes that patterns put in a graph. Each stands for work that `lowering` gives to an op, and is never called.

Their other arguments are keywords, so that a later pattern can add a stage.
"""

from typing import Any, NamedTuple

from torch import Tensor


class Drop(NamedTuple):
    """The arguments of a dropout, in the order that the private ops take them."""

    p: float
    key: Any = None
    global_size: Any = None
    global_offset: Any = None


class HeadNorms(NamedTuple):
    """The RMS norms of each head of query and key, in the order that the private ops take them."""

    query_weight: Any
    key_weight: Any
    eps: float
    weight_offset: float


STAGES = ("weight", "bias", "activation", "drop", "residual")
"""Those of `chain`, in the order that they run."""


def chain(x: Tensor, **stages: object) -> None:
    """`residual + drop(activation(x @ weight.T + bias))`, with any of the stages. `dtype` is the product's."""


def normalise(x: Tensor, **options: object) -> None:
    """The arguments of `leanops.norm`, but for `out_dtype`, which is that of the node."""


def attend(query: Tensor, key: Tensor, value: Tensor, **options: object) -> None:
    """Attention with `mask`, `padding`, `drop`, `is_causal`, `scale` and `enable_gqa`."""


def attend_packed(packed: Tensor, **options: object) -> None:
    """The same with `heads` and `key_heads`, on rows that hold query, key and value side by side. It gives rows too.

    `rotation` is empty, or the `cos`, `sin` and `interleaved` by which query and key are turned first, and then any
    `HeadNorms`.
    """


def project(x: Tensor, **options: object) -> None:
    """x times each of the `weights`, plus its entry in `biases`, side by side. `dtype` is the product's."""


def gate(gate: Tensor, up: Tensor | bool, **options: object) -> None:
    """`drop(activation(gate) * up)`. If `up` is a bool, the tensor holds both, and `up` says if the gate is first."""


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **options: object) -> None:
    """The arguments of `leanops.rotary`, and perhaps `norms` that come first."""


def adapt(x: Tensor, **options: object) -> None:
    """`scale * drop(x) @ down.T @ up.T`, added to `base` or to x's product with `weight` and `bias`, in `dtype`."""


def lose(logits: Tensor, target: Tensor, **options: object) -> None:
    """The arguments of `leanops.cross_entropy`."""
