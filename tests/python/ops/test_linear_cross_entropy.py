"""What is particular to `linear_cross_entropy`."""

import gc
import math
import re

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, fresh_memory_as_nan, gradients, leaves, random_like, step
from dtensors import R, spread, whole
from op_table import each_dtype, stock_linear_cross_entropy
from ranks import on_ranks

each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
SLICE = {"cpu": 512, "cuda": 2048}
# On a GPU, only a call of this size skips ignored rows.
LARGE = (6000, 512, 12001)


def sample(rows, width, classes, device="cpu", dtype=torch.float32, ignored=0.3):
    """x, weight and bias, for logits of about 3; and the targets."""
    x, weight, bias = (torch.randn(size, device=device) for size in [(rows, width), (classes, width), (classes,)])
    target = torch.randint(classes, (rows,), device=device)
    target[torch.rand(rows, device=device) < ignored] = -100
    return [tensor.to(dtype) for tensor in (x, 3 * weight / max(width, 1) ** 0.5, bias)], target


def ours(target, **options):
    return lambda x, weight, bias=None: (leanops.linear_cross_entropy(x, weight, target, bias, **options),)


def stock(target, **options):
    return lambda x, weight, bias=None: (stock_linear_cross_entropy(x, weight, target, bias, **options),)


def assert_within_twice_stocks_error(inputs, target, upstream=None, **options):
    upstream = upstream or random_like(ours(target, **options)(*inputs))
    with fresh_memory_as_nan():
        actual = step(ours(target, **options), inputs, upstream)
    rounded = step(stock(target, **options), inputs, upstream)
    exact = step(stock(target, **options), [each.double() for each in inputs], [upstream[0].double()])
    for name, our, their, right in zip(["loss", "x", "weight", "bias"], actual, rounded, exact, strict=False):
        assert (our.dtype, our.shape) == (their.dtype, their.shape), name
        # In float64 stock is the reference. Within a few roundings, or on one number, which comes closer is chance.
        roundings = {torch.float64: 64, torch.float32: 4}.get(inputs[0].dtype, 0 if our.dim() else 1 / 16)
        chance = roundings * torch.finfo(inputs[0].dtype).eps * right.norm()
        assert (our - right).norm() <= 2 * (their - right).norm() + chance, name


@each_dtype
@each_reduction
def test_the_error_over_many_slices_is_at_most_twice_stocks(dtype, reduction, device):
    inputs, target = sample(9 * SLICE[device] + 77, 16, 136, device, dtype)
    assert_within_twice_stocks_error(inputs, target, reduction=reduction)


@pytest.mark.cpu_kernel
@each_dtype
@pytest.mark.parametrize(
    "options",
    [{"scale": -0.5}, {"softcap": 2.0}, {"softcap": 1e4}, {"scale": 3.0, "softcap": 30.0, "label_smoothing": 0.1}],
    ids=str,
)
def test_a_scale_and_a_soft_cap(dtype, options, device):
    for classes in (7, 1031, 4203):
        inputs, target = sample(40, 8, classes, device, dtype)
        assert_within_twice_stocks_error(inputs, target, reduction="none", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "classes"), [(8, 131), (131, 136), (133, 1027)])
def test_odd_widths_and_vocabularies(dtype, width, classes, device):
    for rows in (200, 2 * SLICE[device]):
        inputs, target = sample(rows, width, classes, device, dtype)
        assert_within_twice_stocks_error(inputs, target)


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_rows_on_either_side_of_a_slice(extra, device):
    inputs, target = sample(SLICE[device] + extra, 8, 24, device, ignored=0)
    assert_within_twice_stocks_error(inputs, target)


@each_reduction
@pytest.mark.parametrize("rows", [1, 16, 17])
def test_few_rows(reduction, rows, device):
    inputs, target = sample(rows, 64, 50, device, ignored=0)
    assert_within_twice_stocks_error(inputs, target, reduction=reduction, scale=0.5, softcap=4.0)


def test_shifted_hidden_states_and_a_tied_weight(device):
    tokens = torch.randint(50, (3, 300), device=device)

    def through(loss):
        return lambda table: loss(tokens[:, 1:])(table[tokens].sin()[:, :-1], table)

    inputs = [torch.randn(50, 8, device=device, dtype=torch.float64)]
    torch.testing.assert_close(step(through(ours), inputs), step(through(stock), inputs))


@each_reduction
@pytest.mark.parametrize("width", [8, 256], ids=["sliced", "few_rows"])
def test_nan_in_an_ignored_row_has_no_effect(reduction, width, device):
    (x, *others), target = sample(16, width, 24, device)
    target[3] = -100
    spoilt = x.masked_fill((target == -100).unsqueeze(1), math.nan)
    call = ours(target, reduction=reduction)
    assert_identical(step(call, [spoilt, *others]), step(call, [x, *others]))


@each_reduction
@pytest.mark.parametrize("rows", [0, 30])
def test_with_no_row_to_count_it_gives_what_torch_gives(reduction, rows, device):
    inputs, target = sample(rows, 8, 24, device, ignored=1)
    with fresh_memory_as_nan():
        actual = step(ours(target, reduction=reduction), inputs)
    assert_identical(actual, step(stock(target, reduction=reduction), inputs))


def test_a_sum_over_a_count_of_zero_leaves_zero_gradients(device):
    inputs, target = sample(30, 8, 24, device, ignored=1)
    _, *grads = step(ours(target, reduction="sum"), inputs, [torch.tensor(math.inf, device=device)])
    assert not any(grad.any() for grad in grads)


def test_a_bias_of_minus_infinity_rules_a_class_out(device):
    (x, weight, bias), target = sample(150, 8, 131, device, torch.bfloat16)
    bias[100:] = -math.inf
    assert_within_twice_stocks_error([x, weight, bias], target.clamp(max=99))


def test_a_loss_scale_keeps_small_probabilities_in_float16(device):
    (x, weight, bias), target = sample(64, 8, 40, device, torch.float16)
    bias[20:] = -16
    inputs, upstream = [x / 8, weight, bias], torch.tensor(2.0**14, device=device)
    options = {"target": target.clamp(max=19), "reduction": "sum"}
    actual = step(ours(**options), inputs, [upstream])[3][20:]
    expected = step(stock(**options), [each.double() for each in inputs], [upstream.double()])[3][20:]
    torch.testing.assert_close(actual.double(), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [100, 4000])
def test_rescaling_in_place_gives_the_bits_of_a_retained_graph(dtype, rows, device):
    inputs, target = sample(rows, 8, 25, device, dtype)
    inputs = leaves(inputs)
    (loss,) = ours(target)(*inputs)
    retained = torch.autograd.grad(loss / 3, inputs, retain_graph=True)
    assert_identical(torch.autograd.grad(loss / 3, inputs), retained)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_the_upstream_gradient_is_not_rounded_to_16_bits(device):
    inputs, target = sample(20000, 8, 25, device, torch.bfloat16)
    factor = 1 + 2**-8 - 2**-12  # It would round to 1.
    once, scaled = (
        step(ours(target, reduction="sum"), inputs, [torch.tensor(x, device=device)]) for x in (1.0, factor)
    )
    assert (scaled[1].double().norm() / once[1].double().norm()).item() == pytest.approx(factor, abs=2**-9)


def test_two_calls_before_one_backward_add_up(device):
    inputs, target = sample(100, 8, 25, device, torch.float64)

    def twice(loss):
        return lambda *inputs: (loss(target)(*inputs)[0] * loss(target.flip(0), reduction="sum")(*inputs)[0],)

    torch.testing.assert_close(step(twice(ours), inputs), step(twice(stock), inputs))


@pytest.mark.parametrize(
    ("reduction", "trained", "gemms"), [("mean", 2, 3), ("sum", 1, 2), ("none", 2, 4), ("none", 1, 3)]
)
def test_ignored_rows_and_a_frozen_weight_cost_no_gemm(reduction, trained, gemms):
    (x, weight, _), target = sample(700, 8, 24)
    inputs = [x.requires_grad_(), weight.requires_grad_(trained == 2)]
    with FlopCounterMode(display=False) as counter:
        outputs = ours(target, reduction=reduction)(*inputs)
        gradients(outputs, inputs, random_like(outputs))
    assert counter.get_total_flops() == gemms * 2 * (target != -100).sum() * weight.numel()


@each_reduction
def test_no_allocation_is_larger_than_a_slice_of_logits(reduction):
    classes = 256
    inputs, target = sample(6 * SLICE["cpu"], 4, classes)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step(ours(target, reduction=reduction), inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == SLICE["cpu"] * classes * 4


def test_the_op_that_keeps_a_float32_sum_says_so_on_fake_tensors():
    (x, weight, bias), target = sample(2 * SLICE["cpu"], 4, 9, dtype=torch.bfloat16)
    arguments = torch.ones(()), x, weight, target, bias, None, -100, 2, 0.0, 1.0, 0.0, True, True, True, True
    op = torch.ops.leanops._linear_cross_entropy_with_gradients.default
    assert [each.dtype for each in op(*arguments)] == [torch.float32, torch.bfloat16] * 2
    torch.library.opcheck(op, arguments, test_utils="test_faketensor")


@pytest.mark.cuda
@each_reduction
def test_extra_memory_does_not_grow_with_the_rows(reduction):
    def extra_bytes(rows):
        inputs, target = sample(rows, *LARGE[1:], "cuda", torch.bfloat16)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        # Allocated bytes would count whichever cached blocks earlier tests have left, each up to a megabyte too large.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step(ours(target, reduction=reduction), inputs)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - inputs[0].nbytes

    extra_bytes(8192)  # cuBLAS takes its workspaces.
    assert extra_bytes(81920) <= 1.05 * extra_bytes(8192)


@pytest.mark.cuda
@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_large_call_skips_ignored_rows_and_waits_once(reduction, dtype, capfd, recwarn):
    inputs, target = sample(*LARGE, "cuda", dtype)
    call = ours(target, reduction=reduction, softcap=30.0)
    assert_within_twice_stocks_error(inputs, target, reduction=reduction, softcap=30.0)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        step(call, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # A warning from inside `torch.ops` goes to stderr.
    warnings = [capfd.readouterr().err, *(str(each.message) for each in recwarn)]
    assert sum(each.count("called a synchronizing") for each in warnings) == 1
    with FlopCounterMode(display=False) as counter:
        call(*inputs)
    assert counter.get_total_flops() == 2 * (target != -100).sum() * inputs[1].numel()


@pytest.mark.cuda
def test_a_captured_graph_follows_the_targets_of_each_replay():
    inputs, target = sample(*LARGE, "cuda", torch.bfloat16)
    upstream, graph = [torch.tensor(0.5, device="cuda")], torch.cuda.CUDAGraph()
    step(ours(target), inputs, upstream)
    with torch.cuda.graph(graph):
        replayed = step(ours(target), inputs, upstream)
    target.copy_(target.flip(0))
    graph.replay()
    for actual, expected in zip(replayed, step(ours(target), inputs, upstream), strict=True):
        assert (actual - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


@each_reduction
def test_a_compiled_call_stays_one_op_at_any_number_of_rows(reduction, device):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    called = []

    def note(graph, _):
        called.append({str(node.target) for node in graph.graph.nodes if node.op == "call_function"})
        return make_boxed_func(graph)

    def loss(x, weight, bias, target):
        return ours(target, reduction=reduction, softcap=5.0)(x, weight, bias)

    compiled = torch.compile(loss, backend=aot_autograd(fw_compiler=note), fullgraph=True, dynamic=True)
    for rows in (30, 700):
        inputs, target = sample(rows, 8, 24, device)
        actual, expected = (step(lambda *x, f=f, t=target: f(*x, t), inputs) for f in (compiled, loss))
        torch.testing.assert_close(actual, expected)
    forward, backward = called
    assert any("leanops._linear_cross_entropy" in name for name in forward)
    assert not any("mm" in name or "nonzero" in name for name in forward | backward)


BAD_CALLS = [
    ({"target": torch.zeros(3, dtype=torch.int32)}, TypeError, "target must be int64, but got int32"),
    ({"target": torch.zeros(6).long()}, ValueError, "target must have the shape of x [3, 6] without the last"),
    ({"target": torch.tensor([0, 5, -100])}, ValueError, "target must be a class from 0 to 4 or the ignore_index"),
    ({"x": torch.ones(())}, ValueError, "x must have a dimension to multiply along, but it is 0-dim"),
    ({"weight": torch.ones(6, 5)}, ValueError, "weight must be [classes, 6] for x of shape [3, 6], but got [6, 5]"),
    ({"weight": torch.ones(0, 6)}, ValueError, "weight must have at least one class, but got [0, 6]"),
    ({"weight": torch.ones(5, 6).half()}, TypeError, "weight must be float32 like x, but got float16"),
    ({"bias": torch.ones(6)}, ValueError, "bias has 6 elements, but weight has 5 along dim 0"),
    ({"reduction": "max"}, ValueError, 'reduction must be one of "none", "mean", "sum", but got "max"'),
    ({"label_smoothing": 2.0}, ValueError, "label_smoothing must be between 0 and 1, but got 2"),
    ({"scale": math.inf}, ValueError, "scale must be finite, but got inf"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive and finite, but got 0"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive and finite, but got -1"),
    ({"softcap": math.nan}, ValueError, "softcap must be positive and finite, but got nan"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_argument_is_refused(changes, error, message):
    good = {"x": torch.ones(3, 6), "weight": torch.ones(5, 6), "target": torch.zeros(3).long()}
    with pytest.raises(error, match=re.escape(f"leanops.linear_cross_entropy: {message}")):
        leanops.linear_cross_entropy(**good | changes)


@each_reduction
def test_jagged_rows_give_the_loss_of_their_values(reduction, device):
    (inputs, target), offsets = sample(9, 4, 11, device), torch.tensor([0, 3, 3, 9], device=device)

    def through_jagged(x, *others):
        x, nested = (torch.nested.nested_tensor_from_jagged(values, offsets) for values in (x, target))
        (loss,) = ours(nested, reduction=reduction)(x, *others)
        return (loss.values() if reduction == "none" else loss,)

    assert_identical(step(through_jagged, inputs), step(ours(target, reduction=reduction), inputs))


@on_ranks
def test_dtensors_may_shard_the_rows_or_the_classes():
    inputs, target = sample(8, 4, 12)
    for reduction in ("none", "mean"):
        options = {"reduction": reduction, "softcap": 3.0}
        expected = step(stock(target, **options), inputs)
        (upstream,) = random_like(expected[:1])
        for rows, classes in [(R, R), (Shard(0), R), (R, Shard(0))]:
            placed = [spread(tensor, [each]) for tensor, each in zip(inputs, [rows, classes, classes], strict=True)]
            actual = step(ours(spread(target, [rows]), **options), placed, [spread(upstream, [R])])
            torch.testing.assert_close(tuple(map(whole, actual)), expected)
