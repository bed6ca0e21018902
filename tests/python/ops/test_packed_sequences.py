"""A plan's attention on packed sequences. Masks and dropout keep the coordinates of the padded batch."""

import contextlib
import math
from collections import Counter

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from agreement import assert_identical, fresh_memory_as_nan, leaves, random_like, step
from gpu_profile import kernels_of
from leanops._plans import AttentionOptions, Dropout, HeadNorms, Masking, Rotation
from op_table import KEY, P, stock_rotary
from packed_sequences import Side, assert_near, attend_to_each, sequences_of
from plans import attention, nodes_behind, run_step, without_replay

pytestmark = pytest.mark.cpu_kernel

RIGHT_PADDED = Side((70, 0, 1, 200, 64, 129), 203)
ANYWHERE = Side((70, 0, 1, 200, 64, 129), 272, (202, 5, 63, 3, 128, 70))
OTHER_KEYS = Side((3, 20, 0, 140, 65, 30), 200, (0, 0, 9, 60, 127, 66))
SHORT = Side((3, 0, 5, 1), 6, (2, 6, 0, 4))
BATCHES = {
    "right_padded": (RIGHT_PADDED, RIGHT_PADDED),
    "anywhere": (ANYWHERE, ANYWHERE),
    "cross": (ANYWHERE, OTHER_KEYS),
}
CAUSAL = math.inf, 0
each_batch = pytest.mark.parametrize(("queries", "keys"), BATCHES.values(), ids=BATCHES)
causal_or_not = pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])


def operands(queries, keys, device, dtype, width=64, heads=4, key_heads=2):
    sizes = (queries.tokens, heads), (keys.tokens, key_heads), (keys.tokens, key_heads)
    return [torch.randn(1, *size, width, device=device).to(dtype).transpose(1, 2) for size in sizes]


def assert_matches(queries, keys, inputs, *, seen=None, fill=None, is_causal=False, p=P, **window):
    """A fourth input is a bias. Returns the output and the gradients."""
    sequences = sequences_of(queries, keys, inputs[0].device)
    dropout, masking = Dropout(p, torch.tensor(KEY), **window), Masking(fill)

    def ours(query, key, value, *bias):
        masks = [*bias, seen, None][:2]
        options = AttentionOptions(*masks, dropout, is_causal, None, masking, sequences)
        return run_step("attention", query, key, value, options, enable_gqa=True)

    def stock(*wide):
        masks = {"seen": seen, "fill": fill, "band": CAUSAL if is_causal else None}
        return (attend_to_each(queries, keys, *wide, **masks, p=p, stored=actual[0], **window),)

    (upstream,) = random_like(inputs[:1])
    with fresh_memory_as_nan():
        actual = step(ours, inputs, [upstream])
    assert_near(actual, step(stock, [each.double() for each in inputs], [upstream.double()]))
    return actual


@each_batch
@causal_or_not
@pytest.mark.parametrize(
    ("dtype", "width", "p"),
    [(torch.float64, 5, P), (torch.float32, 32, 0.0), (torch.bfloat16, 64, P), (torch.float16, 128, 0.0)],
    ids=str,
)
def test_each_sequence_attends_to_itself(queries, keys, is_causal, dtype, width, p, device):
    assert_matches(queries, keys, operands(queries, keys, device, dtype, width), is_causal=is_causal, p=p)


@each_batch
@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize("fill", [None, -3.0])
@pytest.mark.parametrize("kind", ["any", "keys", "shared_band"])
def test_a_bool_mask_is_in_padded_coordinates(queries, keys, width, fill, kind, device):
    count, rows, columns = len(queries.lengths), queries.padded_length, keys.padded_length
    seen = {
        "any": torch.rand(count, 1, rows, columns) < 0.7,
        "keys": torch.rand(count, 1, 1, columns) < 0.7,
        "shared_band": torch.ones(rows, columns, dtype=torch.bool).tril(20).triu(-20),
    }[kind]
    inputs = operands(queries, keys, device, torch.bfloat16, width)
    assert_matches(queries, keys, inputs, seen=seen.to(device), fill=fill, is_causal=kind == "keys")


@each_batch
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 16), (torch.bfloat16, 64), (torch.float16, 96)], ids=str)
@pytest.mark.parametrize("own_dims", [(0, 1, 2, 3), (1, 2, 3), (0, 3), (1, 2)], ids=str)
def test_a_bias_and_its_gradient_are_in_padded_coordinates(queries, keys, dtype, width, own_dims, device):
    weights = len(queries.lengths), 4, queries.padded_length, keys.padded_length
    bias = torch.randn([size if dim in own_dims else 1 for dim, size in enumerate(weights)], device=device)
    is_real = queries.is_real(device)[:, None, :, None] & keys.is_real(device)[:, None, None]
    is_read = is_real.expand(weights).sum_to_size(bias.shape) > 0
    # One form is in float32 beside 16-bit operands. What lies outside the sequences must have no effect.
    bias = bias.where(is_read, 6e4).to(torch.float32 if own_dims == (0, 3) else dtype)
    seen = torch.rand(weights[3], device=device) < 0.8 if own_dims == (1, 2, 3) else None
    *_, grad_bias = assert_matches(queries, keys, [*operands(queries, keys, device, dtype, width), bias], seen=seen)
    assert not grad_bias[~is_read].any()


def test_dropout_takes_its_window_of_a_larger_batch(device):
    window = {"global_size": (9, 4, 300, 277), "global_offset": (2, 0, 7, 3)}
    assert_matches(ANYWHERE, ANYWHERE, operands(ANYWHERE, ANYWHERE, device, torch.bfloat16), **window)


@causal_or_not
def test_heads_too_wide_for_a_kernel(is_causal, device):
    inputs = [*operands(SHORT, SHORT, device, torch.float32, 520), torch.randn(4, 6, 6, device=device)]
    assert_matches(SHORT, SHORT, inputs, seen=torch.rand(6, 6, device=device) < 0.7, fill=-2.0, is_causal=is_causal)


@pytest.mark.parametrize(("query_lengths", "key_lengths"), [((0, 0), (0, 0)), ((0, 0), (2, 1)), ((2, 1), (0, 0))])
def test_a_batch_without_tokens(query_lengths, key_lengths, device):
    queries, keys = Side(query_lengths, 2), Side(key_lengths, 2)
    assert_matches(queries, keys, operands(queries, keys, device, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", [None, SDPBackend.MATH])
@pytest.mark.parametrize("p", [0.0, P])
@pytest.mark.parametrize("mask_dtype", [torch.bool, None])
@causal_or_not
def test_it_equals_the_padded_call_and_draws_as_much(dtype, backend, p, mask_dtype, is_causal, device):
    """Some of these go to torch's function, and have its dropout mask."""
    side = Side((30, 1, 72), 72, (42, 9, 0))
    padded, seen = torch.randn(3, 3, 2, 72, 32, device=device).to(dtype), side.is_real(device)[:, None, None]
    mask = seen if mask_dtype else torch.randn(seen.shape, device=device).where(seen, -math.inf).to(dtype)
    options = mask, None, Dropout(p), is_causal
    calls = (
        lambda *inputs: (attention(*map(side.packed, inputs), *options, sequences=sequences_of(side, side, device)),),
        lambda *inputs: (side.packed(attention(*inputs, *options)),),
    )
    results, next_draws = [], []
    for call in calls:
        torch.manual_seed(1)
        with sdpa_kernel(backend) if backend else contextlib.nullcontext():
            results.append(step(call, padded))
        next_draws.append(torch.rand(4, device=device))
    assert_near(results[0], [each.double() for each in results[1]])
    assert_identical(*next_draws)


def test_a_sequence_never_reads_its_neighbours(device):
    inputs = operands(ANYWHERE, ANYWHERE, device, torch.bfloat16, key_heads=4)
    options = {"dropout": Dropout(P, torch.tensor(KEY)), "sequences": sequences_of(ANYWHERE, ANYWHERE, device)}
    is_own = (torch.arange(6) == 3).repeat_interleave(torch.tensor(ANYWHERE.lengths)).to(device)
    results = [
        [each[:, :, is_own] for each in step(lambda *heads: (attention(*heads, **options),), given)]
        for given in (inputs, [each.where(is_own[:, None], math.nan) for each in inputs])
    ]
    assert_identical(*results)


@pytest.mark.parametrize("lengths", [(400,), (300, 7, 150)], ids=str)
def test_the_number_of_threads_changes_no_bit(lengths):
    side = Side(lengths, 420, (13, 200, 131)[: len(lengths)])
    inputs = [*operands(side, side, "cpu", torch.float32, 16, 1, 1), torch.randn(420, 420)]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 8):
            torch.set_num_threads(threads)
            results.append(assert_matches(side, side, inputs) + assert_matches(side, side, inputs[:3], is_causal=True))
    finally:
        torch.set_num_threads(before)
    assert_identical(*results)


def fused(qkv, sequences, rotation, seen=None, key=None):
    options = AttentionOptions(seen, None, Dropout(P, key), True, sequences=sequences)
    return run_step("fused_qkv_attention", qkv * 1, 4, 2, rotation, options)


def rotation_for(kind, tokens, width, device, dtype):
    cos, sin = torch.rand(2, tokens, width, device=device).to(dtype)
    norms = HeadNorms(*torch.rand(2, width, device=device).to(dtype), 0.05) if kind == "normed" else None
    return Rotation() if kind == "none" else Rotation(cos, sin, norms=norms)


each_rotation = pytest.mark.parametrize("kind", ["none", "rope", "normed"])


@each_rotation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_qkv_is_one_node(kind, dtype, device):
    qkv = torch.randn(1, ANYWHERE.tokens, 8 * 64, device=device).to(dtype)
    rotation, sequences = rotation_for(kind, ANYWHERE.tokens, 64, device, dtype), sequences_of(*[ANYWHERE] * 2, device)

    def stock(rows):
        query, key, value = rows.unflatten(-1, (8, 64)).transpose(1, 2).split([4, 2, 2], 1)
        if norms := rotation.norms:
            query, key = (
                torch.rms_norm(heads, [64], weight.double(), norms.eps)
                for heads, weight in zip((query, key), norms[:2], strict=True)
            )
        if rotation.cos is not None:
            query, key = stock_rotary(query, key, rotation.cos.double(), rotation.sin.double())
        return (attend_to_each(ANYWHERE, ANYWHERE, query, key, value, band=CAUSAL, p=P).transpose(1, 2).flatten(2),)

    (upstream,) = random_like([qkv[..., :256]])
    actual = step(lambda rows: fused(rows, sequences, rotation, key=torch.tensor(KEY)), [qkv], [upstream])
    assert_near(actual, step(stock, [qkv.double()], [upstream.double()]))
    assert len(nodes_behind(actual[0])) == 2  # The other is the copy's.


@each_rotation
def test_second_and_forward_derivatives(kind):
    sequences, key = sequences_of(SHORT, SHORT, "cpu"), torch.tensor(KEY)
    rotation = rotation_for(kind, SHORT.tokens, 2, "cpu", torch.float64)
    seen = torch.rand(6, 6) < 0.8

    def apart(query, key_heads, value, bias):
        options = bias, seen, Dropout(P, key), False, None, Masking(-2.0), sequences
        return attention(query, key_heads, value, *options)

    heads = [*operands(SHORT, SHORT, "cpu", torch.float64, 3, 2, 2), torch.randn(2, 6, 6).double()]
    rows = [torch.randn(1, SHORT.tokens, 16).double()]
    for call, inputs in (apart, heads), (lambda qkv: fused(qkv, sequences, rotation, seen, key), rows):
        assert torch.autograd.gradcheck(call, leaves(inputs), check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(call, leaves(inputs), fast_mode=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_starts": [2, 6, 2, 4]}, "max_q must be at least 7 to hold sequence 2"),
        ({"key_starts": [2, 6, -1, 4]}, "key_starts must not be negative, but got -1"),
        ({"key_starts": [2, 6, 0]}, "key_starts must have an entry for each of the 4 sequences, but has 3"),
        ({"key_offsets": None}, "need each other"),
    ],
)
def test_bad_sequences_are_refused(change, message):
    change = {name: values and torch.tensor(values, dtype=torch.int32) for name, values in change.items()}
    sequences = sequences_of(SHORT, SHORT, "cpu")._replace(**change)
    with pytest.raises(ValueError, match=message):
        attention(*operands(SHORT, SHORT, "cpu", torch.float32, key_heads=4), sequences=sequences)


needs_flash = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or later"
)


@pytest.mark.cuda
@needs_flash
@causal_or_not
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("kind", ["none", "bool", "learned"])
def test_a_large_call_stores_its_dropout_bits(is_causal, width, kind):
    side = Side((500, 0, 64, 389, 1, 450, 257, 517), 517, (17, 3, 128, 65, 516, 0, 255, 0))
    inputs = operands(side, side, "cuda", torch.bfloat16, width, heads=8)
    inputs += [torch.randn(8, 517, 517, device="cuda").bfloat16()] * (kind == "learned")
    seen = torch.rand(8, 1, 517, 517, device="cuda") < 0.8 if kind == "bool" else None
    kernels = kernels_of(lambda: assert_matches(side, side, inputs, seen=seen, is_causal=is_causal))
    # The output leaves the plan, so backward runs forward again.
    assert sum("make_dropout_bits" in kernel for kernel in kernels) == 3


@pytest.mark.cuda
@needs_flash
@each_rotation
def test_a_replay_reads_the_offsets_of_its_own_call(kind):
    qkv = torch.randn(1, 200, 8 * 64, device="cuda").bfloat16()
    rotation = rotation_for(kind, 200, 64, "cuda", torch.bfloat16)
    sides = [Side((100 - 7 * i, 7 * i, 100), 136, (i, 64, 9 * i)) for i in range(5)]
    batches = [(sequences_of(side, side, "cuda"), side.is_real("cuda")[:, None, None]) for side in sides]

    def results():
        torch.manual_seed(1)
        return [step(lambda rows, each=each: fused(rows, each[0], rotation, each[1]), [qkv]) for each in batches]

    with without_replay():
        expected = results()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert_identical(results(), expected)
    counts = Counter(event.name for event in profile.events())
    assert min(counts["leanops::replay"], counts["leanops::replay_backward"]) >= 3
