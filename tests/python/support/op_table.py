"""One row for each form of each op: its call, its meaning in stock PyTorch, and sample inputs.

A new op joins the shared checks by adding a row to ROWS. A check reads:

    @each(PREDICTABLE)
    def test_something(row, device):
        row, inputs = row.keyed(), row.sample(device=device)
        outputs, expected = row(*inputs), row.reference(*inputs)
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.nn.functional as F

import leanops
import numpy_mask
from agreement import is_flash_attention

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
# Away from 0.5, where 1 / p and 1 / (1 - p) agree.
P = 0.3
KEY = (-0x1234_5678_9ABC_DEF1, 0x7654_3210_0FED_CBA9)
WINDOW_OPTIONS = ("shared_dims", "global_size", "global_offset")


@functools.lru_cache(maxsize=32)
def _kept(size, p, key, window):
    return torch.from_numpy(numpy_mask.kept(size, p, key, **dict(window)))


def reference_mask(size, p, key, **window):
    """`dropout_mask` by NumPy, on the CPU. Callers share the result, and must not change it."""
    window = tuple((name, tuple(value)) for name, value in window.items() if value is not None)
    return _kept(tuple(size), p, tuple(key.tolist()), window)


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    op: str
    """The function's name in `leanops` and `torch.ops.leanops`."""
    inputs: dict[str, Callable]
    """For each tensor argument, its shape given that of the first."""
    definition: Callable
    """Stock PyTorch. Takes the op's arguments by name, with `drop(tensor)` in place of those of the mask."""
    options: dict = field(default_factory=dict)
    """The other arguments. The rate is `p` and the key is `key`, whatever the op calls them."""
    ranks: range = range(1, 65)
    """How many dimensions the first input may have."""
    shape: tuple[int, ...] = (4, 6, 5, 16)
    saves: tuple[str | int, ...] = ()
    """What backward may keep besides the key: inputs by name, and outputs by position."""
    saved_per_row: int = 0
    """How many numbers it may also keep for each row of the first input."""
    intermediates: int = 0
    """How many other tensors of the result's size it may keep."""
    takes_key: bool = True
    factors: tuple[str, ...] = ()
    """The inputs of its matmuls. They share one dtype, and autocast casts them."""
    takes_window = True
    """Whether it has `global_size` and `global_offset`, if it takes a key."""

    def __repr__(self):
        return self.name

    def __call__(self, *inputs):
        """The op's outputs, always as a tuple. An op that works in place gets a copy."""
        if self.op.endswith("_"):
            inputs = (inputs[0].clone(), *inputs[1:])
        return as_tuple(getattr(leanops, self.op)(**self.arguments(*inputs)))

    @property
    def drops(self):
        return self.options.get("p", 0) > 0 and self.options.get("training", True)

    @property
    def elementwise(self):
        """Whether the mask has the first input's shape, and every input may have a dtype of its own."""
        return not self.factors

    def result_shape(self, shape):
        """Of the last output, given that of the first input."""
        return (*self.options.get("batch_shape", ()), *shape)

    def result_dtype(self, dtype):
        """Of the outputs, given that of all inputs."""
        return dtype

    def mask_shape(self, shape):
        return self.result_shape(shape)

    def other_saved_bytes(self, shape, dtype, device):
        """What backward may keep that the fields above do not name."""
        return 0

    def with_factors_in(self, dtype, inputs):
        """The inputs as autocast would cast them."""
        return [t.to(dtype) if name in self.factors else t for name, t in zip(self.inputs, inputs, strict=True)]

    def arguments(self, *inputs):
        """Every argument, under the op's own name for it."""
        return {**dict(zip(self.inputs, inputs, strict=True)), **self.renamed(self.options)}

    def renamed(self, options):
        """The options as the op takes them."""
        return options

    def but(self, **options):
        """This row with some options added or changed."""
        return replace(self, options={**self.options, **options})

    def keyed(self, key=None):
        """This row with its mask fixed, if it takes a key. The default key is on the CPU, which suits any device."""
        return self.but(key=torch.tensor(KEY) if key is None else key) if self.takes_key else self

    def sample(self, shape=None, *, device="cpu", dtype=torch.float32, requires_grad=False):
        """Normal inputs, the same at each call, drawn without touching the default generators."""
        generator = torch.Generator(device).manual_seed(1)
        shapes = [shape_of(self.shape if shape is None else tuple(shape)) for shape_of in self.inputs.values()]
        drawn_as = torch.promote_types(dtype, torch.float32)
        drawn = [torch.randn(size, generator=generator, device=device, dtype=drawn_as) for size in shapes]
        return tuple(tensor.to(dtype).requires_grad_(requires_grad) for tensor in self.scaled(*drawn))

    def scaled(self, *normal):
        """The sample, from unit normal inputs."""
        return normal

    def stock(self, *inputs, stored=None):
        """The definition in the inputs' own dtype. A row that drops must be `keyed`.

        `stored` is the op's outputs, for a definition that goes on from one of them as it was rounded.
        """
        options = dict(self.options)
        p, key = options.pop("p", 0), options.pop("key", None)
        window = {name: options.pop(name, None) for name in WINDOW_OPTIONS}
        options.pop("training", None)

        def drop(tensor):
            if not self.drops:
                return tensor
            kept = reference_mask(tensor.shape, p, key, **window).to(tensor.device)
            return tensor * kept * (1 / (1 - p) if p < 1 else 0)

        named = dict(zip(self.inputs, inputs, strict=True))
        return as_tuple(self.definition(**named, **options, drop=drop, stored=stored))

    def reference(self, *inputs, stored=None):
        """The definition in float64."""
        return self.stock(*(tensor.double() for tensor in inputs), stored=stored)


class AttentionRow(Row):
    def __call__(self, query, *others):
        """Off the CPU the mask is ours only if the call asks for it, as a window over all the weights does."""
        asks = any(name in self.options for name in ("key", "generator", "global_size"))
        if query.is_cpu or not self.drops or asks:
            return super().__call__(query, *others)
        weights = [*query.shape[:-1], query.size(-2)]
        window = {"global_size": weights, "global_offset": [0] * len(weights)}
        return (leanops.scaled_dot_product_attention(**self.arguments(query, *others), **window),)

    def mask_shape(self, shape):
        return (*shape[:-1], shape[-2])

    def renamed(self, options):
        names = {"p": "dropout_p", "key": "dropout_key"}
        options = {names.get(name, name): value for name, value in options.items()}
        # It has no eval mode but a rate of 0. A bad rate stays bad.
        if not options.pop("training", True) and 0 <= options.get("dropout_p", 0) <= 1:
            options["dropout_p"] = 0.0
        return options


class VarlenRow(Row):
    """The offsets follow from the number of tokens, and cut them into three sequences."""

    OFFSETS = "(torch.arange(4, device={0}.device).square() * {0}.size(0) // 9).to(torch.int32)"
    """`offsets_for` as TorchScript source."""
    takes_window = False
    renamed = AttentionRow.renamed

    def arguments(self, query, *others):
        if isinstance(query, str):
            offsets, longest = Source(self.OFFSETS.format(query)), Source(f"{query}.size(0)")
        else:
            offsets, longest = offsets_for(query), query.size(0)
        sequences = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_q": longest, "max_k": longest}
        return super().arguments(query, *others) | sequences

    def result_shape(self, shape):
        return _as_tokens(shape)

    def other_saved_bytes(self, shape, dtype, device):
        """The offsets, of queries and of keys."""
        return 2 * 4 * torch.int32.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class LinearRow(Row):
    out_width: Callable | None = None
    """The result's width, given that of x."""

    def result_shape(self, shape):
        return (*shape[:-1], self.out_width(shape[-1]))

    def scaled(self, x, weight, *others):
        """The GEMM's output is about as large as x."""
        return x, weight / max(x.size(-1), 1) ** 0.5, *others


@dataclass(frozen=True, eq=False, repr=False)
class LoraRow(LinearRow):
    rank: int = 0

    def mask_shape(self, shape):
        return tuple(shape)

    def scaled(self, *normal):
        """Every GEMM's output is about as large as x."""
        *base, down, up = super().scaled(*normal)
        return *base, down / max(down.size(-1), 1) ** 0.5, up / max(self.rank, 1) ** 0.5

    def other_saved_bytes(self, shape, dtype, device):
        """The low-rank activation. The tensor-core kernels pad its rank, and keep the adapters as they rounded them."""
        if device == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0):
            return (shape[:-1].numel() + shape[-1] + self.out_width(shape[-1])) * 16 * dtype.itemsize
        return shape[:-1].numel() * self.rank * dtype.itemsize


class RotaryRow(Row):
    def result_shape(self, shape):
        return self.inputs["key"](shape)


class LossRow(Row):
    """The targets take no gradient, so they are no input of the row: they follow from the first one's shape."""

    TARGETS = "(torch.arange({0}[..., 0].numel(), device={0}.device) * 5 + 1).view({0}.shape[:-1]) % {0}.size(-1)"
    """`targets_for` as TorchScript source."""

    def arguments(self, first, *others):
        target = Source(self.TARGETS.format(first)) if isinstance(first, str) else targets_for(first)
        return {**super().arguments(first, *others), "target": target}

    def result_shape(self, shape):
        return tuple(shape[:-1]) if self.options.get("reduction") == "none" else ()

    def result_dtype(self, dtype):
        return torch.promote_types(dtype, torch.float32)

    def other_saved_bytes(self, shape, dtype, device):
        """A copy of the logits, the targets, and the mean's count."""
        return (
            shape.numel() * dtype.itemsize
            + shape[:-1].numel() * torch.int64.itemsize
            + self.result_dtype(dtype).itemsize
        )


class LinearLossRow(LossRow):
    def scaled(self, x, weight, *others):
        return x, weight / max(x.size(-1), 1) ** 0.5, *others

    def other_saved_bytes(self, shape, dtype, device):
        """The targets, on the CPU the rows that count, and the gradients if forward makes them."""
        target = targets_for(torch.empty(shape))
        indices = target.numel() + (device == "cpu") * int((target != self.options["ignore_index"]).sum())
        has_gradients = self.options.get("reduction") != "none" and dtype != torch.float16
        elements = sum(math.prod(shape_of(shape)) for shape_of in self.inputs.values())
        return indices * torch.int64.itemsize + has_gradients * elements * dtype.itemsize


class Source(str):
    """An expression, which prints without quotes."""

    __repr__ = str.__str__


def targets_for(logits):
    *rows, classes = logits.size()
    return (torch.arange(math.prod(rows), device=logits.device) * 5 + 1).view(rows) % max(classes, 1)


def offsets_for(tokens):
    return (torch.arange(4, device=tokens.device).square() * tokens.size(0) // 9).to(torch.int32)


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def each(rows):
    """Runs a test once for each row."""
    return pytest.mark.parametrize("row", rows, ids=repr)


each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def named(*names):
    """The rows with these names."""
    by_name = {row.name: row for row in ROWS}
    return [by_name[name] for name in names]


def whole(shape):
    return shape


def along(dim):
    return lambda shape: (shape[dim],)


ACTIVATIONS = {
    "none": lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _dropout(x, *, drop, **_):
    return drop(x)


def _bias_add(x, bias, dim=-1, **_):
    return (x.movedim(dim, -1) + bias).movedim(-1, dim)


def _value(data, batch_shape, **_):
    return data.expand((*batch_shape, *data.shape)).clone()


def _bias_dropout_add(x, bias=None, residual=None, *, activation="none", drop, **_):
    dropped = drop(ACTIVATIONS[activation](x if bias is None else x + bias))
    return dropped if residual is None else residual + dropped


def _bias_dropout_add_norm(x, bias, residual, norm_weight, norm_bias=None, *, norm, eps, drop, stored, **_):
    total = _bias_dropout_add(x, bias, residual, drop=drop)
    rows = total if stored is None else stored[1].detach() + (total - total.detach())
    if norm == "layer":
        return F.layer_norm(rows, norm_weight.shape, norm_weight, norm_bias, eps), total
    normed = F.rms_norm(rows, norm_weight.shape, norm_weight, eps)
    return normed if norm_bias is None else normed + norm_bias, total


def _linear(x, weight, bias=None, residual=None, *, activation="none", drop, stored, **_):
    gemm_output = x @ weight.mT
    result = _bias_dropout_add(gemm_output, bias, residual, activation=activation, drop=drop)
    if activation != "relu" or stored is None or residual is not None:
        return result
    # Rounding the GEMM's output can take a sum near 0 across it. The slope is that of the side on which it landed.
    z = gemm_output if bias is None else gemm_output + bias
    near_zero = z.abs() < 8 * torch.finfo(stored[0].dtype).eps
    sloped = drop(z.where(torch.where(near_zero, stored[0] != 0, z > 0), 0))
    return result.detach() + (sloped - sloped.detach())


def _lora_linear(x, weight, bias, down, up, *, scale, drop, **_):
    return F.linear(x, weight, bias) + scale * drop(x) @ down.mT @ up.mT


def _norm(x, weight=None, bias=None, *, norm, eps, weight_offset=0.0, **_):
    normed = (F.layer_norm if norm == "layer" else F.rms_norm)(x, x.shape[-1:], eps=eps)
    scaled = normed if weight is None else normed * (weight + weight_offset)
    return scaled if bias is None else scaled + bias


def _gated(gate, up, *, activation, drop, **_):
    return drop(ACTIVATIONS[activation](gate) * up)


def stock_rotary(query, key, cos, sin, *, interleaved=False, **_):
    channels = torch.arange(cos.size(-1), device=cos.device)
    pairs = len(channels) // 2
    is_first = channels % 2 == 0 if interleaved else channels < pairs
    signs = 1 - 2 * is_first.long()
    partners = channels - signs * (1 if interleaved else pairs)
    return [
        torch.cat([x[..., channels] * cos + x[..., partners] * signs * sin, x[..., len(channels) :]], -1)
        for x in (query, key)
    ]


def stock_cross_entropy(logits, target, **options):
    losses = F.cross_entropy(logits.reshape(target.numel(), logits.size(-1)), target.flatten(), **options)
    return losses.view(target.shape) if options.get("reduction") == "none" else losses


def _cross_entropy(logits, *, drop, stored, **options):
    return stock_cross_entropy(logits, targets_for(logits), **options)


def stock_linear_cross_entropy(x, weight, target, bias=None, *, scale=1.0, softcap=None, **options):
    logits = F.linear(x, weight, bias) * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return stock_cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target, **options)


def _linear_cross_entropy(x, *, drop, stored, **options):
    return stock_linear_cross_entropy(x, target=targets_for(x), **options)


def stock_attention(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False, drop, stored=None, **_
):
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.size(-3) // tensor.size(-3), -3) for tensor in (key, value))
    scores = query @ key.mT * (max(query.size(-1), 1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    sees = (scores != -torch.inf).any(-1, keepdim=True)
    scores = scores.where(sees, 0)
    if stored is None or not is_flash_attention(stored[0].new_empty(query.shape[-1:]), stored[0]):
        return drop(scores.softmax(-1) * sees) @ value
    # Like torch's flash kernel, ours takes the mean of the weights' gradient from the output as it was rounded.
    weights = (scores - scores.logsumexp(-1, keepdim=True).detach()).exp()
    return (drop(weights) @ value - (weights.sum(-1, keepdim=True) - 1) * stored[0].detach()) * sees


def _varlen_attention(query, key, value, *, window, drop, stored, **options):
    """On the batch in which each sequence is padded to the length of all."""
    places, offsets = torch.arange(len(query), device=query.device), [b * b * len(query) // 9 for b in range(4)]
    bounds = list(itertools.pairwise(offsets))

    def padded(tokens):
        return torch.stack([F.pad(tokens[a:b].transpose(0, 1), (0, 0, 0, len(tokens) - b + a)) for a, b in bounds])

    is_near = (places >= places[:, None] - window[0]) & (places <= places[:, None] + window[1])
    is_real = torch.stack([places < b - a for a, b in bounds])[:, None]
    seen = is_near & is_real[:, :, None] & is_real[..., None]
    stored = stored and [padded(stored[0])]
    output = stock_attention(*map(padded, (query, key, value)), seen, **options, drop=drop, stored=stored)
    return torch.cat([heads[:, : b - a].transpose(0, 1) for heads, (a, b) in zip(output, bounds, strict=True)])


_SHAPES = {"x": whole, "bias": along(-1), "residual": whole, "norm_weight": along(-1), "norm_bias": along(-1)}
_ANY_RANK = range(65)


def _dropout_row(name, op, ranks=_ANY_RANK, takes_key=True, **options):
    return Row(name, op, {"x": whole}, _dropout, {"p": P, **options}, ranks=ranks, takes_key=takes_key)


def _bias_row(name, dim, backend):
    inputs, options = {"x": whole, "bias": along(dim)}, {"dim": dim, "backend": backend}
    return Row(name, "bias_add", inputs, _bias_add, options, ranks=range(max(dim + 1, -dim), 65), takes_key=False)


def _fused_row(name, arguments, activation="none", p=P):
    inputs = {argument: _SHAPES[argument] for argument in arguments.split()}
    return Row(
        name,
        "bias_dropout_add",
        inputs,
        _bias_dropout_add,
        {"p": p, "activation": activation},
        ranks=range("bias" in inputs, 65),
        saves=() if activation == "none" else ("x", "bias"),
    )


def _norm_row(name, arguments, norm, p=P):
    inputs = {argument: _SHAPES[argument] for argument in arguments.split()}
    absent = {argument: None for argument in ("bias", "residual") if argument not in inputs}
    # An eps this large shows in every dtype, and keeps rows of one or two elements well conditioned.
    options = {**absent, "p": p, "norm": norm, "eps": 0.05}
    return Row(
        name,
        "bias_dropout_add_norm",
        inputs,
        _bias_dropout_add_norm,
        options,
        saves=("norm_weight", 1),
        saved_per_row=2 if norm == "layer" else 1,
    )


def _attention_row(name, inputs, **options):
    return AttentionRow(
        name,
        "scaled_dot_product_attention",
        {"query": whole, "key": whole, "value": whole, **inputs},
        stock_attention,
        {"p": P, **options},
        ranks=range(2, 65),
        saves=("query", "key", "value", "attn_mask"),
        saved_per_row=1,
        factors=("query", "key", "value", "attn_mask"),
    )


def _as_tokens(shape):
    return shape[0], math.prod(shape[1:-1]), shape[-1]


def _varlen_row(name, **options):
    names = "query", "key", "value"
    return VarlenRow(
        name,
        "varlen_attention",
        dict.fromkeys(names, _as_tokens),
        _varlen_attention,
        {"p": P, **options},
        ranks=range(2, 65),
        shape=(13, 3, 16),
        saves=names,
        saved_per_row=1,
        factors=names,
    )


def linear_row(name, arguments, activation="none", p=P, out_width=lambda width: 3 * width // 2):
    """By default the weight is not square, so that the two widths cannot pass for each other."""
    shapes = {
        "x": whole,
        "weight": lambda shape: (out_width(shape[-1]), shape[-1]),
        "bias": lambda shape: (out_width(shape[-1]),),
        "residual": lambda shape: (*shape[:-1], out_width(shape[-1])),
    }
    inputs = {argument: shapes[argument] for argument in arguments.split()}
    saves_output = activation == "relu" and p == 0 and "residual" not in inputs
    saves_gemm_output = activation != "none" and not saves_output
    return LinearRow(
        name,
        "linear",
        inputs,
        _linear,
        {"p": p, "activation": activation},
        saves=("x", "weight", *["bias"] * saves_gemm_output, *[0] * saves_output),
        intermediates=int(saves_gemm_output),
        factors=("x", "weight"),
        out_width=out_width,
    )


def lora_row(name, bias=True, p=P, out_width=lambda width: 3 * width // 2, rank=11):
    inputs = {
        **linear_row(name, "x weight bias" if bias else "x weight", out_width=out_width).inputs,
        "down": lambda shape: (rank, shape[-1]),
        "up": lambda shape: (out_width(shape[-1]), rank),
    }
    return LoraRow(
        name,
        "lora_linear",
        inputs,
        _lora_linear,
        {**({} if bias else {"bias": None}), "scale": 0.75, "p": p},
        saves=("x", "weight", "down", "up"),
        factors=("x", "weight", "down", "up"),
        out_width=out_width,
        rank=rank,
    )


def _lone_norm_row(name, arguments, norm, **options):
    return Row(
        name,
        "norm",
        {argument: whole if argument == "x" else along(-1) for argument in arguments.split()},
        _norm,
        {"norm": norm, "eps": 0.05, **options},
        saves=("x", "weight"),
        saved_per_row=2 if norm == "layer" else 1,
        takes_key=False,
    )


def _gated_row(name, activation, p=P):
    inputs, options = {"gate": whole, "up": whole}, {"p": p, "activation": activation}
    return Row(name, "gated", inputs, _gated, options, ranks=_ANY_RANK, saves=("gate", "up"))


def rotary_row(name, key=whole, cos_shape=lambda shape: (shape[-2], shape[-1] // 2 * 2), **options):
    inputs = {"query": whole, "key": key, "cos": cos_shape, "sin": cos_shape}
    # Query and key are saved only because cos and sin need a gradient here.
    return RotaryRow(
        name, "rotary", inputs, stock_rotary, options, ranks=range(2, 65), saves=tuple(inputs), takes_key=False
    )


def _fewer_heads(shape):
    return (*shape[:-3], *((heads + 1) // 2 for heads in shape[-3:-2]), *shape[-2:])


def _half_of_each_samples_channels(shape):
    return (*shape[:-3], *(1 for _ in shape[-3:-2]), shape[-2], (shape[-1] + 2) // 4 * 2)


def _loss_row(name, **options):
    options = {"ignore_index": 11, **options}
    return LossRow(
        name,
        "cross_entropy",
        {"logits": whole},
        _cross_entropy,
        options,
        saved_per_row=2,
        takes_key=False,
    )


def _linear_loss_row(name, arguments, **options):
    inputs = linear_row(name, arguments).inputs
    return LinearLossRow(
        name,
        "linear_cross_entropy",
        inputs,
        _linear_cross_entropy,
        {"ignore_index": 11, **options},
        saves=tuple(inputs),
        takes_key=False,
        factors=tuple(inputs),
    )


ROWS = [
    _dropout_row("dropout", "dropout"),
    _dropout_row("dropout_in_place", "dropout_"),
    _dropout_row("dropout_shared", "dropout", ranks=range(2, 65), shared_dims=(1,)),
    _dropout_row("cudnn_dropout", "cudnn_dropout", takes_key=False),
    _bias_row("bias", -1, "auto"),
    _bias_row("bias_dim0", 0, "native"),
    _bias_row("bias_dim1", 1, "native"),
    _bias_row("bias_cublas", -1, "cublas"),
    _bias_row("bias_cublas_dim1", 1, "cublas"),
    Row("value", "value", {"data": whole}, _value, {"batch_shape": (3,)}, ranks=range(64), takes_key=False),
    _fused_row("fused", "x bias residual"),
    _fused_row("fused_p0", "x bias residual", p=0.0),
    _fused_row("fused_bare", "x"),
    _fused_row("fused_no_bias", "x residual"),
    _fused_row("fused_no_residual", "x bias"),
    _fused_row("relu", "x bias residual", "relu"),
    _fused_row("gelu", "x bias", "gelu"),
    _fused_row("gelu_p0", "x bias", "gelu", p=0.0),
    _fused_row("gelu_tanh", "x bias residual", "gelu_tanh"),
    _fused_row("silu", "x", "silu"),
    _norm_row("layer_norm", "x bias residual norm_weight norm_bias", "layer"),
    _norm_row("layer_norm_p0", "x residual norm_weight", "layer", p=0.0),
    _norm_row("layer_norm_no_residual", "x bias norm_weight norm_bias", "layer"),
    _norm_row("rms_norm", "x bias residual norm_weight", "rms"),
    _norm_row("rms_norm_bare", "x norm_weight norm_bias", "rms", p=0.0),
    _lone_norm_row("norm", "x weight bias", "layer"),
    _lone_norm_row("norm_offset", "x weight", "rms", weight_offset=1.0),
    _lone_norm_row("norm_bare", "x", "layer"),
    linear_row("linear", "x weight bias residual"),
    linear_row("linear_gelu", "x weight bias", "gelu"),
    linear_row("linear_relu", "x weight bias", "relu", p=0.0),
    lora_row("lora"),
    _attention_row("attention", {}, is_causal=True),
    _attention_row("attention_learned_mask", {"attn_mask": lambda shape: (shape[-2], shape[-2])}, scale=0.2),
    _varlen_row("varlen_attention", window=(4, 2), scale=0.2),
    _gated_row("gated", "silu"),
    _gated_row("gated_gelu_p0", "gelu", p=0.0),
    rotary_row("rotary"),
    rotary_row("rotary_partial", _fewer_heads, _half_of_each_samples_channels, interleaved=True),
    _loss_row("cross_entropy"),
    _loss_row("cross_entropy_rows", reduction="none", label_smoothing=0.2),
    _linear_loss_row("linear_loss", "x weight bias"),
    _linear_loss_row("linear_loss_rows", "x weight", reduction="none", label_smoothing=0.2, scale=0.8, softcap=3.0),
]

RANDOM = [row for row in ROWS if row.drops]
KEYED = [row for row in RANDOM if row.takes_key]
# cuDNN's mask is its own, so no reference predicts it.
PREDICTABLE = [row for row in ROWS if row.takes_key or not row.drops]
# For checks that are slow: one form of each kernel.
MAIN = named("dropout", "bias", "bias_dim1", "fused", "gelu", "layer_norm", "rms_norm", "norm")
# The first row of each op, which has all of its tensor arguments.
ONE_OF_EACH = [next(row for row in ROWS if row.op == op) for op in dict.fromkeys(row.op for row in ROWS)]
