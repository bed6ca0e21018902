"""What is particular to `norm`. Its rows in op_table.py give it the shared checks."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leanops
from agreement import assert_agrees, assert_identical, assert_rounds_from, random_like, step
from op_table import DTYPES, each, each_dtype, named

pytestmark = pytest.mark.cpu_kernel

each_kind = pytest.mark.parametrize("kind", ["layer", "rms"])


@each(named("norm", "norm_offset", "norm_bare"))
@each_dtype
def test_out_dtype_sets_that_of_the_result(row, dtype, device):
    for shape, out_dtype in itertools.product([(6, 16), (3, 37)], DTYPES):
        (normed,) = assert_agrees(row.but(out_dtype=out_dtype), row.sample(shape, device=device, dtype=dtype))
        assert normed.dtype == out_dtype


@each_kind
@pytest.mark.parametrize("width", [16, 37, 16392])
def test_a_bias_needs_no_weight(kind, width, device):
    (row,) = named("norm")
    row = row.but(norm=kind)
    x, weight, bias = row.sample((3, width), device=device)
    actual = step(lambda x, bias: (leanops.norm(x, None, bias, **row.options),), [x, bias])
    expected = step(lambda x, bias: row(x, torch.ones_like(weight), bias), [x, bias])
    torch.testing.assert_close(actual, expected)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", ["kernel", "definition"])
def test_the_offset_is_added_to_the_weight_before_any_rounding(kind, dtype, way, device):
    (row,) = named("norm")
    row = row.but(norm=kind, weight_offset=1.0)
    x, weight, bias = row.sample(device=device)
    # So small that in 16 bits, 1 + weight would be 1.
    inputs = x, (weight * 2**-14).to(dtype), bias
    if way == "kernel":
        assert_agrees(row, inputs)
    else:
        assert_rounds_from(torch.func.vjp(row, *inputs)[0][0], row.reference(*inputs)[0])


@pytest.mark.parametrize("offset", [0.1, -2.5])
def test_float64_keeps_every_bit_of_the_offset(offset, device):
    (row,) = named("norm")
    assert_agrees(row.but(weight_offset=offset), row.sample(device=device, dtype=torch.float64))


@each_kind
def test_it_gives_what_the_fused_norm_gives(kind, device):
    (row,) = named("norm")
    row, inputs = row.but(norm=kind), row.sample(device=device)

    def fused(x, weight, bias):
        return leanops.bias_dropout_add_norm(x, None, None, weight, bias, **row.options)[:1]

    torch.testing.assert_close(step(row, inputs), step(fused, inputs))


def test_the_defaults_are_those_of_torchs_layer_norm(device):
    x = torch.randn(5, 24, device=device) / 100
    torch.testing.assert_close(leanops.norm(x), torch.nn.functional.layer_norm(x, [24]))


class LargeResults(TorchDispatchMode):
    """Counts the tensors of one shape that ops return."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            results = result if isinstance(result, (list, tuple)) else [result]
            self.count += sum(tensor is not None and tensor.shape == self.shape for tensor in results)
        return result


@each(named("norm", "norm_offset", "norm_bare"))
def test_each_pass_writes_one_tensor_of_xs_size(row, device):
    inputs = row.sample(device=device)
    upstream = random_like(inputs[:1])
    with LargeResults(inputs[0].shape) as results:
        step(row, inputs, upstream)
    assert results.count == 2


@each(named("norm", "norm_bare"))
def test_the_result_may_be_edited_but_x_may_not(row, device):
    inputs = row.sample(device=device)
    assert_identical(step(lambda *t: (row(*t)[0].mul_(2),), inputs), step(lambda *t: (row(*t)[0] * 2,), inputs))
    x = inputs[0].requires_grad_() * 1
    (normed,) = row(x, *inputs[1:])
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        normed.sum().backward()


@pytest.mark.parametrize("width", [7, 768, 20000])
def test_a_mean_ten_thousand_times_the_spread_does_no_harm(width, device):
    (row,) = named("norm")
    x, *parameters = row.sample((4, width), device=device)
    assert_rounds_from(row(x + 1e4, *parameters)[0], row.reference(x + 1e4, *parameters)[0])


def test_float16_squares_do_not_overflow_on_the_way(device):
    x = torch.full((4, 64), 6e4, dtype=torch.float16, device=device)
    assert_identical(leanops.norm(x, norm="rms"), torch.ones_like(x))
