"""The typed steps that patterns put in a graph, and that `planning` gathers into plans.

A step's node has the step's class as its target and its fields as arguments. It is never called.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import nodes
from leanops._convert.patterns.ir.tensors import dtype_of, requires_grad
from leanops._plans import Dropout, FourBitWeights, HeadNorms, Masking, NormOptions, Sequences

_Self = TypeVar("_Self", bound="Step")


class Effects(NamedTuple):
    """What a step's op does besides giving a value."""

    draws: bool
    """Whether it may take numbers from a generator."""
    writes: tuple[Node, ...]
    """The operands that it may overwrite."""
    saves: tuple[Node | None, ...]
    """The operands that it may keep for backward, themselves and not as copies."""
    saves_result: bool = False


class Step(ABC):
    """A subclass is a frozen dataclass, and cannot be made until it declares its effects."""

    @abstractmethod
    def effects(self) -> Effects: ...

    @classmethod
    def at(cls: type[_Self], node: object) -> _Self | None:
        """The node's step, if it is of this class."""
        if isinstance(node, Node) and isinstance(node.target, type) and issubclass(node.target, cls):
            return node.target(*node.args)
        return None

    @classmethod
    def all_in(cls: type[_Self], graph: Graph) -> Iterator[tuple[Node, _Self]]:
        """The graph's steps of this class with their nodes, as they are when their turn comes."""
        for node in nodes.surviving(graph, cls.at):
            if step := cls.at(node):
                yield node, step

    def insert(self, before: Node, like: Any) -> Node:
        """Adds a node for the step, whose result is `like` that of a node, or like a tensor."""
        return nodes.call(before, type(self), *vars(self).values(), like=like)

    def replace(self, old: Node) -> Node:
        """Has the step compute the value of `old`, in its place."""
        return nodes.rewrite(old, type(self), *vars(self).values())

    def update(self: Any, node: Node, **fields: Any) -> None:
        """Changes some fields of the step, in its node."""
        node.args = tuple(vars(replace(self, **fields)).values())


STAGES = ("weight", "bias", "activation", "dropout", "residual")
"""The stages of a `LinearEpilogue`, in the order that they run."""


@dataclass(frozen=True)
class LinearEpilogue(Step):
    """`residual + dropout(activation(x @ weight.T + bias))`, with any of the stages. `dtype` is the GEMM's."""

    x: Node
    weight: Node | None = None
    bias: Node | None = None
    activation: str | None = None
    dropout: Dropout | None = None
    residual: Node | None = None
    dtype: torch.dtype | None = None

    @property
    def stages(self) -> tuple[str, ...]:
        """The names of the stages that it has."""
        return tuple(stage for stage in STAGES if getattr(self, stage) is not None)

    @property
    def own_dtype(self) -> torch.dtype:
        """The dtype of the op's result if it has no residual. The stock code's may be wider."""
        return self.dtype or dtype_of(self.x)

    def effects(self) -> Effects:
        ends_in_relu = self.activation == "relu" and self.stages[-1] == "activation"
        needs_input = self.activation and not (ends_in_relu and (self.weight or not self.bias))
        is_in_gemm = self.weight and self.bias and dtype_of(self.bias) in (self.dtype, dtype_of(self.weight))
        of_epilogue = (None if self.weight else self.x, None if is_in_gemm else self.bias) if needs_input else ()
        of_gemm = _saved_by_gemm(self.x, (self.weight,), self.dtype) if self.weight else ()
        return Effects(draws=bool(self.dropout), writes=(), saves=of_gemm + of_epilogue, saves_result=ends_in_relu)


@dataclass(frozen=True)
class JoinedLinear(Step):
    """One GEMM for x times each of the weights, plus its bias, side by side."""

    x: Node
    weights: tuple[Node, ...]
    biases: tuple[Node | None, ...]
    dtype: torch.dtype

    def effects(self) -> Effects:
        return Effects(draws=False, writes=(), saves=_saved_by_gemm(self.x, self.weights, self.dtype))


@dataclass(frozen=True)
class Linear4Bit(Step):
    """A frozen layer's GEMM in `dtype`. Like bitsandbytes, it saves only the layer's own tensors."""

    x: Node
    weights: FourBitWeights
    dtype: torch.dtype

    def effects(self) -> Effects:
        return Effects(draws=False, writes=(), saves=())


@dataclass(frozen=True)
class Lora(Step):
    """`scale * dropout(x) @ down.T @ up.T`, added to `base` or else to `x @ weight.T + bias`. GEMMs are in `dtype`."""

    x: Node
    down: Node
    up: Node
    scale: float | Node
    dropout: Dropout | None
    dtype: torch.dtype
    weight: Node | None = None
    bias: Node | None = None
    base: Node | None = None

    def effects(self) -> Effects:
        weights = (self.down,) if self.weight is None else (self.down, self.weight)
        are_rounded = any(dtype_of(each) != self.dtype for each in (self.down, self.up))
        needs_up = not are_rounded and (requires_grad(self.x) or requires_grad(self.down))
        saves = (*_saved_by_gemm(self.x, weights, self.dtype), self.up if needs_up else None)
        return Effects(draws=bool(self.dropout), writes=(), saves=saves)


@dataclass(frozen=True)
class Norm(Step):
    """The arguments of `leanops.norm`, but for `out_dtype`, which is that of the node."""

    x: Node
    weight: Node | None
    bias: Node | None
    kind: str
    eps: float
    weight_offset: float

    def effects(self) -> Effects:
        return Effects(draws=False, writes=(), saves=(self.x, self.weight))


@dataclass(frozen=True)
class AddNorm(Step):
    """An epilogue and the norm after it. The node gives the norm, the sum and, if wanted, the norm for GEMMs."""

    x: Node
    bias: Node | None
    residual: Node | None
    dropout: Dropout | None
    norm: NormOptions
    wants_copy: bool = False

    def effects(self) -> Effects:
        return Effects(draws=bool(self.dropout), writes=(), saves=(self.norm.weight,), saves_result=True)


@dataclass(frozen=True)
class GatedActivation(Step):
    """`dropout(activation(gate) * up)`. If `up` is a bool, `gate` holds both, and `up` says if the gate is first."""

    gate: Node
    up: Node | bool
    activation: str
    dropout: Dropout | None = None

    @property
    def own_dtype(self) -> torch.dtype:
        """The dtype of the op's result. The stock code's may be wider."""
        return torch.promote_types(dtype_of(self.gate), dtype_of(self.gate if isinstance(self.up, bool) else self.up))

    def effects(self) -> Effects:
        saves = (self.gate,) if isinstance(self.up, bool) else (self.gate, self.up)
        return Effects(draws=bool(self.dropout), writes=(), saves=saves)


@dataclass(frozen=True)
class Rope(Step):
    """The arguments of `leanops.rotary`, and perhaps norms that come first. The node gives query and key."""

    query: Node
    key: Node
    cos: Node
    sin: Node
    interleaved: bool
    norms: HeadNorms | None = None
    is_apart: bool = False
    """Whether query and key need an autograd node each."""

    def effects(self) -> Effects:
        heads = (self.query, self.key) if self.norms or requires_grad(self.cos) or requires_grad(self.sin) else ()
        weights = self.norms[:2] if self.norms else ()
        return Effects(draws=False, writes=(), saves=(*heads, self.cos, self.sin, *weights))


@dataclass(frozen=True)
class Sdpa(Step):
    """Scaled dot-product attention. `padding` is a bool mask beside an additive `mask`."""

    query: Node
    key: Node
    value: Node
    mask: Node | None = None
    padding: Node | None = None
    dropout: Dropout | None = None
    is_causal: Any = False
    scale: float | None = None
    enable_gqa: Any = False
    masking: Masking = Masking()  # noqa: RUF009 (it is a tuple)
    sequences: Sequences | None = None

    def effects(self) -> Effects:
        saves = (self.query, self.key, self.value, self.mask, self.padding)
        return Effects(draws=bool(self.dropout), writes=(), saves=saves, saves_result=True)


@dataclass(frozen=True)
class FusedQkvSdpa(Step):
    """`Sdpa` on rows that hold query, key and value side by side. With `cos`, it applies RoPE first. It gives rows."""

    qkv: Node
    heads: int
    key_heads: int
    mask: Node | None
    padding: Node | None
    dropout: Dropout | None
    is_causal: Any
    scale: float | None
    masking: Masking
    cos: Node | None = None
    sin: Node | None = None
    interleaved: bool = False
    norms: HeadNorms | None = None
    sequences: Sequences | None = None

    def effects(self) -> Effects:
        saves = (self.qkv, self.mask, self.padding, self.cos, self.sin, *(self.norms[:2] if self.norms else ()))
        writes = (self.qkv,) if self.cos and not self.norms else ()
        return Effects(draws=bool(self.dropout), writes=writes, saves=saves, saves_result=True)


@dataclass(frozen=True)
class CrossEntropy(Step):
    """The arguments of `leanops.cross_entropy`."""

    logits: Node
    target: Node
    ignore_index: int
    reduction: str
    label_smoothing: float

    def effects(self) -> Effects:
        return Effects(draws=False, writes=(), saves=(self.target,))


def _saved_by_gemm(x: Node, weights: tuple[Node, ...], dtype: torch.dtype | None) -> tuple[Node, ...]:
    """Each factor serves the other's gradient, and one that must be cast is saved as that copy."""
    needed = ((x,) if any(map(requires_grad, weights)) else ()) + (weights if requires_grad(x) else ())
    return tuple(each for each in needed if dtype_of(each) == dtype)
