"""Every width, row count and rank, on both sides of each size at which a kernel changes its method."""

import pytest
import torch

from agreement import assert_agrees, assert_identical, step
from op_table import MAIN, PREDICTABLE, ROWS, each, each_dtype, named

pytestmark = pytest.mark.cpu_kernel

LAST_DIM = named("dropout", "bias", "fused", "gelu", "layer_norm", "rms_norm", "norm", "norm_offset", "gated")
WIDTHS = {
    "narrow": [1, 2, 7, 8, 9, 15, 17, 31, 33, 63, 64, 65, 255, 256, 257, 511, 512, 513, 520, 1001],
    "of_models": [384, 768, 1024, 1600, 4096, 5120, 8192, 12288],
    "wide": [4097, 8200, 16384, 16385, 16392, 65537],
}
MANY_ROWS = [(70001, 40), (9001, 384), (4300, 1001), (2100, 1024), (2100, 1600)]
MANY_ROWS += [(300, 8200), (280, 12288), (280, 12296), (280, 16392)]


@each(LAST_DIM)
@each_dtype
@pytest.mark.parametrize("widths", WIDTHS)
def test_any_width(row, dtype, widths, device):
    for width in WIDTHS[widths]:
        assert_agrees(row, row.sample((3 if width < 2000 else 2, width), device=device, dtype=dtype))


@each(LAST_DIM)
@each_dtype
def test_any_number_of_rows(row, dtype, device):
    for shape in [(1, 40), (2, 7), (8, 13), (15, 520), (17, 520), (31, 8), (33, 8), (257, 264), (4500, 9), (4500, 16)]:
        assert_agrees(row, row.sample(shape, device=device, dtype=dtype))


@pytest.mark.cuda
@each(LAST_DIM)
@each_dtype
@pytest.mark.parametrize("shape", MANY_ROWS, ids=str)
def test_more_rows_than_a_gpu_takes_at_once(row, dtype, shape):
    assert_agrees(row, row.sample(shape, device="cuda", dtype=dtype))


@pytest.mark.cuda
@each(named("layer_norm", "rms_norm", "norm"))
@pytest.mark.parametrize("shape", [(70001, 64), (2100, 768), (2100, 1024), (300, 8192)], ids=str)
def test_many_rows_of_a_half_input_take_float32_parameters(row, shape):
    x, *others = row.sample(shape, device="cuda")
    assert_agrees(row, [x.bfloat16(), *others])


@each(named("bias_dim0", "bias_dim1", "bias_cublas_dim1"))
@each_dtype
def test_a_bias_may_cover_runs_of_any_length(row, dtype, device):
    for shape in [(5, 3, 1), (5, 3, 2), (2, 300, 8), (9, 5, 63), (9, 5, 64), (3, 7, 65), (2, 3, 256), (3, 2, 9001)]:
        assert_agrees(row, row.sample(shape, device=device, dtype=dtype))


@each(PREDICTABLE)
def test_any_rank(row, device):
    for shape in [(), (1,), (11,), (1, 1), (3, 1), (1, 9), (2, 1, 3, 1, 2, 1, 5), (1,) * 20 + (3, 2)]:
        if len(shape) in row.ranks:
            assert_agrees(row, row.sample(shape, device=device))


# The mean loss of no rows is NaN, as in test_cross_entropy.py.
@each([row for row in ROWS if not row.op.endswith("cross_entropy")])
@pytest.mark.parametrize("shape", [(0, 3, 8), (3, 0, 8), (3, 8, 0), (0, 0)], ids=str)
def test_empty_input_gives_empty_outputs_and_zero_gradients(row, shape, device):
    inputs = row.sample(shape, device=device)
    results = step(row, inputs)
    outputs, grads = results[: -len(inputs)], results[-len(inputs) :]
    expected = [inputs[0].shape, inputs[1].shape] if row.op == "rotary" else [row.result_shape(shape)] * len(outputs)
    assert [(output.numel(), output.shape) for output in outputs] == [(0, size) for size in expected]
    assert_identical(grads, [torch.zeros_like(tensor) for tensor in inputs])


@each(MAIN)
def test_a_meta_tensor_gets_the_shapes_of_a_real_one(row):
    inputs = row.sample(dtype=torch.bfloat16)
    real = row(*inputs)
    meta = row(*(tensor.to("meta") for tensor in inputs))
    assert [(y.shape, y.stride(), y.dtype) for y in meta] == [(y.shape, y.stride(), y.dtype) for y in real]
    assert all(y.is_meta for y in meta)
