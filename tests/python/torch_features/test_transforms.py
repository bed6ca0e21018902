"""torch.func, forward AD and second derivatives. In eager mode the kernels give what the transforms must give."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import leanops
from agreement import assert_identical, leaves, random_like
from op_table import KEYED, PREDICTABLE, ROWS, P, each, named, reference_mask
from subjects import CALLS, WITHOUT_CUDNN, seeded

DROPPING = [row for row in WITHOUT_CUDNN if row.drops]
SAMPLES = 3


@pytest.fixture(autouse=True)
def _no_slow_fallback():
    """An op without a batching rule raises, where it would loop over the batch."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def doubles(row, device):
    return row.sample(device=device, dtype=torch.float64)


def few_doubles(row, device):
    return row.sample([min(size, 2) for size in row.shape[:-1]] + [3], device=device, dtype=torch.float64)


def loss_of(call):
    """A scalar whose second derivatives are not zero."""
    return lambda *inputs: sum(output.sin().sum() for output in call(*inputs))


def every(inputs):
    return tuple(range(len(inputs)))


def stacked(inputs):
    return tuple(torch.stack([tensor * (sample + 1) for sample in range(SAMPLES)]) for tensor in inputs)


def eager_grad(loss, *inputs):
    inputs = leaves(inputs)
    return torch.autograd.grad(loss(*inputs), inputs)


def looped(call, *batches):
    results = [call(*(tensor[sample] for tensor in batches)) for sample in range(SAMPLES)]
    return tuple(torch.stack(column) for column in zip(*results, strict=True))


@each(WITHOUT_CUDNN)
def test_grad_equals_backward_under_one_seed(row, device):
    inputs, loss = doubles(row, device), loss_of(row)
    assert_close(seeded(func.grad(loss, every(inputs)), *inputs), seeded(eager_grad, loss, *inputs))


def dual_jvp(call, inputs, tangents):
    with forward_ad.dual_level():
        outputs = call(*map(forward_ad.make_dual, inputs, tangents))
        return tuple(zip(*map(forward_ad.unpack_dual, outputs), strict=True))


@pytest.mark.parametrize("jvp", [func.jvp, dual_jvp], ids=["torch.func", "dual_tensors"])
@each(WITHOUT_CUDNN)
def test_forward_derivatives_equal_those_by_two_backward_passes(row, device, jvp):
    inputs = doubles(row, device)
    tangents = tuple(random_like(inputs))
    assert_close(seeded(jvp, row, inputs, tangents), seeded(torch.autograd.functional.jvp, row, inputs, tangents))


@each(PREDICTABLE)
def test_hessian_equals_that_of_stock_pytorch(row, device):
    row = row.keyed()
    inputs = few_doubles(row, device)
    expected = torch.autograd.functional.hessian(loss_of(row.reference), inputs)
    assert_close(func.hessian(loss_of(row), every(inputs))(*inputs), expected)


@each(ROWS)
def test_second_derivatives_equal_finite_differences(row, device):
    call, inputs = functools.partial(seeded, row), leaves(few_doubles(row, device))
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True, check_fwd_over_rev=row in PREDICTABLE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each(PREDICTABLE)
def test_a_gradient_penalty_trains_every_input(row, device, dtype):
    def penalty_gradients(call, inputs):
        inputs = leaves(inputs)
        grads = torch.autograd.grad(loss_of(call)(*inputs), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    row = row.keyed()
    inputs = row.sample(device=device, dtype=dtype)
    exact = penalty_gradients(row.reference, [tensor.double() for tensor in inputs])
    for actual, expected in zip(penalty_gradients(row, inputs), exact, strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).norm() < 16 * torch.finfo(dtype).eps * expected.norm()


@each(DROPPING)
def test_vmap_refuses_a_draw_unless_told_how(row, device):
    with pytest.raises(RuntimeError, match="randomness error mode"):
        func.vmap(row)(*stacked(doubles(row, device)))


@each(WITHOUT_CUDNN)
def test_per_sample_gradients_with_the_same_randomness_share_eagers_mask(row, device):
    inputs, loss = stacked(doubles(row, device)), loss_of(row)
    actual = seeded(func.vmap(func.grad(loss, every(inputs)), randomness="same"), *inputs)
    assert_close(actual, looped(functools.partial(seeded, eager_grad, loss), *inputs))


@each(DROPPING)
def test_different_randomness_gives_equal_samples_distinct_gradients(row, device):
    x, *others = doubles(row, device)
    per_sample = func.vmap(lambda x: func.grad(loss_of(row))(x, *others), randomness="different")
    grads = per_sample(x.expand(SAMPLES, *x.shape))
    assert len(grads.unique(dim=0)) == SAMPLES


@each(KEYED)
def test_different_randomness_gives_each_sample_its_own_key(row, device):
    inputs = stacked(doubles(row, device))
    keys = seeded(func.vmap(lambda _: leanops.new_key(device), randomness="different"), inputs[0])
    expected = looped(lambda key, *sample: row.keyed(key).reference(*sample), keys, *inputs)
    assert_close(seeded(func.vmap(row, randomness="different"), *inputs), expected)
    assert_close(func.vmap(lambda key, *sample: row.keyed(key)(*sample))(keys, *inputs), expected)


@each(PREDICTABLE)
def test_vmap_runs_along_any_dimension_of_any_one_input(row, device):
    row = row.keyed()
    inputs = doubles(row, device)
    for position, batched in enumerate(stacked(inputs)):

        def call(tensor, position=position):
            return row(*inputs[:position], tensor, *inputs[position + 1 :])

        assert_close(func.vmap(call, in_dims=-1)(batched.movedim(0, -1)), looped(call, batched))


def test_nested_vmaps_over_keys_give_each_its_mask(device):
    keys = torch.stack([leanops.new_key(device) for _ in range(6)])
    size = (3, 5)
    masks = func.vmap(func.vmap(lambda key: leanops.dropout_mask(size, P, key)), in_dims=1)(keys.view(2, 3, 2))
    expected = torch.stack([reference_mask(size, P, key) for key in keys]).view(2, 3, *size).transpose(0, 1)
    assert_identical(masks.cpu(), expected)


def backward_of(row, device):
    """The function from upstream gradients to the inputs' gradients, and a batch for it."""
    inputs = leaves(doubles(row, device))
    outputs = row(*inputs)

    def backward(*upstream, **options):
        return torch.autograd.grad(outputs, inputs, upstream, retain_graph=True, **options)

    return backward, stacked(random_like(outputs))


@each(CALLS)
def test_batched_upstream_gradients_equal_a_loop(row, device):
    backward, upstream = backward_of(row, device)
    assert_close(backward(*upstream, is_grads_batched=True), looped(backward, *upstream))


@each(WITHOUT_CUDNN)
def test_vmap_over_an_eager_backward_equals_a_loop(row, device):
    backward, upstream = backward_of(row, device)
    assert_close(func.vmap(backward)(*upstream), looped(backward, *upstream))


@each(named("cudnn_dropout"))
def test_vmap_over_cudnns_backward_is_refused_by_name(row, device):
    backward, upstream = backward_of(row, device)
    with pytest.raises(ValueError, match=r"leanops.cudnn_dropout: torch.func transforms are not supported"):
        func.vmap(backward)(*upstream)


@each(WITHOUT_CUDNN)
def test_functionalize_changes_nothing(row, device):
    inputs = doubles(row, device)
    assert_close(seeded(func.functionalize(row), *inputs), seeded(row, *inputs))
