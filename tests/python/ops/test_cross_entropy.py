"""What is particular to `cross_entropy`."""

import math
import re

import pytest
import torch
from torch.distributed.tensor import Partial, Shard
from torch.fx.experimental.proxy_tensor import make_fx

import leanops
from agreement import assert_identical, assert_rounds_from, fresh_memory_as_nan, random_like, step
from dtensors import R, spread, whole
from layouts import LAYOUTS, laid_out
from op_table import each_dtype, stock_cross_entropy
from programs import run_python
from ranks import on_ranks

pytestmark = pytest.mark.cpu_kernel

each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
each_smoothing = pytest.mark.parametrize("smoothing", [0.0, 0.1])


def sample(shape, device, dtype=torch.float32):
    """The first and the last class are targets, and so is -100."""
    target = torch.randint(shape[-1], shape[:-1], device=device)
    target.view(-1)[:3] = torch.tensor([0, shape[-1] - 1, -100][: target.numel()])
    return (3 * torch.randn(shape, device=device)).to(dtype), target


def ours(target, **options):
    return lambda logits: (leanops.cross_entropy(logits, target, **options),)


def exact_loss(logits, target, reduction="mean", label_smoothing=0.0):
    """With smoothing, torch's own float64 gradient of a wide row is hundreds of roundings off, so this redoes that."""
    loss = stock_cross_entropy(logits, target, reduction=reduction)
    if not label_smoothing:
        return loss
    counted = target != -100
    uniform = (logits.logsumexp(-1) - logits.mean(-1)) * counted
    reduced = {"none": uniform, "sum": uniform.sum(), "mean": uniform.sum() / counted.sum()}[reduction]
    return (1 - label_smoothing) * loss + label_smoothing * reduced


def assert_agrees_with_torch(logits, target, upstream=lambda grad: grad, **options):
    grad = upstream(*random_like(ours(target, **options)(logits)))
    with fresh_memory_as_nan():
        loss, gradient = step(ours(target, **options), [logits], [grad])
    exact = step(lambda x: (exact_loss(x, target, **options),), [logits.double()], [grad.double()])
    compute, case = torch.promote_types(logits.dtype, torch.float32), f"{list(logits.shape)} by {logits.stride()}"
    assert (loss.dtype, gradient.dtype, gradient.is_contiguous()) == (compute, logits.dtype, True)
    assert_rounds_from(loss, exact[0], f"the loss of {case}", compute=compute)
    assert_rounds_from(gradient, exact[1], f"the gradient of {case}", compute=compute)
    # Most of a wide row's gradient is far below that check's absolute slack.
    stored, is_small = torch.finfo(logits.dtype), exact[1].abs() < 1e-4
    if not options.get("label_smoothing") and logits.size(-1) > 100:
        tolerances = {"rtol": stored.eps + 256 * torch.finfo(compute).eps, "atol": stored.tiny}
        torch.testing.assert_close(gradient[is_small].double(), exact[1][is_small], **tolerances)


@each_dtype
@each_smoothing
def test_any_number_of_classes(dtype, smoothing, device):
    for classes in [1, 2, 7, 8, 9, 63, 64, 79, 88, 255, 1023, 1024, 1025, 4096, 4097, 8200, 50257]:
        logits, target = sample((9 if classes < 9000 else 4, classes), device, dtype)
        assert_agrees_with_torch(logits, target, reduction="none", label_smoothing=smoothing)


@each_dtype
def test_every_class_may_be_the_target(dtype, device):
    logits, _ = sample((203, 203), device, dtype)
    assert_agrees_with_torch(laid_out(logits, padding=[5]), torch.arange(203, device=device), reduction="sum")


@each_dtype
@pytest.mark.parametrize("classes", [21, 200, 4203])
def test_rows_may_start_at_any_element(dtype, classes, device):
    logits, target = sample((9, classes), device, dtype)
    for offset, padding in [(0, 1), (0, -classes % 64), (1, 0), (3, 8), (4, 2), (7, 5)]:
        assert_agrees_with_torch(laid_out(logits, padding=[padding], offset=offset), target, reduction="sum")


@each_reduction
@each_smoothing
@pytest.mark.parametrize("rows", [1, 33, 2051])
def test_any_number_of_rows(reduction, smoothing, rows, device):
    logits, target = sample((rows, 19), device, torch.bfloat16)
    assert_agrees_with_torch(logits, target, reduction=reduction, label_smoothing=smoothing)


@each_reduction
def test_shifted_logits_and_labels_are_saved_as_the_views_that_they_are(reduction, device):
    logits, target = sample((3, 6, 301), device, torch.bfloat16)
    logits, target, saved = logits[:, :-1], target[:, 1:], []
    assert_agrees_with_torch(logits, target, reduction=reduction)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ours(target, reduction=reduction)(logits.requires_grad_())
    assert saved[0].untyped_storage().nbytes() == logits.numel() * logits.element_size()
    assert saved[1].data_ptr() == target.data_ptr()


@pytest.mark.parametrize("shape", [(4, 5, 11), (2, 3, 4, 11)], ids=str)
def test_the_target_and_the_gradient_may_have_any_strides(shape, device):
    logits, target = sample(shape, device)
    for strided in (target.mT.contiguous().mT, target.repeat_interleave(2, -1)[..., ::2], target[:1].expand_as(target)):
        for reduction in ("none", "mean"):
            assert_agrees_with_torch(logits, strided, reduction=reduction)
    assert_agrees_with_torch(logits, target, LAYOUTS["reversed"], reduction="none")


@each_dtype
@pytest.mark.parametrize("hidden", [-math.inf, "lowest"], ids=str)
def test_classes_may_be_ruled_out(dtype, hidden, device):
    logits, target = sample((5, 9001), device, dtype)
    logits[:, :8500] = torch.finfo(dtype).min if hidden == "lowest" else hidden
    assert_agrees_with_torch(logits, target.clamp(min=8500), reduction="none")


@pytest.mark.parametrize("offset", [-1e4, 1e4, -1e7, -1e9, torch.finfo(torch.float32).min])
def test_a_common_offset_costs_no_precision(offset, device):
    logits, target = sample((5, 300), device)
    assert_agrees_with_torch(logits + offset, target, reduction="none")


@pytest.mark.parametrize("special", [math.inf, math.nan], ids=str)
@pytest.mark.parametrize("classes", [40, 5000])
def test_an_overflow_spoils_its_own_row_unless_that_is_ignored(special, classes, device):
    logits, target = sample((4, classes), device, torch.float16)
    call = ours(target, reduction="none")
    expected = [result.detach() for result in step(call, [logits])]
    for result in expected:
        result[1] = math.nan
    for column in (0, classes // 2, -1):
        spoilt = logits.clone()
        spoilt[1:3, column] = special
        assert_identical(step(call, [spoilt]), expected)
        outputs, backward = torch.func.vjp(call, spoilt)
        torch.testing.assert_close([*outputs, *backward(tuple(random_like(outputs)))], expected, equal_nan=True)


@each_reduction
@pytest.mark.parametrize("rows", [0, 3])
def test_with_no_row_to_count_it_gives_what_torch_gives(reduction, rows, device):
    logits, target = torch.randn(rows, 8, device=device), torch.full((rows,), 2, device=device)
    options = {"reduction": reduction, "ignore_index": 2}
    expected = step(lambda x: (stock_cross_entropy(x, target, **options),), [logits])
    assert_identical(step(ours(target, **options), [logits]), expected)


def test_the_mean_of_many_rows_repeats_exactly_on_any_number_of_threads(device):
    logits, target = sample((70001, 5), device)
    assert_agrees_with_torch(logits, target)
    first, threads = step(ours(target), [logits]), torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_identical(step(ours(target), [logits]), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("bad", [-1, 6, 2**32, -(2**63)])
def test_a_target_out_of_range_is_refused_on_the_cpu(bad):
    message = f"leanops.cross_entropy: target must be a class from 0 to 5 or the ignore_index -100, but got {bad}"
    with pytest.raises(ValueError, match=message):
        leanops.cross_entropy(torch.ones(3, 6), torch.tensor([0, -100, bad]))


@pytest.mark.cuda
def test_a_target_out_of_range_fails_an_assertion_on_a_gpu():
    script = """
import torch, leanops
try:
    leanops.cross_entropy(torch.ones(3, 6).cuda(), torch.tensor([0, -100, 2**32]).cuda()).item()
except RuntimeError as error:
    print(error)
"""
    output = run_python("-c", script)
    assert "device-side assert" in output
    assert "leanops.cross_entropy: target must be a class" in output


BAD_CALLS = [
    ({"target": torch.zeros(3, dtype=torch.int32)}, TypeError, "target must be int64, but got int32"),
    ({"target": torch.zeros(3, 6)}, TypeError, "target must be int64, but got float32"),
    ({"target": torch.zeros(6).long()}, ValueError, "target must have the shape of logits [3, 6] without the last"),
    ({"target": torch.zeros(3, device="meta").long()}, ValueError, "target is on meta, but logits is on cpu"),
    ({"logits": torch.ones(())}, ValueError, "logits must have a dimension of classes"),
    ({"logits": torch.ones(3, 0)}, ValueError, "logits must have at least one class, but got [3, 0]"),
    ({"reduction": "max"}, ValueError, 'reduction must be one of "none", "mean", "sum", but got "max"'),
    ({"label_smoothing": 1.0000001}, ValueError, "label_smoothing must be between 0 and 1, but got 1.0000001"),
    ({"label_smoothing": math.nan}, ValueError, "label_smoothing must be between 0 and 1, but got nan"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_argument_is_refused(changes, error, message):
    with pytest.raises(error, match=re.escape(f"leanops.cross_entropy: {message}")):
        leanops.cross_entropy(**{"logits": torch.ones(3, 6), "target": torch.zeros(3).long()} | changes)


@each_reduction
def test_jagged_rows_give_the_loss_of_their_values(reduction, device):
    (logits, target), offsets = sample((9, 11), device), torch.tensor([0, 3, 3, 9], device=device)

    def through_jagged(logits):
        nested = [torch.nested.nested_tensor_from_jagged(values, offsets) for values in (logits, target)]
        loss = leanops.cross_entropy(*nested, reduction=reduction)
        return (loss.values() if reduction == "none" else loss,)

    assert_identical(step(through_jagged, [logits]), step(ours(target, reduction=reduction), [logits]))


@each_reduction
@on_ranks
def test_dtensors_count_the_rows_of_all_ranks(reduction):
    logits, target = sample((3, 7, 10), "cpu")
    options = {"reduction": reduction, "label_smoothing": 0.1}
    expected = step(lambda x: (stock_cross_entropy(x, target, **options),), [logits])
    (upstream,) = random_like(expected[:1])
    # The second call of a kind takes a shortcut.
    for placements in 2 * [[R], [Shard(0)], [Shard(1)], [Shard(2)], [Partial()], [Shard(0), Shard(1)]]:
        replicated = [R] * len(placements)
        call = ours(spread(target, replicated), **options)
        actual = step(call, [spread(logits, placements)], [spread(upstream, replicated)])
        torch.testing.assert_close(tuple(map(whole, actual)), expected)


@on_ranks
def test_a_mean_that_was_traced_on_ordinary_tensors_refuses_dtensors():
    logits, target = sample((8, 10), "cpu")
    graph = make_fx(lambda logits, target: leanops.cross_entropy(logits, target))(logits, target)
    with pytest.raises(TypeError, match=r"leanops\.cross_entropy: .* cannot sum the rows of a DTensor"):
        graph(spread(logits, [Shard(0)]), spread(target, [Shard(0)]))
