"""Each op as the benchmark calls it: its inputs, our call, stock PyTorch's, and the bytes that it must move."""

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import leanops
from benchmarks.models.batches import Lengths, padding_mask
from benchmarks.models.networks import LORA_RANK
from benchmarks.ops.inputs import Layout, Setting, dense
from leanops._plans import Plan

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensor | Tensors]

P = 0.1
EPS = 1e-5
LIGER_EPS_OFFSET_CASTING_IN_PLACE = EPS, 0.0, "llama", False
LORA_SCALE = 2.0
HEAD_WIDTH = 2048
SLICE_ROWS, HEAD_BYTES_A_ROW = 2048, 64
KEY_BYTES = 16
MOST_PADDED_ROWS = 63
ROW_STATISTICS_BYTES = 8
ATTENTION_SCRATCH_BYTES_A_KEY = 4 * 1024
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@dataclass(frozen=True)
class Workload:
    """One op at one setting. Byte counts leave out parameters, tables and row statistics, which are tiny."""

    inputs: Callable[[], Tensors]
    ours: Function
    stock: Function
    forward_bytes: int
    backward_bytes: int
    saved_limit: int
    """The most bytes, parameters apart, that ours may save for backward."""
    others: Mapping[str, Function] = field(default_factory=dict)
    """Further contenders that take the same inputs."""
    peak_limit: int = 0
    """The most bytes that ours may hold at once over forward and backward, inputs apart."""


def dropout(setting: Setting, layout: Layout = dense) -> Workload:
    """Dropout with a fresh key for each call."""
    return Workload(
        inputs=lambda: (layout(setting),),
        ours=lambda x: leanops.dropout(x, P),
        stock=lambda x: F.dropout(x, P),
        forward_bytes=2 * setting.x_bytes,
        backward_bytes=2 * setting.x_bytes,
        saved_limit=KEY_BYTES,
        others={"x*2": lambda x: x * 2},
    )


def dropout_shard(setting: Setting, misalignment: int = 0) -> Workload:
    """Dropout of a contiguous x that stands for the right-hand columns of a wider matrix."""
    first_column = setting.width + misalignment
    size, offset = [setting.rows, first_column + setting.width], [0, first_column]
    return replace(dropout(setting), ours=lambda x: leanops.dropout(x, P, global_size=size, global_offset=offset))


def cudnn_dropout(setting: Setting) -> Workload:
    """cuDNN's dropout with a state."""
    state = leanops.CudnnDropoutState(0)
    return replace(
        dropout(setting),
        ours=lambda x: leanops.cudnn_dropout(x, P, state=state),
        saved_limit=setting.rows * setting.width // 8,
    )


def bias_add(setting: Setting, layout: Layout = dense, backend: str = "auto") -> Workload:
    """A bias along dimension 1: a matrix's columns or an image's channels."""

    def inputs() -> Tensors:
        x = layout(setting)
        return x, setting.random(x.size(1))

    return Workload(
        inputs=inputs,
        ours=lambda x, bias: leanops.bias_add(x, bias, 1, backend=backend),
        stock=lambda x, bias: x + (bias if x.dim() == 2 else bias[:, None, None]),
        forward_bytes=2 * setting.x_bytes,
        backward_bytes=setting.x_bytes,
        saved_limit=0,
    )


def value(setting: Setting) -> Workload:
    """One tunable row, repeated over a batch."""
    batch = [setting.rows]
    return Workload(
        inputs=lambda: (setting.random(setting.width),),
        ours=lambda data: leanops.value(data, batch),
        stock=lambda data: data.expand(*batch, -1).contiguous(),
        forward_bytes=setting.x_bytes,
        backward_bytes=setting.x_bytes,
        saved_limit=0,
    )


def activation(setting: Setting, name: str, p: float = P, mixed: bool = False) -> Workload:
    """Bias, activation and dropout. Backward reads x and the gradient, and writes x's."""
    activate = ACTIVATIONS[name]
    return Workload(
        inputs=lambda: (dense(setting), _stream(setting, mixed).random(setting.width)),
        ours=lambda x, bias: leanops.bias_dropout_add(x, bias, None, p, activation=name),
        stock=lambda x, bias: _dropped(activate(_folded(x, bias)), p),
        forward_bytes=2 * setting.x_bytes,
        backward_bytes=3 * setting.x_bytes,
        saved_limit=KEY_BYTES + setting.x_bytes,
    )


def residual(setting: Setting, p: float = P, mixed: bool = False) -> Workload:
    """Bias, dropout and residual. The upstream gradient is the residual's as it stands."""
    stream = _stream(setting, mixed)
    return Workload(
        inputs=lambda: (dense(setting), stream.random(setting.width), dense(stream)),
        ours=lambda x, bias, skip: leanops.bias_dropout_add(x, bias, skip, p),
        stock=lambda x, bias, skip: skip + _dropped(_folded(x, bias), p),
        forward_bytes=setting.x_bytes + 2 * stream.x_bytes,
        backward_bytes=stream.x_bytes + _own_gradient_bytes(setting, stream, p),
        saved_limit=KEY_BYTES,
    )


def norm(setting: Setting, name: str, p: float = P, mixed: bool = False) -> Workload:
    """Bias, dropout, residual and norm, with a gradient on both outputs as in a pre-norm block."""
    stream = _stream(setting, mixed)
    dtype = setting.torch_dtype

    def inputs() -> Tensors:
        affine = [stream.random(setting.width) for _ in range(2 if name == "layer" else 1)]
        return dense(setting), stream.random(setting.width), dense(stream), *affine

    def ours(x: Tensor, bias: Tensor, skip: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensors:
        return leanops.bias_dropout_add_norm(x, bias, skip, weight, shift, p, norm=name, eps=EPS, out_dtype=dtype)

    def stock(x: Tensor, bias: Tensor, skip: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensors:
        total = skip + _dropped(_folded(x, bias), p)
        if name == "layer":
            return F.layer_norm(total, [setting.width], weight, shift, EPS).to(dtype), total
        return F.rms_norm(total, [setting.width], weight, EPS).to(dtype), total

    def liger(x: Tensor, bias: Tensor, skip: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensors:
        """Liger has no dropout, and fuses the sum only into an RMSNorm of one dtype."""
        ops = importlib.import_module("liger_kernel.ops")
        x = _dropped(_folded(x, bias), p)
        if name == "rms" and not mixed:
            return tuple(ops.LigerFusedAddRMSNormFunction.apply(x, skip, weight, *LIGER_EPS_OFFSET_CASTING_IN_PLACE))
        total = skip + x
        if name == "rms":
            return ops.LigerRMSNormFunction.apply(total, weight, *LIGER_EPS_OFFSET_CASTING_IN_PLACE).to(dtype), total
        return ops.LigerLayerNormFunction.apply(total, weight, shift, EPS).to(dtype), total

    return Workload(
        inputs=inputs,
        ours=ours,
        stock=stock,
        forward_bytes=2 * setting.x_bytes + 2 * stream.x_bytes,
        backward_bytes=setting.x_bytes + 3 * stream.x_bytes + _own_gradient_bytes(setting, stream, p),
        saved_limit=KEY_BYTES + stream.x_bytes + ROW_STATISTICS_BYTES * setting.rows,
        others={"liger": liger},
    )


def lone_norm(setting: Setting, name: str) -> Workload:
    """A norm with no residual. Backward reads x and the gradient, and writes x's."""

    def stock(x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        if name == "layer":
            return F.layer_norm(x, [setting.width], weight, shift, EPS)
        return F.rms_norm(x, [setting.width], weight, EPS)

    def liger(x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        ops = importlib.import_module("liger_kernel.ops")
        if name == "layer":
            normed: Tensor = ops.LigerLayerNormFunction.apply(x, weight, shift, EPS)
        else:
            normed = ops.LigerRMSNormFunction.apply(x, weight, *LIGER_EPS_OFFSET_CASTING_IN_PLACE)
        return normed

    return Workload(
        inputs=lambda: (dense(setting), *(setting.random(setting.width) for _ in range(2 if name == "layer" else 1))),
        ours=partial(leanops.norm, norm=name, eps=EPS),
        stock=stock,
        forward_bytes=2 * setting.x_bytes,
        backward_bytes=3 * setting.x_bytes,
        saved_limit=setting.x_bytes + ROW_STATISTICS_BYTES * setting.rows,
        others={"liger": liger},
    )


def linear(setting: Setting, in_width: int, bias: bool = True) -> Workload:
    """A GEMM of float32 tensors under autocast. The setting has the result's shape and dtype."""
    wide = replace(setting, dtype="float32")
    autocast = torch.autocast(setting.device, setting.torch_dtype)
    factors, padding = (setting.rows + setting.width) * in_width, MOST_PADDED_ROWS * in_width
    narrow_bytes, wide_bytes = factors * setting.torch_dtype.itemsize, factors * wide.torch_dtype.itemsize

    def inputs() -> Tensors:
        weight = wide.random(setting.width, in_width) / math.sqrt(in_width)
        return wide.random(setting.rows, in_width), weight, *([wide.random(setting.width)] if bias else [])

    return Workload(
        inputs=inputs,
        ours=autocast(leanops.linear),
        stock=autocast(F.linear),
        forward_bytes=wide_bytes + setting.x_bytes,
        backward_bytes=setting.x_bytes + narrow_bytes + wide_bytes,
        saved_limit=narrow_bytes + padding * setting.torch_dtype.itemsize,
    )


def lora_linear(setting: Setting, in_width: int) -> Workload:
    """float32 adapters on a frozen layer. The setting has the result's shape and dtype."""
    wide = replace(setting, dtype="float32")
    autocast = torch.autocast(setting.device, torch.bfloat16, enabled=setting.dtype == "bfloat16")
    input_bytes = setting.rows * in_width * setting.torch_dtype.itemsize
    weight_bytes = setting.width * in_width * setting.torch_dtype.itemsize
    adapter_bytes = (in_width + setting.width) * LORA_RANK * wide.torch_dtype.itemsize
    rounded_bytes = (in_width + setting.width) * LORA_RANK * setting.torch_dtype.itemsize
    low_bytes = setting.rows * LORA_RANK * setting.torch_dtype.itemsize

    @cache
    def weight() -> Tensor:
        return setting.random(setting.width, in_width) / math.sqrt(in_width)

    def inputs() -> Tensors:
        down, up = wide.random(LORA_RANK, in_width), wide.random(setting.width, LORA_RANK)
        return setting.random(setting.rows, in_width), down / math.sqrt(in_width), up / LORA_RANK

    def ours(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return leanops.lora_linear(x, weight(), None, down, up, LORA_SCALE, P)

    def stock(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(x, weight()) + F.linear(F.linear(F.dropout(x, P), down), up) * LORA_SCALE

    return Workload(
        inputs=inputs,
        ours=autocast(ours),
        stock=autocast(stock),
        forward_bytes=input_bytes + weight_bytes + adapter_bytes + setting.x_bytes,
        backward_bytes=2 * input_bytes + rounded_bytes + adapter_bytes + weight_bytes + setting.x_bytes,
        saved_limit=input_bytes + weight_bytes + 2 * rounded_bytes + low_bytes + KEY_BYTES,
        others={"base_gemms": autocast(lambda x, _down, _up: F.linear(x, weight()))},
    )


def gated(setting: Setting, name: str) -> Workload:
    """SwiGLU or GeGLU. Backward reads gate, up and the gradient, and writes two gradients."""

    def liger(gate: Tensor, up: Tensor) -> Tensor:
        ops = importlib.import_module("liger_kernel.ops")
        output: Tensor = (ops.LigerSiLUMulFunction if name == "silu" else ops.LigerGELUMulFunction).apply(gate, up)
        return output

    return Workload(
        inputs=lambda: (dense(setting), dense(setting)),
        ours=partial(leanops.gated, activation=name),
        stock=lambda gate, up: ACTIVATIONS[name](gate) * up,
        forward_bytes=3 * setting.x_bytes,
        backward_bytes=5 * setting.x_bytes,
        saved_limit=2 * setting.x_bytes,
        others={"liger": liger},
    )


def gated_halves(setting: Setting) -> Workload:
    """SwiGLU on the halves of one GEMM, as a converted model calls it. The setting has the result's shape."""
    apart, plan = gated(setting, "silu"), Plan()
    run = plan.build(plan.gate("x", True, "silu"))
    return replace(
        apart,
        inputs=lambda: (setting.random(setting.rows, 2 * setting.width),),
        ours=lambda x: run([x], [])[0],
        stock=lambda x: apart.stock(*x.chunk(2, -1)),
        others={
            "liger": lambda x: importlib.import_module("liger_kernel.ops").LigerFusedGateUpSiLUMulFunction.apply(x)
        },
    )


def rotary(setting: Setting, group: int, packed: bool = False) -> Workload:
    """Query and key as a model's GEMMs leave them, apart or `packed` with the value. A `group` shares a key head."""
    batch, heads = setting.batch
    key_heads = math.ceil(heads / group)
    angles = torch.randn(1, setting.rows, setting.width // 2, device=setting.device).repeat(1, 1, 2)
    cos, sin = (table.to(setting.torch_dtype) for table in (angles.cos(), angles.sin()))
    tables = cos[:, None], sin[:, None]

    def inputs() -> Tensors:
        def projected(count: int) -> Tensor:
            return setting.random(batch, setting.rows, count, setting.width).transpose(1, 2)

        if packed:
            return tuple(projected(heads + 2 * key_heads).split([heads, key_heads, key_heads], 1)[:2])
        return projected(heads), projected(key_heads)

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * tables[0] + torch.cat([-second, first], -1) * tables[1]

    def liger(query: Tensor, key: Tensor) -> Tensors:
        return tuple(importlib.import_module("liger_kernel.ops").LigerRopeFunction.apply(query, key, cos, sin))

    moved_bytes = 2 * setting.x_bytes * (heads + key_heads) // heads
    return Workload(
        inputs=inputs,
        ours=lambda query, key: leanops.rotary(query, key, *tables),
        stock=lambda query, key: (rotated(query), rotated(key)),
        forward_bytes=moved_bytes,
        backward_bytes=moved_bytes,
        saved_limit=cos.nbytes + sin.nbytes,
        others={"liger": liger},
    )


def _liger_loss(function: str, *arguments: Tensor | None) -> Tensor:
    """Its forward computes the gradients, and on an upstream gradient of 1 its backward does nothing."""
    loss: Tensor = getattr(importlib.import_module("liger_kernel.ops"), function).apply(*arguments)[0].float()
    if loss.requires_grad:
        loss.register_hook(torch.ones_like)
    return loss


def cross_entropy(setting: Setting, layout: Layout = dense) -> Workload:
    """The mean loss, with no row ignored. Forward reads the logits, and backward also writes their gradient."""
    target = torch.randint(setting.width, (setting.rows,), device=setting.device)

    return Workload(
        inputs=lambda: (layout(setting),),
        ours=lambda logits: leanops.cross_entropy(logits, target),
        stock=lambda logits: F.cross_entropy(logits.float(), target),
        forward_bytes=setting.x_bytes,
        backward_bytes=2 * setting.x_bytes,
        saved_limit=setting.x_bytes + target.nbytes + ROW_STATISTICS_BYTES * setting.rows + torch.float32.itemsize,
        others={"liger": lambda logits: _liger_loss("LigerCrossEntropyFunction", logits, target, None)},
    )


def linear_cross_entropy(setting: Setting) -> Workload:
    """A head and its mean loss, with no row ignored. The setting has the logits' shape."""
    in_width, itemsize = min(HEAD_WIDTH, setting.width), setting.torch_dtype.itemsize
    target = torch.randint(setting.width, (setting.rows,), device=setting.device)
    operand_bytes = (setting.rows + setting.width) * in_width * itemsize
    # Logits, x and its gradient for one slice, and the float32 sum of the weight's gradient.
    sum_bytes = setting.width * in_width * torch.float32.itemsize
    extra_bytes = SLICE_ROWS * (setting.width + 2 * in_width) * itemsize + sum_bytes

    def inputs() -> Tensors:
        return setting.random(setting.rows, in_width), setting.random(setting.width, in_width) / math.sqrt(in_width)

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        return _liger_loss("LigerFusedLinearCrossEntropyFunction", x, weight, target)

    return Workload(
        inputs=inputs,
        ours=lambda x, weight: leanops.linear_cross_entropy(x, weight, target),
        stock=lambda x, weight: F.cross_entropy(F.linear(x, weight).float(), target),
        forward_bytes=operand_bytes,
        backward_bytes=3 * operand_bytes,
        saved_limit=2 * (operand_bytes + target.nbytes) + sum_bytes - setting.width * in_width * itemsize,
        others={"liger": liger, "whole_logits": lambda x, w: leanops.cross_entropy(leanops.linear(x, w), target)},
        peak_limit=operand_bytes + extra_bytes + HEAD_BYTES_A_ROW * setting.rows,
    )


def attention(setting: Setting, is_causal: bool = False) -> Workload:
    """Self-attention, whose rows are the length. The key makes a GPU use our mask too."""
    ours = partial(leanops.scaled_dot_product_attention, dropout_p=P, is_causal=is_causal)
    stock = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    statistics_bytes = setting.x_bytes // setting.torch_dtype.itemsize // setting.width * torch.float32.itemsize
    return Workload(
        inputs=lambda: tuple(setting.random(*setting.batch, setting.rows, setting.width) for _ in range(3)),
        ours=lambda *inputs: ours(*inputs, dropout_key=leanops.new_key()),
        stock=partial(stock, dropout_p=P),
        forward_bytes=4 * setting.x_bytes,
        backward_bytes=7 * setting.x_bytes,
        saved_limit=KEY_BYTES + 4 * setting.x_bytes + statistics_bytes,
        others={"eager_p0": stock},
        peak_limit=4 * setting.x_bytes + ATTENTION_SCRATCH_BYTES_A_KEY * setting.rows,
    )


def gpu_attention(setting: Setting, is_causal: bool = False) -> Workload:
    """Attention as a model calls it, with no key, beside each of torch's flash kernels that has dropout."""
    return replace(
        attention(setting, is_causal),
        ours=partial(leanops.scaled_dot_product_attention, dropout_p=P, is_causal=is_causal),
        others={
            # Choosing it with `sdpa_kernel` would add more host time than a small call has.
            "flash": lambda q, k, v: torch._scaled_dot_product_flash_attention(q, k, v, P, is_causal)[0],
            "cudnn_attention": partial(_on_cudnn, is_causal=is_causal),
        },
    )


def padded_attention(setting: Setting) -> Workload:
    """A bool mask hides the keys beyond each sequence's length, which is from half to full."""
    unmasked = gpu_attention(setting)
    mask = padding_mask(setting.batch[0], setting.rows)[:, None, None].to(setting.device)
    return replace(
        unmasked,
        ours=partial(unmasked.ours, attn_mask=mask),
        stock=partial(unmasked.stock, attn_mask=mask),
        saved_limit=unmasked.saved_limit + mask.numel() * torch.float32.itemsize,
        others={},
    )


def biased_attention(setting: Setting) -> Workload:
    """A learned bias on the scores, shared by the batch, with its gradient."""
    unmasked = gpu_attention(setting)
    size = 1, setting.batch[1], setting.rows, setting.rows
    return replace(
        unmasked,
        inputs=lambda: (*unmasked.inputs(), setting.random(*size)),
        saved_limit=unmasked.saved_limit + math.prod(size) * setting.torch_dtype.itemsize,
        others={},
    )


def attention_shard(setting: Setting) -> Workload:
    """The second half of a larger attention's batch, of its heads and of its queries."""
    unmasked = gpu_attention(setting)
    halves = [*setting.batch, setting.rows]
    size, offset = [*(2 * half for half in halves), setting.rows], [*halves, 0]
    return replace(
        unmasked, ours=partial(unmasked.ours, global_size=size, global_offset=offset), others={"whole": unmasked.ours}
    )


def varlen_attention(setting: Setting, is_causal: bool = False, p: float = P) -> Workload:
    """Packed sequences of log-normal lengths, whose mean is the setting's rows."""
    sequences, heads = setting.batch
    drawn = Lengths(setting.rows, 0.75 * setting.rows, 4 * setting.rows).draw(1, sequences)[0]
    bounds = F.pad(drawn.cumsum(0), (1, 0)) * sequences * setting.rows // drawn.sum()
    offsets, lengths = bounds.to(setting.device, torch.int32), bounds.diff().tolist()
    arguments = offsets, offsets, max(lengths), max(lengths), p, is_causal

    def one_by_one(*inputs: Tensor) -> Tensor:
        parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in inputs), strict=True)
        outputs = [F.scaled_dot_product_attention(q, k, v, None, p, is_causal).transpose(0, 1) for q, k, v in parts]
        return torch.cat(outputs)

    return replace(
        attention(setting),
        inputs=lambda: tuple(setting.random(sum(lengths), heads, setting.width) for _ in range(3)),
        ours=lambda q, k, v: leanops.varlen_attention(q, k, v, *arguments),
        stock=one_by_one,
        saved_limit=attention(setting).saved_limit + offsets.nbytes,
        # torch's public `varlen_attn` has no dropout.
        others={"flash": lambda q, k, v: torch.ops.aten._flash_attention_forward(q, k, v, *arguments, False)[0]},
    )


def _stream(setting: Setting, mixed: bool) -> Setting:
    """The setting of the parameters and the residual: float32 under mixed precision."""
    return replace(setting, dtype="float32") if mixed else setting


def _own_gradient_bytes(setting: Setting, stream: Setting, p: float) -> int:
    """Without a mask or a cast between them, x and the residual share one gradient tensor."""
    return 0 if p == 0 and setting.dtype == stream.dtype else setting.x_bytes


class _FoldedBias(torch.autograd.Function):
    """What a bias costs in `nn.Linear`: nothing forward, where the GEMM adds it, and a sum of the rows backward."""

    @staticmethod
    def forward(_context: object, x: Tensor, _bias: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_context: object, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.sum(0)


def _folded(x: Tensor, bias: Tensor) -> Tensor:
    biased: Tensor = _FoldedBias.apply(x, bias)  # type: ignore[no-untyped-call]
    return biased


def _dropped(x: Tensor, p: float) -> Tensor:
    """TorchScript would run a dropout even at p = 0."""
    return F.dropout(x, p) if p else x


def _on_cudnn(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=P, is_causal=is_causal)
