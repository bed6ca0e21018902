"""Autocast, loss scaling, inference mode, deterministic mode, and tensors that are only shapes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import leanops
from agreement import assert_identical, gradients, leaves
from module_table import WIDTH, batch
from op_table import LinearRow, each
from subjects import CALLS, STATELESS_MODULES, WITHOUT_CUDNN, seeded, seeded_step

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
every_module = pytest.mark.parametrize("row", STATELESS_MODULES, ids=lambda row: row.name)


def after_a_linear(row, device, dtype):
    """Inputs as autocast leaves them: an activation in low precision, and all else in float32."""
    x, *others = row.sample(device=device)
    return (x.to(dtype), *others)


def matmul_adds_the_bias(row):
    if not isinstance(row, LinearRow):
        return False
    return row.op == "lora_linear" or (row.op == "linear" and row.options["activation"] == "relu")


def cast_as_torch_would(row, dtype):
    """The call with autocast's work done by hand: matmuls run in low precision, and all else as it comes."""
    if matmul_adds_the_bias(row):
        row = replace(row, factors=(*row.factors, "bias"))
    return lambda *inputs: row(*row.with_factors_in(dtype, inputs))


@half_dtypes
@each(CALLS)
def test_autocast_casts_only_the_inputs_of_matmuls(row, device, dtype):
    inputs = after_a_linear(row, device, dtype)
    actual = list(seeded_step(torch.autocast(device, dtype)(row.__call__), inputs))
    expected = list(seeded_step(cast_as_torch_would(row, dtype), inputs))
    if matmul_adds_the_bias(row):
        actual[3] = actual[3].to(dtype).float()  # Its gradient is summed straight into float32.
    if device == "cuda" and isinstance(row, LinearRow):
        # There the gradient of each weight may skip its rounding.
        for at in (5, 4, 2) if row.op == "lora_linear" else (2,):
            torch.testing.assert_close(actual.pop(at), expected.pop(at), rtol=torch.finfo(dtype).eps, atol=1e-4)
    assert_identical(actual, expected)


@half_dtypes
@each(WITHOUT_CUDNN)
def test_autocast_does_the_same_under_torch_func(row, device, dtype):
    inputs = after_a_linear(row, device, dtype)
    with torch.autocast(device, dtype):
        actual, _ = seeded(torch.func.vjp, row, *inputs)
    assert_identical(actual, seeded(torch.func.vjp, cast_as_torch_would(row, dtype), *inputs)[0])


@each([row for row in WITHOUT_CUDNN if getattr(row, "op", "") in ("rotary", "gated", "cross_entropy")])
def test_an_op_that_autocast_leaves_alone_takes_the_other_16_bit_dtype_under_torch_func(row, device):
    def with_gradients(*inputs):
        outputs, backward = torch.func.vjp(row, *inputs)
        return (*outputs, *backward(outputs))

    inputs = row.sample(device=device, dtype=torch.float16)
    actual = seeded(torch.autocast(device, torch.bfloat16)(with_gradients), *inputs)
    assert_identical(actual, seeded(with_gradients, *inputs))


def scaled_step(row, device, scale):
    """Trains one float16 step. Returns the change in the first layer's weight, and the next scale."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, device=device), row.build(device))
    before = model[0].weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=scale or 1, enabled=scale is not None)
    with torch.autocast(device, torch.float16, enabled=scale is not None):
        y = model(batch(device))
        loss = F.mse_loss(y.float(), torch.ones(y.shape, device=device))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return model[0].weight.detach() - before, scaler.get_scale()


@pytest.mark.parametrize("row", [row for row in STATELESS_MODULES if row.mask != "cudnn"], ids=lambda row: row.name)
def test_a_scaled_step_follows_the_float32_step(row, device):
    (change, scale), (expected, _) = scaled_step(row, device, 1024), scaled_step(row, device, None)
    assert scale == 1024
    assert (change - expected).norm() < 8 * torch.finfo(torch.float16).eps * expected.norm()


@every_module
def test_an_overflow_reaches_the_scaler_which_skips_the_step(row, device):
    change, scale = scaled_step(row, device, 2.0**40)
    assert scale == 2.0**39
    assert not change.any()


@each(CALLS)
def test_inference_mode_changes_no_bit(row, device):
    inputs = row.sample(device=device)
    expected = seeded(row, *inputs)
    with torch.inference_mode():
        inference_inputs = [tensor.clone() for tensor in inputs]
        assert_identical(seeded(row, *inference_inputs), expected)
        outputs = seeded(row, *leaves(inputs))
    assert_identical(outputs, expected)
    assert all(output.is_inference() for output in outputs)
    assert_identical(seeded(row, *inference_inputs), expected)


@each(CALLS)
def test_enable_grad_does_not_overrule_inference_mode(row, device):
    x, *others = leaves(row.sample(device=device))
    with torch.inference_mode(), torch.enable_grad():
        outputs = seeded(row, x.clone(), *others)
    assert not any(output.requires_grad for output in outputs)
    assert_identical(outputs, seeded(row, x.clone(), *others))


def test_a_write_in_inference_mode_is_noticed_by_an_op_that_saved_x(device):
    x = batch(device)
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    with torch.inference_mode():
        leanops.dropout_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each(CALLS)
def test_deterministic_mode_changes_no_bit(row, device):
    inputs = row.sample(device=device)
    expected = seeded_step(row, inputs)
    torch.set_deterministic_debug_mode("error")
    try:
        assert_identical(seeded_step(row, inputs), expected)
    finally:
        torch.set_deterministic_debug_mode("default")


def described_step(row, inputs):
    """What a compiler must know of each output and gradient."""
    inputs = leaves(inputs)
    outputs = row(*inputs)
    results = (*outputs, *gradients(outputs, inputs, [torch.ones_like(output) for output in outputs]))
    return [(result.shape, result.stride(), result.dtype) for result in results]


def column_major(tensor):
    dims = tuple(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


@pytest.mark.parametrize("layout", [torch.clone, column_major], ids=["row_major", "column_major"])
@each(CALLS)
def test_fake_tensors_get_the_shapes_strides_and_dtypes_of_real_ones_and_draw_nothing(row, device, layout):
    inputs = [layout(tensor) for tensor in row.sample(device=device, dtype=torch.bfloat16)]
    expected, next_key = described_step(row, inputs), seeded(leanops.new_key, device)

    def on_fake_tensors():
        with FakeTensorMode() as mode:
            assert described_step(row, [mode.from_tensor(tensor) for tensor in inputs]) == expected
        return leanops.new_key(device)

    assert_identical(seeded(on_fake_tensors), next_key)


@each(CALLS)
def test_meta_tensors_get_the_shapes_strides_and_dtypes_of_real_ones(row):
    inputs = row.sample(dtype=torch.bfloat16)
    assert described_step(row, [tensor.to("meta") for tensor in inputs]) == described_step(row, inputs)
