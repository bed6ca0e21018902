"""What is particular to attention. The shared checks run over its rows in the tables."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import leanops
from agreement import assert_identical, fresh_memory_as_nan, leaves, random_like, rounding_check, step
from layouts import LAYOUTS
from leanops.distributed import shard_batch
from op_table import KEY, P, each_dtype, reference_mask, stock_attention
from random_state import untouched_generators

attention = leanops.scaled_dot_product_attention
on_each_cpu_level = pytest.mark.cpu_kernel


def normal(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def ours(p=P, **options):
    options = {"dropout_key": torch.tensor(KEY), **options}
    return lambda *inputs: (attention(*inputs, dropout_p=p, **options),)


def assert_matches_float64(inputs, p=P, upstream=lambda grad: grad, **options):
    """`inputs` all get gradients. A mask that is to get none goes among the options."""

    def drop(weights):
        return weights * reference_mask(weights.shape, p, torch.tensor(KEY)).to(weights.device) / (1 - p)

    def definition(*wide):
        return (stock_attention(*wide, **options, drop=drop, stored=actual),)

    with fresh_memory_as_nan():
        grads = [upstream(*random_like(ours(p, **options)(*inputs)))]
        actual = step(ours(p, **options), inputs, grads)
    expected = step(definition, [tensor.double() for tensor in inputs], [grads[0].double()])
    check = rounding_check("scaled_dot_product_attention", inputs[:3])
    for name, result, exact in zip(["output", "query", "key", "value", "attn_mask"], actual, expected, strict=False):
        terms = max(actual[0].numel() / max(exact.numel(), 1), 1)
        check(result, exact, f"{name} of {[x.shape for x in inputs]}", terms=terms)
    return actual


@on_each_cpu_level
@each_dtype
@pytest.mark.parametrize("is_causal", [False, True])
def test_any_lengths_and_widths_on_both_sides_of_a_tile(dtype, is_causal, device):
    sizes = [(1, 1, 1, 1), (7, 17, 3, 5), (192, 128, 16, 16), (193, 129, 8, 40), (400, 45, 33, 7), (390, 530, 64, 64)]
    for queries, keys, width, value_width in sizes:
        shapes = (2, queries, width), (2, keys, width), (2, keys, value_width)
        assert_matches_float64(normal(*shapes, device=device, dtype=dtype), is_causal=is_causal)


@on_each_cpu_level
@pytest.mark.parametrize("kind", ["bool", "additive", "learned"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_masks_broadcast_along_any_dimensions(kind, is_causal, device):
    weights = (2, 3, 200, 140)
    shapes = [(), (140,), (200, 140), (200, 1), (2, 1, 1, 140), (3, 200, 140), (2, 1, 200, 140), weights]
    for shape in shapes:
        *inputs, mask = normal((2, 3, 200, 8), (2, 3, 140, 8), (2, 3, 140, 8), shape, device=device)
        if kind == "learned":
            assert_matches_float64([*inputs, mask], is_causal=is_causal)
        else:
            assert_matches_float64(inputs, attn_mask=mask > -1 if kind == "bool" else mask, is_causal=is_causal)


@on_each_cpu_level
@each_dtype
def test_a_learned_mask_has_the_dtype_of_query_or_float32(dtype, device):
    for mask_dtype in (dtype, torch.float32):
        inputs = normal(*[(5, 7, 9, 8)] * 3, device=device, dtype=dtype)
        *_, grad = assert_matches_float64([*inputs, torch.randn(9, 9, device=device, dtype=mask_dtype)])
        assert grad.dtype == mask_dtype


@on_each_cpu_level
@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (2, 2), (2, 3), (6, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_groups_of_query_heads_share_a_key_and_value(key_heads, value_heads, dtype, device):
    shapes = (2, 6, 9, 8), (2, key_heads, 11, 8), (2, value_heads, 11, 4)
    assert_matches_float64(normal(*shapes, device=device, dtype=dtype), enable_gqa=True)


@pytest.mark.parametrize(
    "batches",
    [((), (), ()), ((3,), (), ()), ((1, 2), (5, 1), (2,)), ((), (2, 3), (2, 3)), ((2, 1, 3), (4, 3), (1, 1, 1))],
    ids=str,
)
def test_batch_dimensions_broadcast(batches, device):
    assert_matches_float64(normal(*((*batch, 5, 4) for batch in batches), device=device))


@on_each_cpu_level
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_may_have_any_layout(layout, device):
    inputs = [LAYOUTS[layout](x) for x in normal(*[(2, 3, 20, 16)] * 3, (2, 3, 20, 20), device=device)]
    assert_matches_float64(inputs, upstream=LAYOUTS[layout])


def test_heads_split_off_a_row_join_again_without_a_copy(device):
    heads = torch.randn(2, 5, 3, 4, 8, device=device).permute(2, 0, 3, 1, 4).unbind()
    output, *_ = assert_matches_float64(heads)
    assert output.transpose(1, 2).is_contiguous()


@on_each_cpu_level
@pytest.mark.parametrize("scale", [0.0, -0.5, 0.7])
def test_the_scale_is_any_number(scale, device):
    assert_matches_float64(normal(*[(2, 30, 4)] * 3, device=device), scale=scale)


@on_each_cpu_level
def test_scores_too_large_to_exponentiate_are_fine(device):
    ramp = torch.arange(600.0, device=device)
    for mask in (ramp, -ramp):
        query, key, value = normal((2, 9, 4), (2, 600, 4), (2, 600, 4), device=device, dtype=torch.float64)
        assert_matches_float64([query * 0, key, value], attn_mask=mask * 2)
        assert_matches_float64([query.float() * 0, key.float(), value.float()], attn_mask=mask * 2)


@on_each_cpu_level
@pytest.mark.parametrize("fill", [False, -math.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_fully_masked_row_gives_what_torch_gives(fill, device):
    inputs = normal((2, 4, 8), (2, 300, 8), (2, 300, 8), device=device)
    mask = torch.full((4, 300), True if fill is False else 0.0, device=device)
    mask[1] = mask[2, :270] = fill
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = step(lambda *x: (F.scaled_dot_product_attention(*x, mask),), inputs)
    torch.testing.assert_close(step(ours(1e-12, attn_mask=mask), inputs), expected)


@on_each_cpu_level
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_score_that_is_not_finite_spoils_its_own_row_and_reaches_the_gradients(poison, device):
    mask = torch.zeros(4, 300, device=device)
    mask[1, 5] = poison
    output, grad_query, *others = step(ours(attn_mask=mask), normal((4, 8), (300, 8), (300, 8), device=device))
    for result in (output, grad_query):
        assert result.isnan().all(-1).tolist() == result.isnan().any(-1).tolist() == [False, True, False, False]
    assert all(grad.isnan().all() for grad in others)


@pytest.mark.parametrize("empty", range(6), ids=["batch", "heads", "queries", "keys", "width", "value_width"])
def test_an_empty_dimension_gives_the_definition(empty, device):
    batch, heads, queries, keys, width, value_width = (0 if dim == empty else 3 for dim in range(6))
    shapes = [(batch, heads, *last) for last in [(queries, width), (keys, width), (keys, value_width)]]
    assert_matches_float64(normal(*shapes, device=device))


def test_everything_dropped_gives_zeros(device):
    assert not any(result.any() for result in step(ours(1.0), normal(*[(2, 5, 4)] * 3, device=device)))


def test_only_the_gradients_that_are_needed_are_computed(device):
    inputs = normal((4, 5, 8), (2, 6, 8), (2, 6, 8), (5, 6), device=device)
    call = ours(enable_gqa=True)
    output, *all_grads = step(call, inputs)
    for position, expected in enumerate(all_grads):
        some = [x.detach().requires_grad_(index == position) for index, x in enumerate(inputs)]
        assert_identical(torch.autograd.grad(call(*some), some[position], random_like([output]))[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("heads", [1, 6])
def test_no_bit_depends_on_the_number_of_threads(dtype, heads):
    inputs = normal((heads, 90 * heads, 64), (1, 520, 64), (1, 520, 64), (90 * heads, 520), dtype=dtype)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(step(ours(), inputs))
    finally:
        torch.set_num_threads(before)
    assert_identical(results[1:], results[:1] * 2)


@on_each_cpu_level
def test_shards_by_batch_head_and_query_join_to_the_whole(device):
    query, key, value = inputs = normal((3, 4, 10, 8), (3, 4, 13, 8), (3, 4, 13, 8), device=device)
    (whole,) = ours()(*inputs)
    for window in itertools.product([slice(0, 1), slice(1, 3)], [slice(0, 3), slice(3, 4)], [slice(3, 10)]):
        call = ours(global_size=(3, 4, 10, 13), global_offset=[*(part.start for part in window), 0])
        torch.testing.assert_close(call(query[window], key[window[:2]], value[window[:2]])[0], whole[window])
    (rows,) = ours(global_size=(10, 13), global_offset=(3, 0))(query[0, 0, 3:], key[0, 0], value[0, 0])
    torch.testing.assert_close(rows, whole[0, 0, 3:])


@pytest.mark.parametrize("scripted", [False, True], ids=["eager", "scripted"])
def test_a_sharded_module_finds_the_batch_in_any_operand(scripted, device):
    query, key = normal((2, 5, 8), (4, 2, 7, 8), device=device)
    module = leanops.nn.ScaledDotProductAttention(P, portable=True)
    torch.manual_seed(1)
    whole = module(query, key, key)
    shard_batch(module, 1, 2, dim=1)
    torch.manual_seed(1)
    torch.testing.assert_close((torch.jit.script(module) if scripted else module)(query, key[2:], key[2:]), whole[2:])


def test_the_module_passes_every_argument_on_and_drops_only_in_training(device):
    inputs = normal((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (5, 7), device=device)
    module, options = leanops.nn.ScaledDotProductAttention(P), {"is_causal": True, "scale": 0.2, "enable_gqa": True}
    for training, p in [(True, P), (False, 0.0)]:
        torch.manual_seed(1)
        expected = attention(*inputs, p, **options)
        torch.manual_seed(1)
        assert_identical(module.train(training)(*inputs, **options), expected)


def test_without_dropout_it_is_torchs_function_and_draws_nothing(device):
    inputs = normal(*[(2, 3, 9, 8)] * 3, device=device)
    with untouched_generators(device):
        for options in [{}, {"is_causal": True, "scale": 0.3}]:
            expected = F.scaled_dot_product_attention(*inputs, **options)
            assert_identical([attention(*inputs, **options), *ours(0.0, **options)(*inputs)], [expected] * 2)


@pytest.mark.parametrize("shape", [(9,), (7, 9), (2, 1, 1, 9)], ids=str)
def test_without_dropout_it_takes_the_same_masks(shape, device):
    *inputs, mask = normal((2, 3, 7, 8), (2, 3, 9, 8), (2, 3, 9, 8), shape, device=device)
    for attn_mask, is_causal in itertools.product([mask, mask > -1], [False, True]):
        options = {"attn_mask": attn_mask, "is_causal": is_causal}
        torch.testing.assert_close(ours(0.0, **options)(*inputs), ours(1e-12, **options)(*inputs))


@each_dtype
def test_without_dropout_a_float32_mask_works_with_queries_of_any_dtype(dtype, device):
    inputs = normal(*[(2, 3, 128, 64)] * 3, device=device, dtype=dtype)
    (mask,) = normal((128, 128), device=device)
    expected = stock_attention(*[x.double() for x in inputs], attn_mask=mask.double(), drop=lambda weights: weights)
    torch.testing.assert_close(attention(*inputs, mask).double(), expected, rtol=0.03, atol=0.03)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 32), (torch.bfloat16, 136), (torch.float16, 20)], ids=str)
def test_a_gpu_without_a_key_runs_torchs_kernel_for_what_flash_does_not_support(dtype, width):
    inputs, outputs = normal(*[(2, 3, 64, width)] * 3, device="cuda", dtype=dtype), []
    for function in (attention, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        outputs.append(function(*inputs, dropout_p=P))
    assert_identical(*outputs)


@pytest.mark.cuda
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_gpu_gives_the_cpus_result_over_many_blocks_in_linear_memory(is_causal):
    inputs = normal((2, 8, 6001, 8), (2, 2, 6010, 8), (2, 2, 6010, 8), (2, 1, 1, 6010))
    call, upstream = ours(is_causal=is_causal, enable_gqa=True), random_like(inputs[:1])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    on_gpu = step(call, [x.cuda() for x in inputs], [upstream[0].cuda()])
    assert torch.cuda.max_memory_allocated() - before < 2**30  # The weights alone would take over 2 GiB.
    torch.testing.assert_close(on_gpu, step(call, inputs, upstream), check_device=False, rtol=1e-4, atol=1e-3)


def test_autocast_casts_as_for_torchs_function(device):
    inputs = normal(*[(2, 3, 9, 8)] * 3, (9, 9), device=device)
    inputs[1] = inputs[1].bfloat16()
    with torch.autocast(device, torch.bfloat16):
        output, *grads = step(ours(), inputs)
        assert attention(*inputs).dtype == torch.bfloat16
        assert ours()(*(x.double() for x in inputs))[0].dtype == torch.float64
    expected, *expected_grads = step(ours(), [x.bfloat16() for x in inputs])
    assert_identical(
        [output, *grads], [expected, *(grad.to(x.dtype) for grad, x in zip(expected_grads, inputs, strict=True))]
    )


def test_first_and_second_derivatives_in_both_modes_are_right_with_every_option(device):
    inputs = leaves(normal((4, 3, 2), (2, 3, 2), (1, 3, 1), (3, 3), device=device, dtype=torch.float64))
    call = ours(is_causal=True, enable_gqa=True, scale=0.9)
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


BAD_ARGUMENTS = [
    ({"query": zeros(8)}, ValueError, r"query must have at least 2 dimensions, but its shape is \[8\]"),
    ({"query": zeros(2, 4, 5, 8).long()}, TypeError, "query must be float32, .* but got int64"),
    ({"key": zeros(2, 4, 6, 8).half()}, TypeError, "key must be float32 like query, but got float16"),
    ({"value": zeros(2, 4, 6, 3, device="meta")}, ValueError, "value is on meta, but query is on cpu"),
    ({"key": zeros(2, 4, 6, 7)}, ValueError, r"key must be as wide as query .* but got \[2, 4, 6, 7\]"),
    ({"value": zeros(2, 4, 7, 3)}, ValueError, r"value must be as long as key .* but got \[2, 4, 7, 3\]"),
    ({"key": zeros(3, 4, 6, 8)}, ValueError, "query .* do not broadcast along dim -4$"),
    ({"key": zeros(2, 2, 6, 8)}, ValueError, "query .* do not broadcast along dim -3; .* enable_gqa"),
    ({"key": zeros(2, 3, 6, 8), "enable_gqa": True}, ValueError, "key has 3 heads, which must divide query's 4"),
    ({"value": zeros(2, 0, 6, 3), "enable_gqa": True}, ValueError, "value has 0 heads"),
    ({"key": zeros(6, 8), "enable_gqa": True}, ValueError, "enable_gqa needs a dimension of heads"),
    ({"attn_mask": zeros(6, 5)}, ValueError, r"attn_mask must broadcast to .* \[2, 4, 5, 6\], but got \[6, 5\]"),
    ({"attn_mask": zeros(1, 2, 4, 5, 6)}, ValueError, "attn_mask must broadcast"),
    ({"attn_mask": zeros(5, 6).long()}, TypeError, "attn_mask must be bool, float32 or .* but got int64"),
    ({"attn_mask": zeros(5, 6).to_sparse()}, TypeError, "attn_mask must be a strided tensor"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, but got 1.5"),
    ({"dropout_p": math.nan}, ValueError, "dropout_p must be between 0 and 1, but got nan"),
    ({"dropout_key": zeros(2)}, TypeError, "dropout_key must be int64 or uint64, but got float32"),
    ({"dropout_key": zeros(3).long()}, ValueError, r"dropout_key must have shape \[2\], but got \[3\]"),
    ({"global_size": (2, 4, 5, 6), "global_offset": (0, 1, 0, 0)}, ValueError, "a window .* along dim 1"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
@pytest.mark.parametrize("p", [0.0, P])
def test_a_bad_argument_is_refused_before_a_key_is_drawn(change, error, message, p):
    good = {"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 6, 8), "value": zeros(2, 4, 6, 3), "dropout_p": p}
    with untouched_generators("cpu"), pytest.raises(error, match=rf"^leanops\.scaled_dot_product_attention: {message}"):
        attention(**good | change)
