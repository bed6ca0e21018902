"""Tensors whose indices pass 31 and 32 bits. They take up to 60 GB.

Torch itself can be wrong at these sizes, so windows of the result are held to small calls.
"""

import pytest
import torch

import leanops
from agreement import assert_agrees, assert_identical, assert_rounds_from, gradients, leaves, step
from leanops._plans import Dropout, HeadNorms, Rotation
from op_table import KEY, P, each, linear_row, named, reference_mask
from plans import run_step

pytestmark = [pytest.mark.large, pytest.mark.cuda]

DTYPE = torch.bfloat16
COUNTS = [2**31 + 17, 2**32 + 17]
# Whole vectors, rows that end inside one, and more rows than a grid's second dimension or a float32 counter holds.
MATRICES = [(2**21 + 1, 1024), (2**32 // 1001 + 2, 1001), (2**23 + 1, 512), (2**23 + 1, 7)]
WINDOW = 24


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    torch.cuda.empty_cache()


def normal(shape):
    return torch.empty(shape, dtype=DTYPE, device="cuda").normal_()


def windows(shape):
    """Disjoint slices of rows: the first, those around element 2^31, and the last, which hold element 2^32 if any."""
    last, middle = shape[0] - WINDOW, 2**31 // shape[1:].numel() - WINDOW // 2
    return [slice(start, start + WINDOW) for start in (0, min(middle, last - WINDOW), last)]


def assert_windows_equal_small_calls(row, inputs):
    row, inputs, shape = row.keyed(), leaves(inputs), inputs[0].shape
    outputs = row(*inputs)
    # Some tensors are used twice, to save memory.
    upstream = [inputs[0].detach()] * len(outputs)
    grads = gradients(outputs, inputs, upstream)
    for rows in windows(shape):
        offset = [rows.start] + [0] * (len(shape) - 1)
        small = row.but(global_size=shape, global_offset=offset) if row.takes_key else row
        parts = [tensor[rows] if tensor.shape == shape else tensor for tensor in inputs]
        assert_agrees(small, parts)
        expected = step(small, parts, [grad[rows] for grad in upstream])
        for position, (whole, part) in enumerate(zip((*outputs, *grads), expected, strict=True)):
            if whole.shape == shape:
                torch.testing.assert_close(whole[rows], part, msg=f"result {position} differs in {rows}")


@pytest.mark.parametrize("count", COUNTS)
def test_the_mask_goes_on_past_32_bits(count):
    key = torch.tensor(KEY, device="cuda")
    kept = leanops.dropout_mask([count], P, key)
    for part in windows(kept.shape):
        window = {"global_size": [count], "global_offset": [part.start]}
        assert_identical(kept[part].cpu(), reference_mask([WINDOW], P, key, **window))


@each(named("dropout", "dropout_in_place", "silu"))
@pytest.mark.parametrize("count", COUNTS)
def test_a_vector_is_computed_to_its_end(row, count):
    assert_windows_equal_small_calls(row, [normal(count)])


@each(named("dropout", "bias", "fused", "gelu", "layer_norm", "norm"))
@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_a_matrix_is_computed_to_its_last_rows(row, shape):
    x = normal(shape)
    assert_windows_equal_small_calls(row, [x if name in ("x", "residual") else normal(shape[1]) for name in row.inputs])


@pytest.mark.parametrize("shape", [MATRICES[0], (2**31 // 1001 + 2 * WINDOW, 1001)], ids=str)
def test_a_matmul_is_computed_to_its_last_rows(shape):
    x, row = normal(shape), linear_row("linear", "x weight bias", "gelu", out_width=lambda width: width)
    # Each column of the matmul is one of x, so it is exact whichever kernel torch picks.
    weight = torch.eye(shape[1], dtype=DTYPE, device="cuda").roll(1, 0)
    assert_windows_equal_small_calls(row, [x, weight, normal(shape[1])])


@each(named("dropout", "gelu"))
def test_a_transposed_matrix_is_computed_to_its_last_rows(row):
    x = normal((1024, 2**22 + 8)).T
    assert_windows_equal_small_calls(row, [x, normal(1024)][: len(row.inputs)])


@each(named("dropout", "fused_no_residual", "rms_norm_bare", "norm"))
def test_a_small_view_may_have_strides_past_32_bits(row):
    x, *others = row.sample((2, 16), device="cuda", dtype=DTYPE)
    assert_agrees(row, [normal(2**32 + 32).as_strided(x.shape, (2**32 + 8, 1)), *others])


@each(named("bias", "bias_dim0", "fused_p0", "layer_norm_no_residual", "norm"))
@pytest.mark.parametrize("shape", MATRICES[:3], ids=str)
def test_a_parameter_gradient_counts_the_last_rows(row, shape):
    row, x = row.keyed(), normal(shape)
    dim = row.options.get("dim", -1)
    inputs = leaves([x if name in ("x", "residual") else normal(shape[dim]) for name in row.inputs])
    output = row(*inputs)[0]
    # Zero outside the windows, so that a few rows give the exact sum.
    upstream, exact = torch.zeros_like(x), x.new_zeros(shape[dim], dtype=torch.float64)
    for rows in windows(x.shape):
        upstream[rows] = x[rows]
        if dim == 0:
            exact[rows] = x[rows].double().sum(1)
        else:
            exact += x[rows].double().sum(0)
    name = "norm_bias" if "norm_bias" in row.inputs else "bias"
    (actual,) = torch.autograd.grad(output, inputs[list(row.inputs).index(name)], upstream)
    assert_rounds_from(actual, exact, terms=max(shape[1], 4 * WINDOW))


def test_attention_reaches_the_last_heads():
    x, key = normal((2**32 // (4 * 130 * 128) + 2, 4, 130, 128)), torch.tensor(KEY)

    def attend(**window):
        return lambda *qkv: (leanops.scaled_dot_product_attention(*qkv, dropout_p=P, dropout_key=key, **window),)

    whole = step(attend(), [x] * 3, [x])
    for rows in windows(x.shape):
        small = attend(global_size=(*x.shape[:3], 130), global_offset=(rows.start, 0, 0, 0))
        assert_identical([result[rows] for result in whole], step(small, [x[rows]] * 3, [x[rows]]))


def test_a_value_fills_a_batch_past_32_bits():
    data = normal(1001)
    y = leanops.value(data, [2**32 // 1001 + 2])
    for rows in windows(y.shape):
        assert_identical(y[rows], data.expand(WINDOW, -1))


@pytest.mark.parametrize("shape", [(2**20 + 1, 2048), (2**31 // 1001 + 2 * WINDOW, 2002)], ids=str)
def test_gated_halves_are_computed_to_their_last_rows(shape):
    x, key = normal(shape), torch.tensor(KEY)
    upstream = x[:, : shape[1] // 2]

    def gate(**window):
        return lambda x: run_step("gate", x, True, "silu", Dropout(P, key, **window))

    whole = step(gate(), [x], [upstream])
    for rows in windows(x.shape):
        small = gate(global_size=upstream.shape, global_offset=(rows.start, 0))
        assert_identical([result[rows] for result in whole], step(small, [x[rows]], [upstream[rows]]))


@pytest.mark.parametrize("has_norms", [False, True], ids=["unnormed", "normed"])
def test_rotary_reaches_the_last_heads(has_norms):
    (row,), x, cos_sin = named("rotary"), normal((2**32 // (4 * 130 * 128) + 2, 4, 130, 128)), normal((2, 130, 128))
    weights = normal((2, 128))

    def apply_rope(query, key):
        if has_norms:
            return run_step("rope", query, key, Rotation(*cos_sin, norms=HeadNorms(*weights, 1e-6)))
        return row(query, key, *cos_sin)

    inputs = [x, x[:, :1]]
    whole = step(apply_rope, inputs, inputs)
    for rows in windows(x.shape):
        parts = [tensor[rows] for tensor in inputs]
        assert_identical([result[rows] for result in whole], step(apply_rope, parts, parts))


@pytest.mark.parametrize("shape", [(2**32 // 50257 + 2, 50257), MATRICES[0]], ids=str)
def test_the_loss_reaches_the_last_rows(shape):
    x, target = normal(shape), torch.randint(shape[1], shape[:1], device="cuda")

    def loss(target):
        return lambda logits: (leanops.cross_entropy(logits, target, reduction="none"),)

    upstream = x[:, 0].float()
    whole = step(loss(target), [x], [upstream])
    for window in windows(x.shape):
        # The order of a row's sum follows its place in a cache line, which repeats every 64 rows.
        rows = slice(window.start // 64 * 64, window.stop)
        assert_identical([result[rows] for result in whole], step(loss(target[rows]), [x[rows]], [upstream[rows]]))
    assert_rounds_from(leanops.cross_entropy(x, target), whole[0].double().mean())
