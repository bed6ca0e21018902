"""What is particular to `lora_linear`, and to the step of a plan that takes the base's output."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from agreement import (
    assert_agrees,
    assert_identical,
    assert_rows_round_from,
    fresh_memory_as_nan,
    gradients,
    leaves,
    random_like,
    step,
)
from gpu_profile import kernels_of
from leanops._plans import Dropout
from op_table import KEY, P, each_dtype, lora_row, named, reference_mask
from plans import as_one_call, run_step
from random_state import untouched_generators

(ROW,) = named("lora")
ROW = ROW.keyed()
each_half = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


def added(base, x, down, up, scale=1.0, p=0.0, key=None):
    return run_step("lora", x, down, up, scale, Dropout(p, key), base=base)[0]


def sized(out, rank, p=P, bias=True):
    return lora_row("lora", bias=bias, p=p, out_width=lambda _: out, rank=rank).keyed()


def with_base_in(dtype, inputs):
    """A 16-bit model with float32 adapters."""
    *base, down, up = inputs
    return [*(tensor.to(dtype) for tensor in base), down, up]


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        call()
    return saved


# Values


@each_half
@pytest.mark.parametrize("rank", [0, 1, 8, 16, 17, 32, 33, 64, 65, 200])
def test_any_rank(rank, half, device):
    row = sized(72, rank)
    assert_agrees(row, with_base_in(half, row.sample((3, 23, 40), device=device)))


# On a GPU these end inside a vector, a warp tile, a warp's columns, a block's columns and a block's rows.
@pytest.mark.parametrize(
    "sizes", [(1, 8, 8), (31, 24, 1032), (65, 1048, 40), (200, 520, 584), (130, 131, 139), (2100, 32, 64)], ids=str
)
@pytest.mark.parametrize("rank", [16, 24, 64])
@pytest.mark.parametrize("p", [0.0, P])
def test_any_size(sizes, rank, p, device):
    row = sized(sizes[2], rank, p, bias=p == 0)
    assert_agrees(row, with_base_in(torch.bfloat16, row.sample(sizes[:2], device=device)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_inputs_may_be_frozen(dtype, device):
    inputs = with_base_in(dtype, ROW.sample(device=device))
    for count in range(1, len(inputs)):
        for needed in itertools.combinations(ROW.inputs, count):
            assert_agrees(ROW, inputs, needed=needed, case=str(needed))


@pytest.mark.parametrize("offset", [(0, 0, 0), (2, 5, 8), (1, 3, 5)], ids=str)
@pytest.mark.parametrize("size", [(9, 37, 72), (9, 50, 80), (9, 50, 81)], ids=str)
def test_a_window_of_x(size, offset, device):
    offset = [min(start, whole - part) for start, whole, part in zip(offset, size, (3, 37, 72), strict=True)]
    row = sized(40, 16).but(global_size=size, global_offset=offset)
    assert_agrees(row, with_base_in(torch.bfloat16, row.sample((3, 37, 72), device=device)))


@each_half
def test_each_pass_has_exactly_the_mask_of_dropout(half, device):
    """Identities for adapters let every element show. So many of them include draws that tie in their high half."""
    rows, width, p = 8192, 64, 0.5 + 2**-17
    x, down, up = leaves(
        [torch.ones(rows, width, device=device, dtype=half), *[torch.eye(width, device=device) for _ in range(2)]]
    )
    y = leanops.lora_linear(x, x.new_zeros(width, width), None, down, up, p=p, key=torch.tensor(KEY))
    kept = reference_mask(x.shape, p, torch.tensor(KEY)).to(device)
    assert torch.equal(y != 0, kept)
    assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0] != 0, kept)


@each_dtype
def test_it_draws_as_dropout_does(dtype, device):
    x, weight, bias, down, up = ROW.sample(device=device, dtype=dtype)
    torch.manual_seed(5)
    ours = [leanops.lora_linear(x, weight, bias, down, up, 2.0, P) for _ in range(2)], leanops.new_key(device)
    torch.manual_seed(5)
    for y in ours[0]:
        x64, weight64, bias64, down64, up64 = (tensor.double() for tensor in (x, weight, bias, down, up))
        exact = F.linear(x64, weight64, bias64) + 2 * leanops.dropout(x64, P) @ down64.T @ up64.T
        assert_rows_round_from(y, exact, roundings=32 if dtype.itemsize > 2 else 4)
    assert torch.equal(leanops.new_key(device), ours[1])


@each_half
@pytest.mark.parametrize("x_is_16_bit", [False, True])
def test_under_autocast_the_error_is_at_most_twice_the_stock_codes(half, x_is_16_bit, device):
    row = sized(136, 16)
    x, *others = row.sample((4, 40, 128), device=device)
    inputs = [x.to(half) if x_is_16_bit else x, *others]

    def stock(x, weight, bias, down, up):
        dropped = leanops.dropout(x.float(), P, key=row.options["key"])
        return (F.linear(x, weight, bias) + F.linear(F.linear(dropped, down), up) * row.options["scale"],)

    ours, theirs = (step(torch.autocast(device, half)(lambda *t, f=call: f(*t)), inputs) for call in (row, stock))
    exact = step(row.reference, [tensor.double() for tensor in inputs], [random_like(ours[:1])[0].double()])
    assert [tensor.dtype for tensor in ours] == [half, *(tensor.dtype for tensor in inputs)]
    for mine, other, wanted in zip(ours, theirs, exact, strict=True):
        assert (mine - wanted).norm() <= 2 * (other - wanted).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_dropped_inf_is_not_lost(dtype, device):
    x, _, _, down, up = ROW.sample((8, 16), device=device, dtype=dtype)
    row, column = (~reference_mask(x.shape, P, torch.tensor(KEY))).nonzero()[0].tolist()
    x[row, column] = math.inf
    y = added(x.new_zeros(8, len(up)), x, down, up, p=P, key=torch.tensor(KEY))
    assert y.isnan().all(-1).tolist() == y.isnan().any(-1).tolist() == [each == row for each in range(8)]


@each_dtype
def test_dropping_everything_leaves_the_base(dtype, device):
    x, weight, _, down, up = ROW.sample(device=device, dtype=dtype)
    base = F.linear(x, weight)
    y, _, *grads = step(lambda *inputs: (added(*inputs, p=1.0),), [base, x, down, up])
    assert_identical(y, base)
    assert not any(grad.any() for grad in grads)


# The node


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_one_node(dtype, device):
    inputs = leaves(with_base_in(dtype, ROW.sample(device=device)))
    with torch.autocast(device, torch.bfloat16):
        (y,) = ROW(*inputs)
    assert {id(node.variable) for node, _ in y.grad_fn.next_functions if node} == set(map(id, inputs))


@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_only_large_thing_saved_is_x_in_the_gemms_dtype(x_dtype, device):
    row = sized(128, 16, bias=False)
    x, weight, down, up = row.sample((512, 256), device=device)
    x, weight, (down, up) = x.to(x_dtype).requires_grad_(), weight.bfloat16(), leaves([down, up])
    with torch.autocast(device, torch.bfloat16):
        saved = saved_by(lambda: row(x, weight, down, up))
    (large,) = (tensor for tensor in saved if tensor.numel() > 16 * len(x) and tensor is not weight)
    assert (large.shape, large.dtype) == (x.shape, torch.bfloat16)
    assert (large.data_ptr() == x.data_ptr()) == (x_dtype == torch.bfloat16)


def test_x_is_not_saved_if_only_up_is_trained(device):
    x, weight, bias, down, up = ROW.sample(device=device, dtype=torch.bfloat16)
    saved = saved_by(lambda: ROW(x.requires_grad_(), weight, bias, down, up.requires_grad_()))
    assert x.data_ptr() not in [tensor.data_ptr() for tensor in saved]


@each_half
def test_a_gradient_penalty_goes_through_the_downcast_copies(half, device):
    def penalty_gradients(call, inputs):
        inputs = leaves(inputs)
        (y,) = call(*inputs)
        first = torch.autograd.grad(y.double().sin().mean(-1).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    inputs = ROW.sample(device=device)
    ours = penalty_gradients(torch.autocast(device, half)(lambda *tensors: ROW(*tensors)), inputs)
    for mine, exact in zip(ours, penalty_gradients(ROW.reference, inputs), strict=True):
        assert (mine - exact).norm() <= 8 * torch.finfo(half).eps * exact.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_16_bit_step_changes_no_bit(reentrant, device):
    def run(wrap):
        torch.manual_seed(0)
        inputs = leaves(with_base_in(torch.bfloat16, ROW.sample(device=device)))
        y = wrap(lambda *tensors: leanops.lora_linear(*tensors, 2.0, P), *inputs)
        y.backward(*random_like([y]))
        return y, [tensor.grad for tensor in inputs]

    assert_identical(run(lambda *call: checkpoint(*call, use_reentrant=reentrant)), run(lambda f, *inputs: f(*inputs)))


@pytest.mark.cuda
def test_a_large_step_repeats_bit_for_bit_and_writes_no_dropped_copy():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the adapter's own kernels need Ampere or later")
    row = sized(2048, 16, bias=False)
    inputs = with_base_in(torch.bfloat16, row.sample((4100, 1024), device="cuda"))
    assert_agrees(row, inputs)
    first = step(row, inputs)
    for _ in range(10):
        assert_identical(step(row, inputs), first)
    ours = [name for name in kernels_of(lambda: step(row, inputs, first[:1])) if "leanops" in name]
    assert len(ours) == 6
    assert all("lora" in name for name in ours)


# On a given base


@each_dtype
@pytest.mark.parametrize("dtype_of_base", [torch.float32, torch.bfloat16], ids=str)
def test_the_adapter_is_added_to_a_base_in_its_dtype(dtype, dtype_of_base, device):
    x, weight, bias, down, up = ROW.sample(device=device)
    inputs = leaves([F.linear(x, weight, bias).to(dtype_of_base), x.to(dtype), down, up])
    before, wide = inputs[0].clone(), leaves([tensor.double() for tensor in inputs])
    with fresh_memory_as_nan():
        y = added(*inputs, 1.5, P, key=torch.tensor(KEY))
        upstream = random_like([y])
        actual = gradients([y], inputs, upstream)
    exact = wide[0] + 1.5 * leanops.dropout(wide[1], P, key=torch.tensor(KEY)) @ wide[2].T @ wide[3].T
    assert y.dtype == dtype_of_base
    assert_identical(inputs[0], before)
    coarsest = max(dtype, dtype_of_base, key=lambda each: torch.finfo(each).eps)
    for mine, wanted in zip([y, *actual], [exact, *gradients([exact], wide, [upstream[0].double()])], strict=True):
        assert_rows_round_from(mine, wanted, dtype=coarsest, roundings=4 if coarsest.itemsize == 2 else 32)


def test_the_added_form_has_every_derivative_and_compiles(device):
    x, weight, bias, down, up = ROW.sample((3, 4), device=device, dtype=torch.float64)
    inputs, key = leaves([F.linear(x, weight, bias), x, down, up]), torch.tensor(KEY, device=device)

    def call(*tensors):
        return added(*tensors, 1.5, P, key=key)

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs)
    compiled = torch.compile(as_one_call(added), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs, 1.5, P, key), call(*inputs))


# Refusals


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": (9, 5)}, ValueError, "weight must be [out, 6] for x of shape [4, 6], but got [9, 5]"),
        ({"down": (6, 3)}, ValueError, "down must be [rank, 6] for x of shape [4, 6], but got [6, 3]"),
        ({"down": (6,)}, ValueError, "down must be [rank, 6] for x of shape [4, 6], but got [6]"),
        ({"up": (3, 9)}, ValueError, "up must be [out, rank], which is [9, 3], but got [3, 9]"),
        ({"up": (9, 2)}, ValueError, "up must be [out, rank], which is [9, 3], but got [9, 2]"),
        ({"bias": (6,)}, ValueError, "bias has 6 elements"),
        ({"x": ()}, ValueError, "x must have a dimension to multiply along"),
        ({"scale": math.inf}, ValueError, "scale must be finite, but got inf"),
        ({"weight": torch.zeros(9, 6).half()}, TypeError, "weight must be float32 like x, but got float16"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_operands_that_do_not_fit(changes, error, message):
    row = lora_row("lora", rank=3)
    changes = {name: torch.zeros(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    with untouched_generators("cpu"), pytest.raises(error, match=re.escape(f"leanops.lora_linear: {message}")):
        leanops.lora_linear(**row.arguments(*row.sample((4, 6))) | changes)


@pytest.mark.parametrize("shape", [(), (9,), (1, 9), (2, 2, 9)], ids=str)
def test_a_base_with_other_rows(shape):
    x, _, _, down, up = ROW.sample((4, 6))
    with untouched_generators("cpu"), pytest.raises(ValueError, match="base must have the rows of x"):
        added(torch.zeros(shape), x, down, up, p=P)


@each_dtype
@pytest.mark.parametrize("width", [1, 2])
def test_a_narrow_row_is_right_to_a_few_roundings_of_its_terms(width, dtype, device):
    for rows in [(16,), (5, 24), (9, 24, 8)] * 4:
        inputs = [each.to(dtype) for each in ROW.sample((*rows, width), device=device)]
        upstream = random_like(ROW(*inputs))
        exact, terms = (
            step(ROW.reference, [size(x.double()) for x in inputs], [size(upstream[0].double())])
            for size in (torch.clone, torch.abs)
        )
        for actual, right, total in zip(step(ROW, inputs, upstream), exact, terms, strict=True):
            assert ((actual - right).abs() <= 4 * torch.finfo(dtype).eps * (total + 1e-3)).all()
