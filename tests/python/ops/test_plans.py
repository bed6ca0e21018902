"""Plans, which run several steps as one autograd node, against those steps in float64."""

import contextlib
import functools
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import (
    assert_identical,
    assert_rows_round_from,
    fresh_memory_as_nan,
    gradients,
    leaves,
    random_like,
    step,
)
from gpu_profile import kernels_of
from layouts import LAYOUTS
from leaks import after_collecting, failing_to_save, inputs_left_by_checkpoints
from leanops._plans import AttentionOptions, Dropout, HeadNorms, NormOptions, Plan, Rotation, Slot
from op_table import ACTIVATIONS, linear_row, stock_attention
from plans import as_one_call, gemms_of, nodes_behind, run_step
from subjects import seeded

pytestmark = pytest.mark.cpu_kernel

P, KEY = 0.25, torch.tensor([3, 4])
EPS, OFFSET = 1e-2, 0.75


each_with_and_without_norms = pytest.mark.parametrize("has_norms", [False, True], ids=["unnormed", "normed"])
each_rate = pytest.mark.parametrize("p", [P, 0.0])


def normed(heads, weight):
    return F.rms_norm(heads, weight.shape, eps=EPS) * (weight + OFFSET)


def penalty_gradients(function, inputs):
    inputs = leaves(inputs)
    loss = sum(each.sin().sum() for each in function(*inputs))
    penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, inputs, create_graph=True))
    return torch.autograd.grad(penalty, inputs)


# Attention on a fused QKV


class Rotated:
    """Causal attention on rows of query, key and value, of which the first two get RoPE."""

    def __init__(self, device, dtype, heads=4, key_heads=2, length=5, width=16, rotary_dim=8, interleaved=False, p=P):
        self.heads, self.key_heads, self.width, self.interleaved, self.p = heads, key_heads, width, interleaved, p
        self.cos, self.sin = torch.randn(2, length, rotary_dim, device=device, dtype=torch.float64).to(dtype).div(2)
        self.rows = torch.randn(2, length, (heads + 2 * key_heads) * width, device=device).to(dtype)

    def rotation(self, weights):
        return Rotation(self.cos, self.sin, self.interleaved, HeadNorms(*weights, EPS, OFFSET) if weights else None)

    def in_place(self, packed, *weights):
        options = AttentionOptions(dropout=Dropout(self.p, KEY if self.p else None), is_causal=True)
        return run_step("fused_qkv_attention", packed, self.heads, self.key_heads, self.rotation(weights), options)[0]

    def __call__(self, rows, *weights):
        return (self.in_place(rows.clone(), *weights),)

    def weights(self):
        """Those of the norms of query and key."""
        return torch.randn(2, self.width).div(4).to(self.rows).unbind()

    def reference(self, rows, *weights):
        parts = rows.unflatten(-1, (-1, self.width)).transpose(1, 2).split([self.heads, *[self.key_heads] * 2], 1)
        query, key = map(self.apply_rope, map(normed, parts, weights) if weights else parts[:2])
        key, value = (each.repeat_interleave(self.heads // self.key_heads, 1) for each in (key, parts[2]))

        def drop(weights):
            return weights * leanops.dropout_mask(weights.shape, self.p, KEY).to(rows.device) / (1 - self.p)

        return (stock_attention(query, key, value, is_causal=True, drop=drop).transpose(1, 2).flatten(2),)

    def apply_rope(self, heads):
        x, rest = heads.tensor_split([self.cos.size(-1)], -1)
        if self.interleaved:
            across = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            across = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
        return torch.cat([x * self.cos + across * self.sin, rest], -1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key_heads": 4, "rotary_dim": 16, "interleaved": True},
        {"key_heads": 1, "length": 150, "width": 64, "rotary_dim": 64},
        {"length": 70, "p": 0.0},
        {"length": 9, "width": 20, "rotary_dim": 20, "p": 0.0},
        {"heads": 2, "key_heads": 2, "length": 1024, "width": 128, "rotary_dim": 128, "p": 0.0},
        {"heads": 2, "key_heads": 1, "length": 1024, "p": 0.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@each_with_and_without_norms
def test_rotated_attention_is_its_steps(options, dtype, has_norms, device):
    call = Rotated(device, dtype, **options)
    inputs = [call.rows, *(call.weights() if has_norms else ())]
    upstream = [torch.randn(*call.rows.shape[:2], call.heads * call.width, device=device).to(dtype)]
    exact = step(call.reference, [each.double() for each in inputs], [upstream[0].double()])
    for actual, expected in zip(step(call, inputs, upstream), exact, strict=True):
        assert_rows_round_from(actual, expected, roundings=4 if dtype.itemsize == 2 else 32)


def test_16_bit_rows_take_the_float32_cos_and_sin_of_autocast(device):
    call = Rotated(device, torch.float32)
    rows = call.rows.bfloat16()
    upstream = torch.randn(*rows.shape[:2], call.heads * call.width, device=device).bfloat16()
    exact = step(call.reference, [rows.double()], [upstream.double()])
    for actual, expected in zip(step(call, [rows], [upstream]), exact, strict=True):
        assert_rows_round_from(actual, expected, roundings=4)


def test_the_result_of_attention_may_be_edited_in_place(device):
    call = Rotated(device, torch.bfloat16)
    edited = step(lambda rows: (call(rows)[0].mul_(3),), [call.rows])
    assert_identical(edited, step(lambda rows: (call(rows)[0] * 3,), [call.rows]))


@each_with_and_without_norms
@each_rate
def test_rotated_attention_has_second_derivatives_and_batched_gradients(has_norms, p):
    call = Rotated("cpu", torch.float64, heads=2, key_heads=1, length=3, width=4, rotary_dim=4, p=p)
    inputs = leaves([call.rows, *(call.weights() if has_norms else ())])
    with sdpa_kernel(SDPBackend.MATH):
        assert gradcheck(call, inputs, check_batched_grad=True, check_forward_ad=True)
        assert gradgradcheck(call, inputs)


@each_rate
def test_rotated_attention_saves_the_fused_qkv_itself_and_no_rotated_copy(p, device):
    call, saved = Rotated(device, torch.bfloat16, p=p), []
    weight = torch.eye(call.rows.size(-1), device=device, dtype=torch.bfloat16)
    packed = leanops.linear(call.rows.requires_grad_(), weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = call.in_place(packed)
    large = [each for each in saved if each.numel() > call.cos.numel() and each.dtype == packed.dtype]
    assert {each.untyped_storage().data_ptr() for each in large} - {output.data_ptr()} == {packed.data_ptr()}


@each_with_and_without_norms
@each_rate
def test_backward_can_run_twice_and_leaves_its_upstream_gradient_alone(has_norms, p, device):
    call = Rotated(device, torch.bfloat16, rotary_dim=16 if has_norms else 8, p=p)
    (output,) = call(call.rows.requires_grad_(), *(call.weights() if has_norms else ()))
    upstream = torch.randn_like(output)
    before = upstream.clone()
    first, second = (torch.autograd.grad(output, call.rows, upstream, retain_graph=True) for _ in range(2))
    assert_identical((second, upstream), (first, before))


@pytest.mark.parametrize("kept", [[], ["mm"], ["mm", "cat"]], ids=str)
@each_rate
def test_a_fused_qkv_that_a_selective_checkpoint_keeps_is_rotated_once(kept, p, device):
    call = Rotated(device, torch.bfloat16, p=p)
    inputs = [call.rows, torch.randn(2 * call.rows.shape[-1:], device=device).div(10).bfloat16()]

    def block(x, weight):
        y = call.in_place(F.linear(x, weight))
        return (torch.cat([y, 2 * y], -1).sin(),)

    kept = [getattr(torch.ops.aten, name).default for name in kept]
    options = {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, kept)}
    assert_identical(step(functools.partial(checkpoint, block, **options), inputs), step(block, inputs))


def test_a_negated_view_of_cos_or_sin_keeps_its_sign(device):
    call = Rotated(device, torch.float32)
    expected = step(call, [call.rows])
    call.sin = (-call.sin)._neg_view()
    assert_close(step(call, [call.rows]), expected)


@each_rate
def test_cos_and_sin_that_do_not_fit_are_refused_before_anything_is_written(p, device):
    call = Rotated(device, torch.bfloat16, p=p)
    call.cos, packed = call.cos[1:], call.rows.clone()
    with pytest.raises(ValueError, match=r"leanops\.rotary: cos must be"):
        call.in_place(packed)
    assert_identical(packed, call.rows)


# RoPE after norms


class NormedRotary(Rotated):
    """The norms of query and key, and their rotation."""

    def __init__(self, device, dtype, width=64, **options):
        super().__init__(device, dtype, width=width, rotary_dim=options.pop("rotary_dim", width), **options)
        parts = self.rows.unflatten(-1, (-1, width)).transpose(1, 2).split([self.heads, *[self.key_heads] * 2], 1)
        self.inputs = [*parts[:2], *self.weights()]

    def __call__(self, query, key, *weights):
        return run_step("rope", query, key, self.rotation(weights))

    def reference(self, query, key, *weights):
        return tuple(map(self.apply_rope, map(normed, (query, key), weights)))

    def check(self, upstream=lambda grads: grads):
        grads = upstream(random_like(self.inputs[:2]))
        with fresh_memory_as_nan():
            results = step(self, self.inputs, grads)
        wide = [None if each is None else each.double() for each in grads]
        dtype = self.inputs[0].dtype
        for actual, exact in zip(results, step(self.reference, [x.double() for x in self.inputs], wide), strict=True):
            if exact is None:
                assert actual is None
            else:
                assert_rows_round_from(actual, exact, dtype=dtype, roundings=2 if dtype.itemsize == 2 else 32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        *({"width": width, "interleaved": paired} for width in (16, 32, 64, 128, 256, 512) for paired in (False, True)),
        {"heads": 7, "key_heads": 3, "length": 2501, "width": 128},
        {"heads": 1, "key_heads": 1, "length": 1},
        {"width": 48},
        {"rotary_dim": 32},
    ],
    ids=str,
)
def test_normed_rotary_is_its_steps(options, dtype, device):
    NormedRotary(device, dtype, **options).check()


def test_normed_rotary_takes_the_float32_weights_and_cos_and_sin_of_autocast(device):
    call = NormedRotary(device, torch.float32)
    call.inputs[:2] = [each.bfloat16() for each in call.inputs[:2]]
    call.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_normed_rotary_takes_any_layout(layout, device):
    call = NormedRotary(device, torch.bfloat16)
    call.inputs[:2] = [LAYOUTS[layout](each.contiguous()) for each in call.inputs[:2]]
    call.inputs[2] = call.inputs[2].repeat_interleave(2)[1::2]
    call.cos = F.pad(call.cos, (1, 0))[:, 1:]
    call.check(lambda grads: [LAYOUTS[layout](each) for each in grads])


@pytest.mark.parametrize("unused", [0, 1])
def test_either_result_of_normed_rotary_may_go_unused(unused, device):
    call = NormedRotary(device, torch.float32)
    call.check(lambda grads: [None if side == unused else grad for side, grad in enumerate(grads)])


@pytest.mark.parametrize("trained", range(4))
def test_normed_rotary_gives_one_gradient_alone(trained, device):
    call = NormedRotary(device, torch.float32)
    inputs = [each.detach().requires_grad_(index == trained) for index, each in enumerate(call.inputs)]
    results = [function(*inputs) for function in (call, call.reference)]
    losses = [query.sin().sum() + key.cos().sum() for query, key in results]
    assert_close(*(torch.autograd.grad(loss, inputs[trained]) for loss in losses), rtol=1e-4, atol=1e-4)


def test_normed_rotary_has_second_derivatives(device):
    call = NormedRotary(device, torch.float32)
    assert_close(*(penalty_gradients(each, call.inputs) for each in (call, call.reference)), rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
def test_normed_rotary_is_one_kernel_each_way_and_repeats_its_bits():
    call = NormedRotary("cuda", torch.bfloat16, length=3000)
    upstream = random_like(call.inputs[:2])
    kernels = kernels_of(lambda: step(call, call.inputs, upstream))
    assert ["normed_rotary_kernel" in name for name in kernels] == [True, True, False]  # The last adds partial sums.
    assert_identical(step(call, call.inputs), step(call, call.inputs))


def test_a_checkpoint_may_recompute_normed_rotary_under_a_dispatch_mode(device):
    call = NormedRotary(device, torch.float32)
    inputs, upstream = leaves(call.inputs), random_like(call.inputs[:2])
    outputs = checkpoint(call, *inputs, use_reentrant=False)
    with FlopCounterMode(display=False):
        actual = torch.autograd.grad(outputs, inputs, upstream)
    assert_close(actual, step(call, inputs, upstream)[2:], rtol=1e-4, atol=1e-4)


def test_normed_rotary_refuses_a_weight_that_does_not_fit(device):
    call = NormedRotary(device, torch.bfloat16)
    with pytest.raises(ValueError, match=r"leanops\.norm: .*weight.*\b63\b"):
        call(*call.inputs[:3], call.inputs[3][1:])


# A norm beside a residual


def beside_residual(x, weight, bias, centred=True, out_dtype=None):
    """A later step reads x too, so the norm's backward finds a gradient to add to its own."""
    plan = Plan()
    normed = plan.norm(x, NormOptions(weight, bias, "layer" if centred else "rms", 1e-3, 0.0, out_dtype or x.dtype))
    return tuple(plan.run(normed, plan.cast(x, x.dtype)))


@pytest.mark.parametrize("centred", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2]
)
@pytest.mark.parametrize("width", [21, 768])
def test_a_norm_beside_a_residual_adds_both_gradients(centred, dtype, out_dtype, width, device):
    def reference(x, weight, bias):
        normed = F.layer_norm(x, [width], eps=1e-3) if centred else F.rms_norm(x, [width], eps=1e-3)
        return normed * weight + bias, x.clone()

    inputs = [torch.randn(shape, device=device).to(dtype) for shape in ((3, 7, width), width, width)]
    upstream = [torch.randn_like(inputs[0], dtype=each) for each in (out_dtype, dtype)]
    actual = step(functools.partial(beside_residual, centred=centred, out_dtype=out_dtype), inputs, upstream)
    exact = step(reference, [each.double() for each in inputs], [each.double() for each in upstream])
    assert_close(actual, [each.to(ours.dtype) for each, ours in zip(exact, actual, strict=True)])


def test_a_norm_beside_a_residual_has_second_derivatives_and_either_result_may_go_unused():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5), 5, 5)]
    assert gradcheck(beside_residual, inputs, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(beside_residual, inputs)


# A GEMM with an activation


def activated(activation):
    """The op's row, and a call of the step. Unlike the op, the step has the GEMM add the bias, and saves none."""
    row = linear_row("linear", "x weight bias", activation, P).keyed(KEY)
    return row, lambda x, weight, bias: run_step("linear", x, [weight], [bias], None, activation, Dropout(P, KEY))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_bias_may_be_edited_before_backward(activation, device):
    row, call = activated(activation)

    def edited(x, weight, bias):
        outputs = call(x, weight, copy := bias.clone())
        copy.add_(1)
        return outputs

    inputs = row.sample(device=device, dtype=torch.float64)
    assert_close(step(edited, inputs), step(row.stock, inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_bias_has_second_derivatives(activation, device):
    row, call = activated(activation)
    inputs = row.sample(device=device, dtype=torch.float64)
    assert_close(*(penalty_gradients(each, inputs) for each in (call, row.stock)))


# A whole layer


class Layer:
    """A pre-norm decoder layer with an adapter. Its two forms have every step between them."""

    HEADS, WIDTH, HIDDEN, RANK = 2, 16, 24, 3

    def __init__(self, form, device, dtype=torch.float64, p=P, is_keyed=True):
        self.form, self.p = form, p
        self.keys = [torch.tensor([3, site]) if is_keyed else None for site in range(5)]
        self.rotated = Rotated(device, dtype, self.HEADS, self.HEADS, width=self.WIDTH, rotary_dim=self.WIDTH)
        width, hidden = self.HEADS * self.WIDTH, self.HIDDEN
        vectors = ("norm_weight", "norm_bias", "query_bias", "out_bias", "mlp_norm_weight", "down_bias")
        matrices = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        matrices |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        matrices |= {"lora_down": (self.RANK, hidden), "lora_up": (width, self.RANK)}
        tensors = {"x": torch.randn(2, 5, width)} | {name: torch.randn(width) for name in vectors}
        tensors |= {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in matrices.items()}
        self.names, self.inputs = list(tensors), [each.to(device, dtype) for each in tensors.values()]

    def __call__(self, *inputs):
        """The output, and the residual stream after attention."""
        t, plan = dict(zip(self.names, inputs, strict=True)), Plan()
        x, drops = t["x"], [Dropout(self.p, key) for key in self.keys]
        rows = plan.norm(x, NormOptions(t["norm_weight"], t["norm_bias"], "layer", EPS, 0.0, x.dtype))
        rows = plan.linear(self.attend(plan, rows, t, drops[0]), [t["out"]], [None])
        norm = NormOptions(t["mlp_norm_weight"], None, "rms", EPS, 0.0, x.dtype)
        _, total, rows = plan.add_norm(rows, t["out_bias"], x, drops[1], norm, wants_copy=True)
        if self.form == "fused":
            hidden = plan.gate(plan.linear(rows, [t["gate"], t["up"]], [None, None]), True, "silu", drops[2])
            y = plan.linear(hidden, [t["down"]], [t["down_bias"]], total, None, drops[3])
        else:
            hidden = plan.gate(*(plan.linear(rows, [t[name]], [None]) for name in ("gate", "up")), "silu", drops[2])
            y = plan.linear(hidden, [t["down"]], [None])
            y = plan.bias_dropout_add(y, t["down_bias"], plan.cast(total, x.dtype), None, drops[3])
        return tuple(plan.run(plan.lora(hidden, t["lora_down"], t["lora_up"], 0.5, drops[4], base=y), total))

    def attend(self, plan, rows, t, dropout):
        weights, biases = [t["query"], t["key"], t["value"]], [t["query_bias"], None, None]
        rotation, options = self.rotated.rotation(()), AttentionOptions(dropout=dropout, is_causal=True)
        if self.form == "fused":
            return plan.fused_qkv_attention(plan.linear(rows, weights, biases), *[self.HEADS] * 2, rotation, options)
        parts = [plan.linear(rows, [weight], [bias]) for weight, bias in zip(weights, biases, strict=True)]
        sizes, swap = [t["x"].size(0), -1, self.HEADS, self.WIDTH], [0, 2, 1, 3]
        query, key, value = (plan.permute(plan.reshape(part, sizes), swap) for part in parts)
        heads = plan.attention(*plan.rope(query, key, rotation), value, options)
        return plan.reshape(plan.permute(heads, swap), [*sizes[:2], self.HEADS * self.WIDTH])

    def reference(self, *inputs):
        t = dict(zip(self.names, inputs, strict=True))

        def drop(site, x):
            return x * leanops.dropout_mask(x.shape, self.p, self.keys[site]).to(x.device) / (1 - self.p)

        x, width = t["x"], t["x"].shape[-1:]
        rows = F.layer_norm(x, width, eps=EPS) * t["norm_weight"] + t["norm_bias"]
        parts = F.linear(rows, t["query"], t["query_bias"]), F.linear(rows, t["key"]), F.linear(rows, t["value"])
        query, key, value = (part.unflatten(-1, (self.HEADS, -1)).transpose(1, 2) for part in parts)
        query, key = map(self.rotated.apply_rope, (query, key))
        heads = stock_attention(query, key, value, is_causal=True, drop=functools.partial(drop, 0))
        total = x + drop(1, F.linear(heads.transpose(1, 2).flatten(2), t["out"], t["out_bias"]))
        rows = F.rms_norm(total, width, eps=EPS) * t["mlp_norm_weight"]
        hidden = drop(2, F.silu(F.linear(rows, t["gate"])) * F.linear(rows, t["up"]))
        adapter = F.linear(F.linear(drop(4, hidden), t["lora_down"]), t["lora_up"])
        return total + drop(3, F.linear(hidden, t["down"], t["down_bias"])) + 0.5 * adapter, total


@pytest.fixture(params=["fused", "apart"])
def form(request):
    return request.param


@each_rate
def test_a_layer_is_its_steps(form, p, device):
    layer = Layer(form, device, p=p)
    with fresh_memory_as_nan():
        actual = step(layer, layer.inputs)
    assert_close(actual, step(layer.reference, layer.inputs))


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
@each_rate
def test_a_16_bit_layer_is_one_node(form, autocast, p, device):
    layer = Layer(form, device, torch.float32 if autocast else torch.bfloat16, p)
    inputs = leaves(layer.inputs)
    with fresh_memory_as_nan():
        with torch.autocast(device, torch.bfloat16, autocast):
            outputs = layer(*inputs)
        (node,), upstream = nodes_behind(*outputs), random_like(outputs)
        actual = (*outputs, *gradients(outputs, inputs, upstream))
    assert "Plan" in node
    exact = step(layer.reference, [each.double() for each in inputs], [each.double() for each in upstream])
    for name, ours, right in zip(["y", "total", *layer.names], actual, exact, strict=True):
        assert ours.dtype == inputs[0].dtype, name
        assert (ours - right).norm() < 4 * torch.finfo(torch.bfloat16).eps * right.norm(), name


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_layer_that_needs_no_gradient_makes_no_node(form, context, device):
    layer = Layer(form, device)
    inputs = layer.inputs if context is contextlib.nullcontext else leaves(layer.inputs)
    with context():
        outputs = layer(*inputs)
    assert not any(output.requires_grad for output in outputs)
    assert_close(outputs, layer.reference(*layer.inputs))


def test_a_step_that_goes_to_torch_ends_one_node_and_starts_the_next(form, device):
    layer = Layer(form, device, p=0.0)
    with sdpa_kernel(SDPBackend.MATH):
        actual = step(layer, layer.inputs)
    assert sum("Plan" in name for name in nodes_behind(*actual[:2])) == 2
    assert_close(actual, step(layer.reference, layer.inputs))


def test_a_retained_graph_gives_its_gradients_again_and_a_freed_one_raises(form, device):
    layer = Layer(form, device, torch.bfloat16)
    inputs = leaves(layer.inputs)
    outputs = layer(*inputs)
    upstream, before = random_like(outputs), [each.clone() for each in (*inputs, *outputs)]
    passes = [torch.autograd.grad(outputs, inputs, upstream, retain_graph=retains) for retains in (True, True, False)]
    assert_identical(passes[1:], passes[:2])
    assert_identical([*inputs, *outputs, *upstream], before + random_like(outputs))
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(outputs, inputs, upstream)


def test_each_gradient_may_be_asked_for_alone_and_of_either_result(form, device):
    layer = Layer(form, device)
    inputs = leaves(layer.inputs)
    for ours, stock in zip(layer(*inputs), layer.reference(*inputs), strict=True):
        options = {"grad_outputs": random_like([ours]), "retain_graph": True, "allow_unused": True}
        for tensor in inputs:
            assert_close(*(torch.autograd.grad(output, tensor, **options) for output in (ours, stock)))


def test_any_input_may_be_the_only_one_that_is_trained_or_frozen(form, device):
    layer = Layer(form, device)
    for chosen, is_trained in itertools.product(layer.names, [True, False]):
        inputs = [
            x.detach().requires_grad_((name == chosen) == is_trained)
            for name, x in zip(layer.names, layer.inputs, strict=True)
        ]
        ours, stock = layer(*inputs), layer.reference(*inputs)
        # The sum and its norm are one step's results, so both need a gradient if either does.
        sum_needs_one = stock[1].requires_grad or chosen == "mlp_norm_weight"
        assert [y.requires_grad for y in ours] == [True, sum_needs_one], chosen
        upstream = [grad if y.requires_grad else None for y, grad in zip(stock, random_like(stock), strict=True)]
        assert_close(gradients(ours, inputs, upstream), gradients(stock, inputs, upstream))


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
        call()
    return saved


def test_steps_before_the_first_trained_input_save_nothing(form, device):
    layer = Layer(form, device, torch.bfloat16)
    layer.inputs[layer.names.index("lora_up")].requires_grad_()
    assert all(x.size(-1) != layer.inputs[0].size(-1) for x in saved_by(lambda: layer(*layer.inputs)))


def test_a_tensor_that_several_steps_need_is_saved_once(device):
    x, first, second = leaves(torch.randn(3, 4, 4, device=device))
    plan = Plan()
    results = [plan.linear(x, [weight], [None]) for weight in (first, second, first)]
    saved = saved_by(lambda: plan.run(*results))
    assert sorted(each.data_ptr() for each in saved) == sorted(each.data_ptr() for each in (x, first, second))


@pytest.mark.parametrize("name", ["x", "norm_weight", "out", "mlp_norm_weight", "down", "total"])
def test_an_edit_of_what_is_saved_raises_in_backward(form, name, device):
    layer = Layer(form, device)
    inputs = leaves(layer.inputs)
    y, total = layer(*inputs)
    with torch.no_grad():
        (total if name == "total" else inputs[layer.names.index(name)]).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_is_not_saved_may_be_edited(form, device):
    layer = Layer(form, device)

    def edited(function, *inputs):
        copies = dict(zip(layer.names, (each.clone() for each in inputs), strict=True))
        y, _ = function(*copies.values())
        for name in ("query_bias", "out_bias", "down_bias"):
            copies[name].zero_()
        return (y.mul_(3),)

    assert_close(*(step(functools.partial(edited, each), layer.inputs) for each in (layer, layer.reference)))


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@each_rate
def test_a_checkpoint_draws_the_same_masks_again(form, reentrant, p, device):
    layer = Layer(form, device, torch.bfloat16, p, is_keyed=False)

    def trained(call):
        inputs = leaves(layer.inputs)
        outputs = call(*inputs)
        torch.autograd.backward(outputs, random_like(outputs))
        return [*outputs, *(each.grad for each in inputs)]

    recomputed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_identical(seeded(trained, recomputed), seeded(trained, layer))


def checkpointed(call):
    return functools.partial(checkpoint, call, use_reentrant=False)


def test_a_checkpoint_gets_one_tensor_for_all_that_a_layer_saves(form, device):
    layer = Layer(form, device, torch.bfloat16)
    with mock.patch("torch.utils.checkpoint._Holder", wraps=torch.utils.checkpoint._Holder) as holders:
        checkpointed(layer)(*leaves(layer.inputs))
    assert holders.call_count == 1


def feed_forward(x, first, second):
    plan = Plan()
    hidden = plan.linear(x, [first], [None], activation="gelu")
    return tuple(plan.run(plan.linear(hidden, [second], [None], x, None, Dropout(P, KEY))))


@pytest.mark.parametrize(
    ("block", "stops_early", "recomputed"),
    [
        (feed_forward, True, 1),
        (feed_forward, False, 2),
        (lambda *inputs: (feed_forward(*inputs)[0].sin(),), True, 2),
        (lambda x, *weights: feed_forward(*feed_forward(x, *weights), *weights), True, 3),
    ],
    ids=["last", "no_early_stop", "read_later", "two_plans"],
)
def test_a_recomputation_skips_only_a_gemm_that_nothing_reads(block, stops_early, recomputed, device):
    inputs = [torch.randn(shape, device=device) for shape in ((5, 8), (16, 8), (8, 16))]
    with fresh_memory_as_nan(), set_checkpoint_early_stop(stops_early):
        assert_identical(step(checkpointed(block), inputs), step(block, inputs))
        gemms = [gemms_of(functools.partial(step, each, inputs)) for each in (checkpointed(block), block)]
    assert len(gemms[0]) - len(gemms[1]) == recomputed


def test_a_selective_checkpoint_that_keeps_every_op_sees_the_same_ones_twice(device):
    inputs = [torch.randn(shape, device=device) for shape in ((5, 8), (16, 8), (8, 16))]
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    selective = functools.partial(checkpoint, feed_forward, use_reentrant=False, context_fn=contexts)
    assert_identical(step(selective, inputs), step(feed_forward, inputs))


def test_under_a_checkpoint_any_input_may_be_the_only_one_that_is_trained(form, device):
    layer = Layer(form, device)
    for chosen in layer.names:
        inputs = [x.detach().requires_grad_(name == chosen) for name, x in zip(layer.names, layer.inputs, strict=True)]
        with fresh_memory_as_nan():
            outputs = [function(*inputs)[:1] for function in (checkpointed(layer), layer.reference)]
            assert_close(*(gradients(each, inputs, random_like(each)) for each in outputs))


@each_rate
def test_a_checkpointed_layer_has_second_derivatives(form, p, device):
    layer = Layer(form, device, p=p)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(*(penalty_gradients(each, layer.inputs) for each in (checkpointed(layer), layer.reference)))


@pytest.mark.parametrize("pins", [False, True], ids=["", "pinned"])
@each_rate
def test_saved_tensors_may_wait_on_the_cpu(form, pins, p, device):
    layer = Layer(form, device, torch.float32, p)
    with torch.autograd.graph.save_on_cpu(pin_memory=pins):
        actual = step(layer, layer.inputs)
    assert_close(actual, step(layer, layer.inputs), rtol=1e-4, atol=1e-4)


@each_rate
def test_a_layer_has_second_derivatives(form, p, device):
    layer = Layer(form, device, p=p)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(*(penalty_gradients(each, layer.inputs) for each in (layer, layer.reference)))


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f, randomness="same")(torch.stack([x, x.flip(0), -x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap_of_grad": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x)[0].sin().sum()))(torch.stack([x, -x])),
    "batched_grads": lambda f, x: torch.autograd.grad(
        f(x.requires_grad_())[0], x, torch.stack([x.cos(), x.sin()]), is_grads_batched=True
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_layer_may_be_transformed(form, transform, device):
    layer = Layer(form, device)
    x, *parameters = layer.inputs
    assert_close(*(transform(lambda x, f=f: f(x, *parameters), x.clone()) for f in (layer, layer.reference)))


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_each_steps_ops(form, device):
    layer = Layer(form, device, torch.bfloat16)
    with OpNames() as mode:
        actual = step(layer, layer.inputs)
    steps = ("norm", "rotary", "scaled_dot_product_attention", "bias_dropout_add_norm", "gated", "bias_dropout_add")
    assert {f"leanops::_{name}" for name in steps} <= set(mode.names)
    assert {f"leanops::_{name}_backward" for name in ("bias_dropout_add_norm", "bias_dropout_add")} <= set(mode.names)
    for ours, unwatched in zip(actual, step(layer, layer.inputs), strict=True):
        assert (ours - unwatched).norm() < 4 * torch.finfo(torch.bfloat16).eps * unwatched.norm()


def test_a_flop_counter_sees_every_gemm(device):
    def flops_of(function):
        with FlopCounterMode(display=False) as counter:
            step(function, inputs)
        return counter.get_total_flops()

    def planned(x, first, second):
        plan = Plan()
        return plan.run(plan.linear(plan.linear(x, [first], [None], activation="gelu"), [second], [None], x))

    inputs = [torch.randn(shape, device=device) for shape in ((5, 8), (16, 8), (8, 16))]
    assert flops_of(planned) == flops_of(lambda x, first, second: (x + F.gelu(x @ first.T) @ second.T,))


def test_a_tracer_gets_the_steps_and_their_draws(device):
    def planned(x, weight, norm_weight):
        plan = Plan()
        rows = plan.linear(x, [weight], [None], activation="gelu", dropout=Dropout(P))
        return plan.run(
            *plan.add_norm(rows, None, x, Dropout(P), NormOptions(norm_weight, None, "rms", EPS, 0, x.dtype))
        )

    inputs = [torch.randn(shape, device=device) for shape in ((5, 8), (8, 8), 8)]
    compiled = torch.compile(as_one_call(planned), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(seeded(step, compiled, inputs), seeded(step, planned, inputs))


def test_one_plan_serves_calls_of_any_size_whose_backward_passes_wait(device):
    plan, length = Plan(), object()
    run = plan.build(plan.linear(plan.reshape("x", [length, -1]), ["weight"], [None], activation="gelu"))
    weight, *samples = leaves(torch.randn(rows, 4, device=device, dtype=torch.float64) for rows in (3, 2, 6, 2, 2))
    ours = [run([x, weight], [len(x)])[0] for x in samples]
    stock = [F.gelu(F.linear(x, weight)) for x in samples]
    assert_close(*([*ys, *gradients(ys, [weight, *samples], random_like(ys))] for ys in (ours, stock)))


# Adapters of one input


class Adapters:
    """Each has a weight, a down and an up. Views of their results lie between them, as in attention."""

    def __init__(self, ranks, device, dtype):
        shapes = [(67, 24)]
        for at, rank in enumerate(ranks):
            shapes += [(16 + 8 * at, 24), (rank, 24), (16 + 8 * at, rank)]
        self.inputs = [torch.randn(shape, device=device).div(3).to(dtype) for shape in shapes]

    @staticmethod
    def each(parameters):
        """With its scale and its rate."""
        return [(*parameters[3 * at : 3 * at + 3], 1 + at / 2, P * (at != 1)) for at in range(len(parameters) // 3)]

    def __call__(self, x, *parameters):
        plan, results = Plan(), []
        for weight, down, up, scale, p in self.each(parameters):
            y = plan.lora(x, down, up, scale, Dropout(p), weight=weight)
            results.append(plan.cast(plan.reshape(y, [-1, 8]), x.dtype))
        return tuple(plan.run(*results))

    def reference(self, x, *parameters):
        return tuple(
            (x @ weight.T + scale * leanops.dropout(x, p) @ down.T @ up.T).reshape(-1, 8)
            for weight, down, up, scale, p in self.each(parameters)
        )

    def check(self, call, frozen=(), unused=()):
        inputs = [x.detach().requires_grad_(at not in frozen) for at, x in enumerate(self.inputs)]
        wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
        exact = seeded(self.reference, *wide)
        with fresh_memory_as_nan():
            actual = seeded(call, *inputs)
            assert [y.requires_grad for y in actual] == [y.requires_grad for y in exact]
            grads = enumerate(random_like(actual))
            upstream = [grad if at not in unused and exact[at].requires_grad else None for at, grad in grads]
            actual += gradients(actual, inputs, upstream)
        exact += gradients(exact, wide, [None if grad is None else grad.double() for grad in upstream])
        for position, (ours, right) in enumerate(zip(actual, exact, strict=True)):
            assert (ours is None) == (right is None), position
            if right is not None:
                assert (ours - right).norm() < (2 if ours.itemsize == 2 else 32) * torch.finfo(
                    ours.dtype
                ).eps * right.norm(), position


each_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@pytest.mark.parametrize("ranks", [[8, 8], [16, 16, 16], [4, 40, 16], [8] * 7], ids=str)
@pytest.mark.parametrize("wrap", [lambda call: call, checkpointed], ids=["", "checkpointed"])
@each_precision
def test_adapters_of_one_input_each_have_their_own_mask_and_scale(ranks, wrap, dtype, device):
    adapters = Adapters(ranks, device, dtype)
    adapters.check(wrap(adapters))


@pytest.mark.parametrize("frozen", [(1, 4, 7), (0, 1, 4, 7), (0, 4, 5, 6), (2, 6), (0, 7, 8, 9)], ids=str)
@pytest.mark.parametrize("unused", [(), (0,), (1, 2)], ids=str)
@each_precision
def test_adapters_of_one_input_may_be_frozen_or_unused_apart(frozen, unused, dtype, device):
    adapters = Adapters([8, 8, 8], device, dtype)
    for call in (adapters, checkpointed(adapters)):
        adapters.check(call, frozen, unused)


def test_adapters_of_one_input_have_second_derivatives(device):
    adapters = Adapters([3, 5], device, torch.float64)
    assert_close(*(seeded(penalty_gradients, each, adapters.inputs) for each in (adapters, adapters.reference)))


def test_an_adapter_may_be_added_to_another_of_the_same_input(device):
    def chained(x, weight, down, up):
        plan = Plan()
        return plan.run(plan.lora(x, down, up, 2.0, base=plan.lora(x, down, up, 0.5, weight=weight)))

    inputs = Adapters([4], device, torch.float64).inputs
    assert_close(step(chained, inputs), step(lambda x, weight, down, up: (x @ (weight + 2.5 * up @ down).T,), inputs))


@pytest.mark.cuda
@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or later"
)
def test_adapters_of_one_input_share_their_launches():
    def launches(ranks):
        adapters = Adapters(ranks, "cuda", torch.bfloat16)
        return sum("lora" in name for name in kernels_of(lambda: step(adapters, adapters.inputs)))

    assert 0 < launches([8, 8, 8]) < 3 * launches([8])


# Leaks


@pytest.mark.parametrize("runs_backward", [False, True], ids=["forward", "backward"])
def test_many_steps_leave_no_tensor(form, runs_backward, device):
    layer, storages = Layer(form, device, torch.bfloat16, is_keyed=False), []

    def train():
        inputs = [each.clone().requires_grad_() for each in layer.inputs]
        outputs = layer(*inputs)
        tensors = [*inputs, *outputs]
        if runs_backward:
            tensors += gradients(outputs, inputs, random_like(outputs))
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in tensors)

    for _ in range(20):
        train()
    assert after_collecting(lambda: sum(not storage.expired() for storage in storages)) == 0


def test_backward_frees_what_was_saved_while_the_results_live(form, device):
    layer, storages = Layer(form, device, torch.bfloat16, is_keyed=False), []
    inputs = leaves(layer.inputs)

    def pack(x):
        storages.append((x.untyped_storage().data_ptr(), StorageWeakRef(x.untyped_storage())))
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        outputs = layer(*inputs)
    outputs[0].sum().backward()
    held = {each.untyped_storage().data_ptr() for each in (*inputs, *outputs, layer.rotated.cos, layer.rotated.sin)}
    assert [storage for address, storage in storages if address not in held and not storage.expired()] == []


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
def test_checkpointed_layers_leave_no_tensor(form, reentrant, device):
    layer = Layer(form, device, torch.bfloat16, is_keyed=False)
    assert inputs_left_by_checkpoints(layer, layer.inputs, use_reentrant=reentrant) == 0


def test_a_hook_may_raise_at_any_saved_tensor(form, device):
    layer = Layer(form, device, torch.bfloat16)
    for position in itertools.count():
        inputs = leaves(layer.inputs)
        with failing_to_save(position) as shapes:
            layer(*inputs)
        inputs = list(map(weakref.ref, inputs))
        assert after_collecting(lambda refs=inputs: sum(ref() is not None for ref in refs)) == 0, position
        if len(shapes) <= position:
            break


def test_a_step_that_is_refused_leaves_no_tensor(form, device):
    layer = Layer(form, device, torch.bfloat16)
    inputs = leaves([*layer.inputs[:-1], layer.inputs[-1][1:]])
    with pytest.raises(ValueError, match=r"^leanops\.lora_linear: "):
        layer(*inputs)
    inputs = list(map(weakref.ref, inputs))
    assert after_collecting(lambda: sum(ref() is not None for ref in inputs)) == 0


# Refusals


def cast(source, target):
    return "cast", source, torch.float32, target


BAD_DESCRIPTIONS = {
    "unknown_step": ([("fold", 0, 1)], [1], "there is no step fold"),
    "too_few_fields": ([cast(0, 1)[:-1]], [1], "must have 3 fields, but got 2"),
    "too_many_fields": ([(*cast(0, 1), 2)], [1], "must have 3 fields, but got 4"),
    "reads_a_later_result": ([cast(2, 1), cast(0, 2)], [1], "step 0 must read a slot that has been written, but got 2"),
    "reads_its_own_result": ([cast(1, 1)], [1], "step 0 must read a slot that has been written, but got 1"),
    "reads_past_the_end": ([cast(3, 1)], [1], "step 0 must read a slot that has been written, but got 3"),
    "reads_before_the_start": ([cast(-2, 1)], [1], "step 0 must read a slot that has been written, but got -2"),
    "writes_an_input": ([cast(0, 0)], [0], "step 0 must write a new slot, but got 0"),
    "writes_twice": ([cast(0, 1), cast(0, 1)], [1], "step 1 must write a new slot, but got 1"),
    "writes_past_the_end": ([cast(0, 3)], [0], "step 0 must write a new slot, but got 3"),
    "unwritten_output": ([cast(0, 1)], [2], "an output must be a slot that has been written, but got 2"),
    "output_past_the_end": ([cast(0, 1)], [3], "an output must be a slot that has been written, but got 3"),
    "no_slot_as_output": ([cast(0, 1)], [-1], "an output must be a slot that has been written, but got -1"),
}


@pytest.mark.parametrize(("steps", "outputs", "message"), BAD_DESCRIPTIONS.values(), ids=BAD_DESCRIPTIONS)
def test_a_bad_description_is_refused(steps, outputs, message):
    with pytest.raises(ValueError, match=rf"^leanops\.plan: .*{message}"):
        torch.classes.leanops._Plan([True, False, False], tuple(steps), outputs)


@pytest.mark.parametrize(("tensors", "numbers"), [(0, 1), (2, 1), (1, 0), (1, 2)])
def test_a_call_must_give_each_tensor_and_number(tensors, numbers):
    plan = Plan()
    run = plan.build(plan.cast(plan.reshape("x", [object()]), torch.float64))
    with pytest.raises(
        ValueError, match=rf"^leanops\.plan: .*1 tensors and 1 numbers, but got {tensors} and {numbers}"
    ):
        run([torch.ones(4)] * tensors, [4] * numbers)


def attention_with(x, rotation, heads=1):
    return "fused_qkv_attention", x.repeat(1, 3), heads, heads, rotation, AttentionOptions()


BAD_STEPS = {
    "foreign_slot": (lambda x: ("cast", Slot(5), x.dtype), ValueError, "plan: step 0 must read"),
    "unknown_activation": (lambda x: ("gate", x, x, "swish"), ValueError, "plan: activation must"),
    "cast_to_integers": (lambda x: ("cast", x, torch.int64), TypeError, "plan: dtype must"),
    "cast_of_integers": (lambda x: ("cast", x.long(), x.dtype), TypeError, "plan: x must"),
    "rate": (lambda x: ("gate", x, x, "silu", Dropout(1.5)), ValueError, "gated: p must"),
    "joined_activation": (
        lambda x: ("linear", x, [x, x], [None] * 2, None, "gelu"),
        ValueError,
        "linear: an activation",
    ),
    "adapter_on_nothing": (lambda x: ("lora", x, x, x, 1.0), ValueError, "lora_linear: it needs either"),
    "no_heads": (lambda x: attention_with(x, Rotation(), 0), ValueError, "scaled_dot_product_attention: "),
    "uneven_heads": (lambda x: attention_with(x, Rotation(), 3), ValueError, "scaled_dot_product_attention: "),
    "one_head_norm": (
        lambda x: attention_with(x, Rotation(x, x, norms=HeadNorms(x[0]))),
        ValueError,
        ".*need each other",
    ),
    "norms_without_rope": (lambda x: attention_with(x, Rotation(norms=HeadNorms(*x[:2]))), ValueError, ".*and cos"),
}


@pytest.mark.parametrize(("describe", "error", "message"), BAD_STEPS.values(), ids=BAD_STEPS)
def test_a_bad_step_is_refused(describe, error, message):
    with pytest.raises(error, match=rf"^leanops\.{message}"):
        run_step(*describe(torch.ones(4, 4)))
