"""The rules for inf and NaN in docs/api.md."""

import math

import pytest
import torch

import leanops
from agreement import assert_identical, random_like, step
from op_table import KEY, KEYED, PREDICTABLE, P, each, each_dtype, named, reference_mask

pytestmark = pytest.mark.cpu_kernel

each_special = pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan], ids=str)
SHAPES = [(8, 32), (7, 13)]


def planted(tensor, special):
    """A copy with `special` in every third column of the second and the last row."""
    tensor = tensor.clone()
    tensor[([1, -1], slice(None, None, 3))[: tensor.dim()]] = special
    return tensor


@each(named("dropout", "dropout_in_place", "fused_bare"))
@each_dtype
@each_special
def test_a_dropped_inf_or_nan_becomes_nan_in_both_directions(row, dtype, special, device):
    x = torch.full((7, 13), special, dtype=dtype, device=device)
    kept = reference_mask(x.shape, P, torch.tensor(KEY)).to(device)
    assert_identical(step(row.keyed(), [x], [x]), [torch.where(kept, x, math.nan)] * 2)


# Stock RMSNorm gives zeros beside an inf. Ours does not, as the next test shows.
@each([row for row in PREDICTABLE if row.op != "value" and row.options.get("norm") != "rms"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("where", ["input", "gradient"])
def test_inf_and_nan_reach_the_elements_that_they_reach_in_stock_pytorch(row, dtype, where, device):
    row = row.keyed()
    for shape in SHAPES:
        for special in (math.inf, -math.inf, math.nan):
            x, *others = row.sample(shape, device=device, dtype=dtype)
            upstream = random_like(row(x, *others))
            if where == "input":
                x = planted(x, special)
            else:
                upstream[0] = planted(upstream[0], special)
            ours = step(row, [x, *others], upstream)
            stock = step(row.stock, [t.cpu().double() for t in (x, *others)], [t.cpu().double() for t in upstream])
            assert_identical([t.isfinite().cpu() for t in ours], [t.isfinite() for t in stock])


@each(named("layer_norm", "rms_norm", "norm", "norm_offset"))
@each_dtype
@each_special
def test_a_norm_spreads_an_overflow_over_its_own_row_only(row, dtype, special, device):
    row = row.keyed()
    for width in (13, 1024):
        x, *others = row.sample((4, width), device=device, dtype=dtype)
        expected = row(x, *others)[0]
        x[1, -1], expected[1] = special, math.nan
        assert_identical(row(x, *others)[0], expected)


# An adapter leaves its base, as test_lora_linear.py shows.
@each([row for row in KEYED if row.op != "lora_linear"])
@each_dtype
def test_dropping_everything_leaves_zeros_or_the_residual(row, dtype, device):
    inputs = row.sample(device=device, dtype=dtype)
    results = step(row.but(p=1.0), inputs)
    residual = dict(zip(row.inputs, inputs, strict=True)).get(
        "residual", inputs[0].new_zeros(row.result_shape(row.shape))
    )
    assert_identical(results[-len(inputs) - 1], residual)
    assert not results[-len(inputs)].any()


@each_special
def test_dropping_everything_still_shows_an_overflow(special, device):
    assert leanops.dropout(torch.full((9,), special, device=device), 1.0).isnan().all()


@each_dtype
def test_a_zero_keeps_its_sign(dtype, device):
    x = torch.tensor([-0.0, 0.0, -1.0, 1.0] * 8, dtype=dtype, device=device)
    for y in (leanops.dropout(x, P), leanops.bias_dropout_add(x), leanops.value(x)):
        assert_identical(y.signbit(), x.signbit())


@each_dtype
def test_subnormal_numbers_are_not_flushed(dtype, device):
    x = torch.full((32,), torch.finfo(dtype).tiny / 8, dtype=dtype, device=device)
    assert leanops.dropout(x, 0.5).max().item() == 2 * x[0].item() > 0
    assert leanops.bias_add(x, x).max().item() == 2 * x[0].item()
