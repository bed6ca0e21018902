"""The mask is the function of key, rate and index that docs/mask.md defines, in every op."""

import itertools

import numpy as np
import pytest
import torch

import leanops
import numpy_mask
from agreement import assert_agrees, assert_identical, fresh_memory_as_nan
from layouts import LAYOUTS
from op_table import KEY, KEYED, P, each, each_dtype, linear_row, named, reference_mask

pytestmark = pytest.mark.cpu_kernel

KNOWN_DRAWS = [
    ((0, 0), 0, 0xE8D5D022),
    ((0, 0), 1, 0x6627DDB3),
    ((0, 0), 7, 0x9B003E1C),
    ((0, 0), 8, 0x15E19C55),
    ((42, 7), 1000003, 0x8C3C4870),
    ((42, 7), 4294967301, 0xD5F54178),
    ((42, 7), 34359738377, 0x91C864E5),
    ((-3, 2305843009213693957), 12, 0xB947AE3A),
]
DROPPERS = named("dropout", "fused", "gelu", "layer_norm")


def assert_mask_is_numpys(size, p, key, **window):
    with fresh_memory_as_nan():
        kept = leanops.dropout_mask(size, p, key, **window)
    assert_identical(kept, reference_mask(size, p, key, **window).to(key.device))


@pytest.mark.parametrize(("key", "index", "draw"), KNOWN_DRAWS)
def test_known_draws_decide_to_the_last_bit(key, index, draw, device):
    assert numpy_mask.draws(key, [index]).item() == draw
    key, window = torch.tensor(key, device=device), {"global_size": [index + 1], "global_offset": [index]}
    assert leanops.dropout_mask([1], draw / 2**32, key, **window).item()
    assert not leanops.dropout_mask([1], (draw + 1) / 2**32, key, **window).item()


@pytest.mark.parametrize(
    ("p", "first", "dropped", "index_sum"),
    [
        (0.1, "11111011111111010111111011111011", 100279, 49996722631),
        (0.5, "10000000101010010001001010010001", 500255, 250217298140),
    ],
)
def test_known_masks_of_a_million_elements(p, first, dropped, index_sum, device):
    key = torch.tensor([42, 7], device=device)
    for kept in (leanops.dropout_mask([10**6], p, key), leanops.dropout(key.new_ones(10**6).float(), p, key=key) != 0):
        assert "".join(str(int(bit)) for bit in kept[:32].tolist()) == first
        indices = (~kept).nonzero()
        assert (len(indices), indices.sum().item()) == (dropped, index_sum)


def test_a_mask_of_any_size(device):
    for size in [(), (0,), (3, 0), (1,), (7,), (8,), (9,), (255,), (257,), (3, 5, 7), (2049,), (70001,)]:
        assert_mask_is_numpys(size, P, torch.tensor(KEY, device=device))


@pytest.mark.parametrize("p", [0, 2**-34, 2**-32, 1e-4, 2**-16, 0.25, 0.5, 0.75, 0.999, 1 - 2**-16, 1 - 2**-34, 1])
def test_a_mask_at_any_rate(p, device):
    # Enough elements for a few high halves of 0 and of 0xFFFF.
    assert_mask_is_numpys((2**18,), p, torch.tensor(KEY, device=device))


@pytest.mark.parametrize("key", [(0, 0), (-1, -1), (2**63 - 1, -(2**63)), (2**32, 2**32 - 1)], ids=str)
def test_every_bit_of_the_key_counts(key, device):
    assert_mask_is_numpys((300,), P, torch.tensor(key, device=device))


def test_a_tie_in_any_lane_is_settled_by_the_low_half(device):
    key = torch.tensor(KEY, device=device)
    for draw in numpy_mask.draws(KEY, np.arange(136)).tolist():
        for threshold in (draw, draw + 1):
            assert_mask_is_numpys((136,), threshold / 2**32, key)


@each(DROPPERS)
@pytest.mark.parametrize("layout", ["offset_by_one", "aligned_columns", "transposed", "reversed"])
def test_a_tie_is_settled_alike_in_every_kernel(row, layout, device):
    draws = numpy_mask.draws(KEY, np.arange(2 * 8 * 24))
    # Low rates keep the scale, and so the tolerance, near 1.
    for draw in draws[draws < 2**31][[0, 50, -1]].tolist():
        for threshold in (draw, draw + 1):
            inputs = [LAYOUTS[layout](tensor) for tensor in row.sample((2, 8, 24), device=device)]
            assert_agrees(row.but(p=threshold / 2**32), inputs)


@each(KEYED)
def test_a_key_may_be_on_the_device_unsigned_or_strided(row, device):
    inputs, key = row.sample(device=device), torch.tensor(KEY, device=device)
    for form in (key, key.view(torch.uint64), key.repeat_interleave(2)[1::2]):
        assert_agrees(row.keyed(form), inputs)


@each_dtype
@pytest.mark.parametrize("p", [0.0001, 0.1, 0.999])
def test_the_mask_does_not_depend_on_the_dtype(dtype, p, device):
    key = torch.tensor(KEY)
    kept = leanops.dropout(torch.ones(2**18, dtype=dtype, device=device), p, key=key) != 0
    assert torch.equal(kept.cpu(), reference_mask(kept.shape, p, key))


@pytest.mark.parametrize("shape", [(2, 8, 8, 16), (3, 5, 7, 11), (2, 3, 2, 300)], ids=str)
@pytest.mark.parametrize("layout", ["aligned_columns", "channels_last", "transposed"])
def test_the_mask_repeats_along_any_shared_dims(shape, layout, device):
    (row,) = named("dropout")
    inputs = [LAYOUTS[layout](tensor) for tensor in row.sample(shape, device=device)]
    for dims in itertools.chain(*(itertools.combinations([0, 1, -2, -1], count) for count in range(1, 5))):
        assert_mask_is_numpys(shape, P, torch.tensor(KEY, device=device), shared_dims=dims)
        assert_agrees(row.but(shared_dims=dims), inputs, case=f"sharing {dims},")


WINDOWS = {
    "rows": ((8, 16), (40, 16), (16, 0)),
    "rows_from_mid_block": ((8, 11), (40, 11), (3, 0)),
    "aligned_columns": ((8, 16), (8, 64), (0, 24)),
    "columns_from_mid_block": ((8, 16), (8, 67), (0, 3)),
    "one_column": ((40, 1), (40, 9), (0, 4)),
    "long_rows": ((2, 600), (5, 1001), (2, 333)),
    "box": ((2, 3, 8, 8), (4, 5, 9, 20), (1, 2, 1, 5)),
    "across_index_2^32": ((8, 40), (2**30, 40), (2**32 // 40 - 3, 0)),
    "across_block_2^32": ((8, 40), (2**31, 40), (2**35 // 40 - 3, 0)),
    "rows_2^33_apart": ((8, 24), (9, 2**33 + 1), (1, 2**32 - 5)),
    "near_2^63": ((3, 16), (2**31, 2**32 - 1), (2**31 - 3, 2**32 - 17)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_gets_its_part_of_the_mask(name, device):
    size, global_size, global_offset = WINDOWS[name]
    for shared_dims in [(), (0,), (-1,)]:
        window = {"global_size": global_size, "global_offset": global_offset, "shared_dims": shared_dims}
        assert_mask_is_numpys(size, P, torch.tensor(KEY, device=device), **window)


@each([*DROPPERS, linear_row("linear", "x weight bias residual", out_width=lambda width: width)])
@pytest.mark.parametrize("name", WINDOWS)
def test_every_kernel_takes_a_window(row, name, device):
    size, global_size, global_offset = WINDOWS[name]
    row = row.but(global_size=global_size, global_offset=global_offset)
    assert_agrees(row, row.sample(size, device=device, dtype=torch.bfloat16))
    assert_agrees(row, [LAYOUTS["transposed"](tensor) for tensor in row.sample(size, device=device)])


@each([row for row in KEYED if row.elementwise and "shared_dims" not in row.options])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_shards_join_to_the_whole(row, dim, device):
    row, inputs = row.keyed(), row.sample((5, 6, 5, 13), device=device)
    shape, shards = inputs[0].shape, []
    for start, end in itertools.pairwise([0, 1, 1, 4, shape[dim]]):
        offset = [start * (d == dim) for d in range(len(shape))]
        parts = [tensor.narrow(dim, start, end - start) if tensor.dim() > 1 else tensor for tensor in inputs]
        shards.append(row.but(global_size=shape, global_offset=offset)(*parts))
    assert_identical([torch.cat(parts, dim) for parts in zip(*shards, strict=True)], row(*inputs))
