"""Describes a plan to the library: a list of steps that runs as one autograd node. `ops/plan/steps.h` has the steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from leanops._loader import load
from leanops._torch.checkpoints import present_saving

load()

Runner = Callable[[Sequence[Any], Sequence[int]], list[torch.Tensor]]
"""Takes the values of a plan's tensors and of its numbers, and returns its results."""

_NO_SLOT = -1
_DRAW_NOTHING = ("reshape", "permute", "cast", "norm")
"""Each has one result."""


@dataclass(frozen=True)
class Slot:
    """The result of a step."""

    number: int


@dataclass(frozen=True)
class _Rate:
    """A probability or a scale that is one of the call's numbers."""

    index: int


class Dropout(NamedTuple):
    """The arguments of a dropout. Without a key, the step draws its own."""

    p: float = 0.0
    key: Any = None
    global_size: Any = None
    global_offset: Any = None
    rows: Any = None
    """For packed rows, which row of the padded batch each one is."""


class FourBitWeights(NamedTuple):
    """A frozen layer's weight, as `ops/dequantize/format.h` has it, and its bias."""

    packed: Any
    levels: Any
    scales: Any
    scale_levels: Any
    group_scales: Any
    scale_offset: Any
    bias: Any
    out_features: int
    in_features: int
    block_size: int


class Masking(NamedTuple):
    """How attention's masks act on its scores. By default they act as in torch's function."""

    fill: float | None = None
    """The finite score of a key that the bool mask hides, as by `masked_fill`."""
    is_decomposed: bool = False
    """Whether the stock code writes attention out, so that its bias is not cast, and a row of -inf gives NaN."""


class HeadNorms(NamedTuple):
    """The RMS norms of each head of query and key."""

    query_weight: Any = None
    key_weight: Any = None
    eps: float = 0.0
    weight_offset: float = 0.0


class Rotation(NamedTuple):
    """RoPE's arguments, and any norms that come first."""

    cos: Any = None
    sin: Any = None
    interleaved: bool = False
    norms: HeadNorms | None = None


class NormOptions(NamedTuple):
    """The arguments of `leanops.norm`, after x."""

    weight: Any
    bias: Any
    kind: str
    eps: float
    weight_offset: float
    dtype: torch.dtype


class Sequences(NamedTuple):
    """Where the sequences lie in operands that are one packed row. Offsets and starts are int32.

    Sequence b has the rows from `offsets[b]` to `offsets[b + 1]`, which stand at the positions from `starts[b]` on in
    a padded batch. Masks, `is_causal` and dropout keep that batch's coordinates: `[sequences, heads, max_q, max_k]`.
    """

    query_offsets: Any = None
    key_offsets: Any = None
    query_starts: Any = None
    key_starts: Any = None
    max_q: Any = 0
    max_k: Any = 0


class AttentionOptions(NamedTuple):
    """The arguments of attention, after its operands. `padding` is a bool mask beside an additive `mask`."""

    mask: Any = None
    padding: Any = None
    dropout: Dropout | None = None
    is_causal: Any = False
    scale: float | None = None
    masking: Masking = Masking()
    sequences: Sequences | None = None


class Plan:
    """Each method adds a step. An operand is a `Slot`, None, or what stands for one of the call's tensors.

    That is a tensor for a plan that is `run` at once, and a graph's node for one that is built to be called later. A
    size, a probability or an adapter's scale may be such a node too.
    """

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._slots: dict[int, int] = {}
        self._are_inputs: list[bool] = []
        self._steps: list[tuple[Any, ...]] = []
        self._counts: list[Any] = []
        self._rates: list[Any] = []

    @property
    def numbers(self) -> list[Any]:
        """What stands for each of the call's sizes, and then for each of its rates."""
        return self._counts + self._rates

    def build(self, *results: Slot) -> Runner:
        """Returns the function that takes the values of `tensors` and `numbers`."""
        make = _runner_for_any_rates if self._rates else _runner
        return make(tuple(self._are_inputs), tuple(self._steps), tuple(each.number for each in results))

    def run(self, *results: Slot) -> list[torch.Tensor]:
        """Runs the steps on the tensors that they were given."""
        return self.build(*results)(self.tensors, self.numbers)

    def linear(
        self,
        x: Any,
        weights: Sequence[Any],
        biases: Sequence[Any],
        residual: Any = None,
        activation: str | None = None,
        dropout: Dropout | None = None,
    ) -> Slot:
        """`leanops.linear`, for each of the weights side by side."""
        operands = *self._in(x), self._in(*weights), self._in(*biases), *self._in(residual)
        return self._add("linear", *operands, activation or "none", *self._dropout(dropout))[0]

    def linear_4bit(self, x: Any, weights: FourBitWeights) -> Slot:
        """Those of one input become neighbours, so that their adapters can too. The weights must be inputs."""
        (y,) = self._add("linear_4bit", *self._in(x, *weights[:-3]), *weights[-3:])
        siblings = [place for place, step in enumerate(self._steps[:-1]) if step[:2] == self._steps[-1][:2]]
        if siblings:
            self._steps.insert(siblings[-1] + 1, self._steps.pop())
        return y

    def bias_dropout_add(
        self, x: Any, bias: Any, residual: Any, activation: str | None = None, dropout: Dropout | None = None
    ) -> Slot:
        """`leanops.bias_dropout_add`."""
        fields = *self._in(x, bias, residual), activation or "none", *self._dropout(dropout)
        return self._add("bias_dropout_add", *fields)[0]

    def lora(
        self,
        x: Any,
        down: Any,
        up: Any,
        scale: Any,
        dropout: Dropout | None = None,
        *,
        weight: Any = None,
        bias: Any = None,
        base: Any = None,
    ) -> Slot:
        """`leanops.lora_linear`, or with a `base` in place of the weight, the adapter's term added to that."""
        (y,) = self._add("lora", *self._in(x, weight, bias, base, down, up), self._rate(scale), *self._dropout(dropout))
        self._move_beside_sibling({each.number for each in (weight, bias, base, down, up) if type(each) is Slot})
        return y

    def norm(self, x: Any, norm: NormOptions) -> Slot:
        """`leanops.norm`."""
        return self._add("norm", *self._in(x), *self._norm(norm))[0]

    def add_norm(
        self, x: Any, bias: Any, residual: Any, dropout: Dropout | None, norm: NormOptions, wants_copy: bool = False
    ) -> tuple[Slot, ...]:
        """`leanops.bias_dropout_add_norm`. With `wants_copy`, a third result is the first as a GEMM will read it."""
        fields = *self._in(x, bias, residual), *self._dropout(dropout), *self._norm(norm)
        return self._add("add_norm", *fields, results=2 + wants_copy, unwanted=not wants_copy)

    def gate(self, gate: Any, up: Any, activation: str, dropout: Dropout | None = None) -> Slot:
        """`leanops.gated`. If `up` is a bool, `gate` holds both, and `up` says whether the gate is first."""
        operands = (*self._in(gate, None), up) if isinstance(up, bool) else (*self._in(gate, up), True)
        return self._add("gate", *operands, activation, *self._dropout(dropout))[0]

    def rope(self, query: Any, key: Any, rotation: Rotation) -> tuple[Slot, ...]:
        """`leanops.rotary`."""
        return self._add("rope", *self._in(query, key), *self._rotation(rotation), results=2)

    def attention(self, query: Any, key: Any, value: Any, options: AttentionOptions, enable_gqa: Any = False) -> Slot:
        """`leanops.scaled_dot_product_attention`, which mostly stays on the flash kernels without dropout too."""
        operands = *self._in(query, key, value), *self._sizes([enable_gqa])
        return self._add("attention", *operands, *self._attention(options))[0]

    def fused_qkv_attention(
        self, qkv: Any, heads: int, key_heads: int, rotation: Rotation, options: AttentionOptions
    ) -> Slot:
        """Attention on batch-first rows of query, key and value. RoPE may write over those."""
        fields = *self._in(qkv), heads, key_heads, True, *self._rotation(rotation), *self._attention(options)
        return self._add("fused_qkv_attention", *fields)[0]

    def cast(self, x: Any, dtype: torch.dtype) -> Slot:
        """A copy of x in this dtype."""
        return self._add("cast", *self._in(x), dtype)[0]

    def take_rows(self, x: Any, rows: Any, inverse: Any, checks_gradient: bool) -> Slot:
        """Packs or unpacks a batch's real rows."""
        return self._add("take_rows", *self._in(x, rows, inverse), checks_gradient)[0]

    def reshape(self, x: Any, sizes: Sequence[Any]) -> Slot:
        """Only other steps may read the result."""
        return self._add("reshape", *self._in(x), self._sizes(sizes))[0]

    def permute(self, x: Any, dims: Sequence[int]) -> Slot:
        """Only other steps may read the result."""
        return self._add("permute", *self._in(x), tuple(dims))[0]

    def _add(self, name: str, *fields: Any, results: int = 1, unwanted: int = 0) -> tuple[Slot, ...]:
        slots = range(len(self._are_inputs), len(self._are_inputs) + results)
        self._are_inputs += [False] * results
        self._steps.append((name, *fields, *slots, *[_NO_SLOT] * unwanted))
        return tuple(map(Slot, slots))

    def _move_beside_sibling(self, read: set[int]) -> None:
        """Adapters of one input share launches if they are neighbours. The last passes steps that it does not read."""
        adapter = self._steps[-1]
        for place in reversed(range(1, len(self._steps))):
            earlier = self._steps[place - 1]
            if earlier[:2] == adapter[:2]:
                return self._steps.insert(place, self._steps.pop())
            if earlier[0] not in _DRAW_NOTHING or earlier[-1] in (adapter[1], *read):
                break
        return None

    def _in(self, *operands: Any) -> tuple[int, ...]:
        for each in operands:
            if each is not None and type(each) is not Slot and id(each) not in self._slots:
                self._slots[id(each)] = len(self._are_inputs)
                self._are_inputs.append(True)
                self.tensors.append(each)
        return tuple(
            _NO_SLOT if each is None else each.number if type(each) is Slot else self._slots[id(each)]
            for each in operands
        )

    def _sizes(self, sizes: Sequence[Any] | None) -> tuple[int, ...]:
        """Codes below -1 stand for the call's numbers."""
        codes = []
        for size in sizes or ():
            if not (is_constant := isinstance(size, int) and size >= -1):
                self._counts.append(size)
            codes.append(int(size) if is_constant else -1 - len(self._counts))
        return tuple(codes)

    def _rate(self, rate: Any) -> Any:
        if not isinstance(rate, torch.fx.Node):
            return rate
        self._rates.append(rate)
        return _Rate(len(self._rates) - 1)

    def _dropout(self, dropout: Dropout | None) -> tuple[Any, ...]:
        p, key, size, offset, rows = dropout or Dropout()
        return self._rate(p), *self._in(key), False, self._sizes(size), self._sizes(offset), *self._in(rows)

    def _norm(self, norm: NormOptions) -> tuple[Any, ...]:
        return *self._in(norm.weight, norm.bias), norm.kind == "layer", norm.eps, norm.weight_offset, norm.dtype

    def _rotation(self, rotation: Rotation) -> tuple[Any, ...]:
        norms = rotation.norms or HeadNorms()
        return *self._in(rotation.cos, rotation.sin), rotation.interleaved, *self._in(*norms[:2]), *norms[2:]

    def _attention(self, options: AttentionOptions) -> tuple[Any, ...]:
        mask, padding, dropout, is_causal, scale, masking, sequences = options
        fields = *self._in(mask, padding), *self._dropout(dropout), *self._sizes([is_causal]), scale, *masking
        *tensors, max_q, max_k = sequences or Sequences()
        return *fields, *self._in(*tensors), *self._sizes([max_q, max_k])


@functools.lru_cache(maxsize=1024)
def _runner(are_inputs: tuple[bool, ...], steps: tuple[tuple[Any, ...], ...], results: tuple[int, ...]) -> Runner:
    run = torch.classes.leanops._Plan(are_inputs, steps, results).run

    def run_plan(tensors: Sequence[Any], numbers: Sequence[int]) -> list[torch.Tensor]:
        return run(tensors, numbers, present_saving())  # type: ignore[no-any-return]

    return run_plan


def _runner_for_any_rates(
    are_inputs: tuple[bool, ...], steps: tuple[tuple[Any, ...], ...], results: tuple[int, ...]
) -> Runner:
    """The library takes rates as constants, so each set of them gets a plan."""
    count = sum(type(each) is _Rate for step in steps for each in step)

    @functools.lru_cache(maxsize=256)
    def runner_at(*rates: float) -> Runner:
        filled = tuple(tuple(rates[each.index] if type(each) is _Rate else each for each in step) for step in steps)
        return _runner(are_inputs, filled, results)

    def run_plan(tensors: Sequence[Any], numbers: Sequence[int]) -> list[torch.Tensor]:
        return runner_at(*numbers[-count:])(tensors, numbers[:-count])

    return run_plan
