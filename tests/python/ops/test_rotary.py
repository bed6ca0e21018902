"""What is particular to `rotary`."""

import re

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import leanops
from agreement import assert_agrees, assert_identical, leaves, step
from dtensors import R, check_against_reference, spread
from layouts import DENSE, GAPPED
from op_table import DTYPES, each_dtype, named, rotary_row
from ranks import on_ranks

pytestmark = pytest.mark.cpu_kernel

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def row_of(cos_shape, key_heads=2, **options):
    return rotary_row("rotary", lambda shape: (*shape[:-3], key_heads, *shape[-2:]), lambda _: cos_shape, **options)


@each_pairing
def test_rope_is_a_multiplication_of_complex_numbers(interleaved, device):
    x, angles = torch.randn(3, 5, 12, device=device), torch.randn(5, 6, device=device)

    def spread_out(first, second):
        return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)

    first, second = x.unflatten(-1, (6, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    rotated = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    angles = spread_out(angles, angles)
    actual = leanops.rotary(x, x[:1], angles.cos(), angles.sin(), interleaved=interleaved)
    expected = spread_out(rotated.real, rotated.imag)
    torch.testing.assert_close(actual, (expected, expected[:1]))


@each_pairing
@each_dtype
def test_any_part_of_any_head_is_rotated(interleaved, dtype, device):
    whole = [(width, width) for width in (2, 8, 16, 24, 34, 64, 80, 128, 256)]
    for width, rotary_dim in [
        *whole,
        (5, 0),
        (8, 0),
        (7, 4),
        (24, 16),
        (64, 8),
        (80, 20),
        (80, 32),
        (96, 24),
        (256, 64),
    ]:
        row = row_of((3, rotary_dim), interleaved=interleaved)
        assert_agrees(row, row.sample((2, 3, 3, width), device=device, dtype=dtype), case=f"{rotary_dim} of {width}:")


@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (32, 8), (7, 1), (2, 9), (3, 0), (0, 3)])
def test_any_numbers_of_heads(heads, key_heads, device):
    row = row_of((5, 32), key_heads)
    assert_agrees(row, row.sample((2, heads, 5, 32), device=device, dtype=torch.bfloat16), needed=["query", "key"])


@pytest.mark.parametrize("batch", [(), (1,), (3,), (1, 1), (2, 1), (1, 3), (2, 3)], ids=str)
def test_cos_and_sin_broadcast_over_any_of_the_batch(batch, device):
    row = row_of((*batch, 1, 5, 16))
    assert_agrees(row, row.sample((*(2, 3)[2 - len(batch) :], 4, 5, 16), device=device))


@each_pairing
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("cos_dtype", DTYPES, ids=str)
def test_slices_of_a_fused_qkv_give_dense_results_in_its_order(interleaved, dtype, cos_dtype, device):
    row = row_of((2, 1, 37, 64), interleaved=interleaved)
    query, key, _ = torch.randn(2, 37, 10, 64, device=device).to(dtype).transpose(1, 2).split([6, 2, 2], 1)
    cos_sin = row.sample(query.shape, device=device, dtype=cos_dtype)[2:]

    def as_slices(grads):
        return torch.cat([grad.transpose(1, 2) for grad in grads], 2).transpose(1, 2).split([6, 2], 1)

    for output in assert_agrees(row, [query, key, *cos_sin], upstream=as_slices):
        assert output.dtype == dtype
        assert output.transpose(1, 2).is_contiguous()


def test_each_result_keeps_the_memory_format_of_its_own_input(device):
    (row,) = named("rotary")
    query, key, *cos_sin = row.sample(device=device)
    for name, layout in (DENSE | GAPPED).items():
        for inputs in ([layout(query), key], [query, layout(key)]):
            expected = [torch.empty_like(tensor).stride() for tensor in inputs]
            assert [output.stride() for output in row(*inputs, *cos_sin)] == expected, name


def test_with_fixed_cos_and_sin_one_node_saves_only_those(device):
    (row,), saved = named("rotary_partial"), []
    query, key, *cos_sin = row.sample(device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        outputs = row(*leaves([query, key]), *cos_sin)
    assert outputs[0].grad_fn is outputs[1].grad_fn
    assert [tensor.data_ptr() for tensor in saved] == [each.data_ptr() for each in cos_sin]


@pytest.mark.parametrize("used", [0, 1], ids=["query", "key"])
@pytest.mark.parametrize("shape", [(2, 4, 5, 16), (5, 16)], ids=str)
def test_a_gradient_on_either_result_alone(used, shape, device):
    (row,) = named("rotary_partial")

    def upstream(grads):
        return [grad if position == used else None for position, grad in enumerate(grads)]

    assert_agrees(row, row.sample(shape, device=device), upstream=upstream)


BAD_SHAPES = [
    ("query", [8], "query must be [..., heads, L, E]"),
    ("key", [2, 2, 6, 8], "key must have query's shape [2, 2, 5, 8] but for its number of heads"),
    ("key", [1, 2, 5, 8], "key must have query's shape"),
    ("key", [2, 5, 8], "key must have query's shape"),
    *(
        ("cos", shape, "cos must be [L, R] or [..., 1, L, R] for a query of [2, 2, 5, 8]")
        for shape in ([2, 5, 8], [1, 5, 8], [2, 2, 5, 8], [3, 1, 5, 8], [1, 8], [8], [])
    ),
    ("cos", [5, 7], "cos must have an even number of channels, up to query's 8, but got 7"),
    ("cos", [5, 10], "cos must have an even number of channels, up to query's 8, but got 10"),
    ("sin", [5, 4], "sin is [5, 4], but cos is [5, 8]"),
]


@pytest.mark.parametrize(("name", "shape", "message"), BAD_SHAPES, ids=[f"{each[0]}{each[1]}" for each in BAD_SHAPES])
def test_a_bad_shape_is_refused(name, shape, message):
    row = row_of((5, 8))
    with pytest.raises(ValueError, match=re.escape(f"leanops.rotary: {message}")):
        leanops.rotary(**row.arguments(*row.sample((2, 2, 5, 8))) | {name: torch.ones(shape)})


def test_jagged_heads_rotate_as_their_values(device):
    row, offsets = row_of((9, 8)), torch.tensor([0, 3, 3, 9], device=device)

    def through_jagged(query, key, cos, sin):
        nested = [torch.nested.nested_tensor_from_jagged(x.transpose(0, 1), offsets) for x in (query, key)]
        return [output.values() for output in leanops.rotary(*(x.transpose(1, 2) for x in nested), cos, sin)]

    inputs = row.sample((4, 9, 8), device=device)
    assert_identical(step(through_jagged, inputs), step(row, inputs))


@pytest.mark.parametrize("key_heads", [1, 4])
@on_ranks
def test_dtensors_with_fewer_key_heads_and_whole_cos_and_sin(key_heads):
    for cos_shape in [(5, 8), (3, 1, 5, 8)]:
        row = row_of(cos_shape, key_heads)
        inputs = row.sample((3, 8, 5, 12), requires_grad=True)
        for placement in [Shard(0), Shard(1), Shard(2), Shard(3), Partial()]:
            sharded = [spread(each, [placement if at < 2 else R]) for at, each in enumerate(inputs)]
            outputs, _ = check_against_reference(row, inputs, sharded)
            assert outputs[0].placements == ((R,) if placement in (Shard(3), Partial()) else (placement,))
