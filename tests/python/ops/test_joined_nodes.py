"""The private ops that join several steps of a converted block in one autograd node, against those steps in float64."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, assert_rows_round_from, fresh_memory_as_nan, leaves, random_like, step
from gpu_profile import kernels_of
from layouts import LAYOUTS
from op_table import stock_attention

pytestmark = pytest.mark.cpu_kernel

ops, P, KEY = torch.ops.leanops, 0.25, torch.tensor([3, 4])
EPS, OFFSET = 1e-2, 0.75


each_with_and_without_norms = pytest.mark.parametrize("has_norms", [False, True], ids=["unnormed", "normed"])
each_rate = pytest.mark.parametrize("p", [P, 0.0])


def normed(heads, weight):
    return F.rms_norm(heads, weight.shape, eps=EPS) * (weight + OFFSET)


class Rotated:
    """Causal attention on rows of query, key and value, of which the first two get RoPE."""

    def __init__(self, device, dtype, heads=4, key_heads=2, length=5, width=16, rotary_dim=8, interleaved=False, p=P):
        self.heads, self.key_heads, self.width, self.interleaved, self.p = heads, key_heads, width, interleaved, p
        self.cos, self.sin = torch.randn(2, length, rotary_dim, device=device, dtype=torch.float64).to(dtype).div(2)
        self.rows = torch.randn(2, length, (heads + 2 * key_heads) * width, device=device).to(dtype)

    def in_place(self, packed, *weights):
        rotation = self.cos, self.sin, self.interleaved, *((*weights, EPS, OFFSET) if weights else ())
        key = KEY if self.p else None
        return ops._packed_attention(
            packed, self.heads, None, None, self.p, True, None, key, None, None, self.key_heads, *rotation
        )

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


class NormedRotary(Rotated):
    """The norms of query and key, and their rotation."""

    def __init__(self, device, dtype, width=64, **options):
        super().__init__(device, dtype, width=width, rotary_dim=options.pop("rotary_dim", width), **options)
        parts = self.rows.unflatten(-1, (-1, width)).transpose(1, 2).split([self.heads, *[self.key_heads] * 2], 1)
        self.inputs = [*parts[:2], *self.weights()]

    def __call__(self, query, key, *weights):
        return ops._normed_rotary(query, key, self.cos, self.sin, self.interleaved, *weights, EPS, OFFSET)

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

    def penalty_gradients(function):
        inputs = leaves(call.inputs)
        loss = sum(each.sin().sum() for each in function(*inputs))
        penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, inputs, create_graph=True))
        return torch.autograd.grad(penalty, inputs)

    assert_close(penalty_gradients(call), penalty_gradients(call.reference), rtol=1e-3, atol=1e-3)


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


def beside_residual(x, weight, bias, centred=True, out_dtype=None):
    return ops._norm_beside_residual(x, weight, bias, centred, 1e-3, out_dtype or x.dtype)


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
