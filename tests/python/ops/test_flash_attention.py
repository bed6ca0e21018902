"""The flash kernels: 16-bit attention with our mask, as accurate as torch's fused kernels."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import leanops
import plans
from agreement import assert_identical, assert_rows_round_from, fresh_memory_as_nan, leaves, random_like, step
from gpu_profile import kernels_of
from layouts import LAYOUTS
from leanops._plans import Dropout
from op_table import KEY, P, reference_mask, stock_attention

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or later"
    ),
]
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
each_width = pytest.mark.parametrize("width", [64, 128])
causal_or_not = pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
attention = leanops.scaled_dot_product_attention
NAMES = "output", "query", "key", "value", "attn_mask"


def normal(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]


def operands(queries, keys, width, batch=(2, 3), dtype=torch.bfloat16):
    return normal((*batch, queries, width), (*batch, keys, width), (*batch, keys, width), dtype=dtype)


def ours(p=P, **options):
    return lambda *inputs: (attention(*inputs, dropout_p=p, dropout_key=torch.tensor(KEY), **options),)


def in_float64(inputs, upstream, p=P, global_size=None, global_offset=None, **options):
    def drop(weights):
        kept = reference_mask(weights.shape, p, torch.tensor(KEY), global_size=global_size, global_offset=global_offset)
        return weights * kept.cuda() / (1 - p)

    wide = [tensor.double() for tensor in inputs]
    return step(lambda *wide: (stock_attention(*wide, **options, drop=drop),), wide, [upstream.double()])


def assert_near(actual, expected, roundings=4):
    for name, result, exact in zip(NAMES, actual, expected, strict=False):
        terms = max(actual[0].numel() / exact.numel(), 1)
        assert_rows_round_from(result, exact, name, dtype=actual[0].dtype, roundings=roundings, terms=terms)


def assert_matches(inputs, p=P, upstream=lambda grad: grad, **options):
    """`inputs` all get gradients. A mask that is to get none goes among the options."""
    with fresh_memory_as_nan():
        grad = upstream(*random_like(ours(p, **options)(*inputs)))
        actual = step(ours(p, **options), inputs, [grad])
    assert_near(actual, in_float64(inputs, grad, p, stored=actual, **options))
    return actual


def runs_flash_kernel(call):
    return any("leanops" in name and "forward_kernel" in name for name in kernels_of(call))


@each_half
def test_prefer_flash_runs_them_without_dropout(dtype):
    inputs, seen = operands(70, 90, 32, dtype=dtype), torch.rand(2, 1, 1, 90, device="cuda") < 0.8
    assert runs_flash_kernel(lambda: attention(*inputs, seen, prefer_flash=True))
    assert not runs_flash_kernel(lambda: attention(*inputs, seen))
    exact = F.scaled_dot_product_attention(*(each.double() for each in inputs), seen)
    assert_near([attention(*inputs, seen, prefer_flash=True)], [exact])


@each_half
@each_width
@causal_or_not
def test_any_lengths_on_both_sides_of_a_tile(dtype, width, is_causal):
    for queries, keys in [(1, 1), (1, 300), (70, 3), (64, 64), (65, 127), (128, 129), (197, 197), (400, 264)]:
        assert_matches(operands(queries, keys, width, dtype=dtype), is_causal=is_causal)


@pytest.mark.parametrize("width", range(8, 129, 8))
def test_every_width_in_steps_of_eight_with_values_of_another(width):
    for value_width in (width, 136 - width):
        inputs = normal((2, 130, width), (2, 70, width), (2, 70, value_width))
        assert runs_flash_kernel(lambda inputs=inputs: ours()(*inputs))
        assert_matches(inputs)


@pytest.mark.parametrize("p", [1e-5, 0.1, 0.5, 1 - 1e-5])
@pytest.mark.parametrize("start", [0, 3, 2**33 + 6])
def test_each_kernel_has_the_mask_bit_for_bit(p, start):
    """With even weights and identities for the other operands, each result shows the mask itself."""
    heads, length = 64, 128  # A million draws, of which some sixteen tie.
    window = {"global_size": (heads, length, start + length), "global_offset": (0, 0, start)}
    kept = reference_mask((heads, length, length), p, torch.tensor(KEY), **window).cuda()
    eye = torch.eye(length, device="cuda", dtype=torch.bfloat16).repeat(heads, 1, 1)
    zeros = torch.zeros_like(eye)
    output, _, _, grad_value = step(ours(p, **window), [zeros, eye, eye], [eye])
    assert torch.equal(output != 0, kept)
    assert torch.equal(grad_value.mT != 0, kept)
    # A dropped score has only the mean taken off its gradient, and a kept one gains more than that.
    _, grad_query, _, _, grad_bias = step(ours(p, **window), [zeros, eye, eye, zeros], [torch.ones_like(eye)])
    mixed = ~kept.all(-1)
    assert torch.equal((grad_query > 0)[mixed], kept[mixed])
    assert torch.equal((grad_bias > 0)[mixed], kept[mixed])


@each_width
@causal_or_not
@pytest.mark.parametrize("kind", ["none", "bool", "learned"])
@pytest.mark.parametrize("keys", [520, 517])
def test_a_large_call_stores_the_mask_that_its_small_windows_make_for_themselves(keys, kind, is_causal, width):
    batch, heads, queries = 12, 6, 300
    inputs = normal((batch, heads, queries, width), *[(batch, 2, keys, width)] * 2)
    inputs += normal((batch, 1, queries, keys)) if kind == "learned" else []
    seen = (torch.arange(keys) < torch.randint(1, keys, (batch, 1, 1, 1))).cuda()
    (upstream,) = random_like(inputs[:1])

    def results(rows):
        window = {"global_size": (batch, heads, queries, keys), "global_offset": (rows.start, 0, 0, 0)}
        masks = {"attn_mask": seen[rows]} if kind == "bool" else {}
        call = ours(is_causal=is_causal, enable_gqa=True, **window, **masks)
        return step(call, [x[rows] for x in inputs], [upstream[rows]])

    assert sum("make_dropout_bits" in kernel for kernel in kernels_of(lambda: results(slice(0, batch)))) == 2
    assert not any("make_dropout_bits" in kernel for kernel in kernels_of(lambda: results(slice(0, 3))))
    whole = results(slice(0, batch))
    joined = [
        torch.cat(parts) for parts in zip(*(results(slice(at, at + 3)) for at in range(0, batch, 3)), strict=True)
    ]
    assert_identical(whole[:4], joined[:4])
    # The bias's gradient is summed in a number of parts that depends on the size.
    torch.testing.assert_close(whole[4:], joined[4:])


@each_half
@each_width
@causal_or_not
@pytest.mark.parametrize("spread", [1, 4])
def test_the_error_is_at_most_twice_that_of_torchs_flash_kernel(dtype, width, is_causal, spread):
    query, key, value = operands(333, 333, width, dtype=dtype)
    inputs, (upstream,) = [query * spread, key, value], random_like([query])

    def errors(results, p):
        exact = in_float64(inputs, upstream, p, is_causal=is_causal)
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)])

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = step(lambda *x: (F.scaled_dot_product_attention(*x, is_causal=is_causal),), inputs, [upstream])
    for p in (1e-12, 0.1):
        assert (errors(step(ours(p, is_causal=is_causal), inputs, [upstream]), p) <= 2 * errors(flash, 0)).all()


MASK_SHAPES = [(), (140,), (200, 140), (200, 1), (2, 1, 1, 140), (3, 200, 140), (2, 1, 200, 140), (2, 3, 200, 140)]


@each_width
@causal_or_not
@pytest.mark.parametrize("kind", ["bool", "additive", "learned", "learned_float32"])
def test_masks_broadcast_along_any_dimensions(kind, width, is_causal):
    for shape in MASK_SHAPES:
        inputs, (mask,) = operands(200, 140, width), normal(shape)
        if kind.startswith("learned"):
            assert_matches(inputs, attn_mask=mask, is_causal=is_causal)
            mask = mask.float() if kind == "learned_float32" else mask
            assert assert_matches([*inputs, mask], is_causal=is_causal)[-1].dtype == mask.dtype
        else:
            assert_matches(inputs, attn_mask=mask > -1 if kind == "bool" else mask, is_causal=is_causal)


@each_half
@pytest.mark.parametrize("keys", [128, 131])
def test_a_bias_may_lie_in_any_layout(dtype, keys):
    inputs = operands(100, keys, 32, dtype=dtype)
    (table,) = normal((100, keys, 3), dtype=dtype)
    for bias in (table.permute(2, 0, 1), table[..., 0].contiguous(), table[:1, :, 0].expand(2, 3, 100, keys)):
        assert_matches([*inputs, bias])


@each_width
@causal_or_not
def test_hidden_tiles_anywhere_are_skipped_and_never_read(width, is_causal):
    query, key, value = inputs = operands(500, 600, width)
    tiles = torch.rand(2, 1, 8, 10, device="cuda") > 0.5
    tiles[..., 4:6] = False
    seen = tiles.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :500, :600]
    seen[1, :, :, 550:] = False
    expected = assert_matches(inputs, attn_mask=seen, is_causal=is_causal)
    key[..., 256:384, :] = value[..., 256:384, :] = math.nan
    assert_identical(step(ours(attn_mask=seen, is_causal=is_causal), [query, key, value]), expected)


@each_half
@each_width
@pytest.mark.parametrize("fill", [False, -math.inf, -1e4, "lowest"])
def test_a_wholly_masked_row_gives_what_float32_gives(fill, width, dtype):
    inputs = operands(70, 300, width, dtype=dtype)
    mask = torch.ones(70, 300, device="cuda", dtype=torch.bool if fill is False else dtype)
    mask[1] = mask[2, :270] = mask[69] = torch.finfo(dtype).min if fill == "lowest" else fill
    inputs += [] if fill is False else [mask]
    call = ours(1e-12, attn_mask=mask) if fill is False else ours(1e-12)
    with sdpa_kernel(SDPBackend.MATH):
        stock = lambda *x: (F.scaled_dot_product_attention(*x, *([mask] if fill is False else [])),)  # noqa: E731
        expected = step(stock, [x.float() for x in inputs], [random_like(inputs[:1])[0].float()])
    assert_near(step(call, inputs), expected)


@each_half
@each_width
@pytest.mark.parametrize("level", [-200, 3000, -3000])
def test_scores_far_from_zero_stay_finite_and_right(level, width, dtype):
    query, key, value = operands(70, 131, width, dtype=dtype)
    for shape in [(70, 131), (1, 131)]:
        assert_matches([query, key, value, normal(shape, dtype=torch.float32)[0] + level])
    query[..., 0], key[..., 0] = 64, level * math.sqrt(width) / 64
    output, *grads = step(ours(), [query, key, value])
    assert all(grad.isfinite().all() for grad in grads)
    exact, _, _, exact_grad_value = in_float64([query, key, value], *random_like([output]))
    assert_near([output, grads[2]], [exact, exact_grad_value])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_score_that_is_not_finite_spoils_its_own_row_and_reaches_the_gradients(poison):
    mask = torch.zeros(4, 300, device="cuda")
    mask[1, 5] = poison
    output, grad_query, *others = step(ours(attn_mask=mask), operands(4, 300, 8, batch=()))
    for result in (output, grad_query):
        assert result.isnan().all(-1).tolist() == result.isnan().any(-1).tolist() == [False, True, False, False]
    assert all(grad.isnan().any() for grad in others)


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.3])
def test_the_scale_is_any_number(scale):
    assert_matches(operands(100, 90, 16), scale=scale, is_causal=True)


def test_everything_dropped_gives_zeros():
    assert not any(result.any() for result in step(ours(1.0), operands(70, 90, 32)))


@each_width
@pytest.mark.parametrize(("key_heads", "value_heads"), [(1, 1), (2, 2), (2, 3)])
def test_groups_of_query_heads_share_a_key_and_value(key_heads, value_heads, width):
    inputs = normal((2, 6, 150, width), (2, key_heads, 170, width), (2, value_heads, 170, width), (6, 150, 170))
    seen = torch.rand(2, 6, 1, 170, device="cuda") > 0.3
    assert_matches(inputs, enable_gqa=True)
    assert_matches(inputs[:3], attn_mask=seen, enable_gqa=True, is_causal=True)


@pytest.mark.parametrize(
    "batches",
    [((), (), ()), ((3,), (), ()), ((2, 1, 3, 2), (3, 1), (1, 1, 1)), ((), (2, 3), (2, 3)), ((2, 2, 2, 2),) * 3],
    ids=str,
)
def test_batch_dimensions_broadcast(batches):
    assert_matches(normal(*((*batch, 70, 16) for batch in batches)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_may_have_any_layout(layout):
    inputs = [LAYOUTS[layout](x) for x in normal(*[(2, 3, 72, 16)] * 3, (2, 3, 72, 72))]
    grad = LAYOUTS[layout](*normal((2, 3, 72, 16)))
    with fresh_memory_as_nan():
        actual = step(ours(), inputs, [grad])
    assert_identical(actual, step(ours(), [x.contiguous() for x in inputs], [grad.contiguous()]))
    # There each row of a gradient is one number, so its roundings do not average out as the bound assumes.
    if layout != "one_column_repeated":
        assert_matches(inputs, upstream=LAYOUTS[layout])


def test_views_of_a_fused_qkv_take_one_launch_and_no_copy():
    heads = normal((2, 100, 3, 4, 64))[0].permute(2, 0, 3, 1, 4).unbind()
    output, *_ = assert_matches(heads)
    assert output.transpose(1, 2).is_contiguous()
    assert len(kernels_of(lambda: ours()(*heads))) == 1


@each_width
def test_windows_by_batch_head_query_and_key_have_the_wholes_mask(width):
    for offset in [(1, 2, 0, 0), (0, 1, 37, 0), (2, 0, 5, 11)]:
        assert_matches(operands(100, 130, width), global_size=(4, 5, 137, 141), global_offset=offset)


def test_a_call_without_a_key_has_the_mask_of_the_key_that_it_draws():
    inputs = operands(70, 90, 64)
    torch.manual_seed(1)
    key = leanops.new_key("cuda")
    torch.manual_seed(1)
    assert_identical(attention(*inputs, dropout_p=P), attention(*inputs, dropout_p=P, dropout_key=key))


def test_only_the_gradients_that_are_needed_are_computed():
    inputs = [*operands(70, 90, 32), *normal((70, 90))]
    output, *all_grads = step(ours(), inputs)
    for position, expected in enumerate(all_grads):
        some = [x.detach().requires_grad_(index == position) for index, x in enumerate(inputs)]
        assert_identical(torch.autograd.grad(ours()(*some), some[position], random_like([output]))[0], expected)


@each_width
def test_every_run_gives_the_same_bits(width):
    inputs = [*operands(700, 700, width, batch=(8, 4)), *normal((4, 700, 700))]
    for some in (inputs[:3], inputs):
        first = step(ours(), some)
        for _ in range(5):
            assert_identical(step(ours(), some), first)


def compiled(call):
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, backend="aot_eager")


WRAPPERS = {
    "eager": lambda call: call,
    "checkpoint": lambda call: lambda *x: checkpoint(call, *x, use_reentrant=False),
    "compile": compiled,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_output_may_be_edited_in_place(wrapper):
    inputs, key = operands(70, 90, 32), torch.tensor(KEY, device="cuda")

    def scaled(*x):
        return (attention(*x, dropout_p=P, dropout_key=key) * 3,)

    def scaled_in_place(*x):
        return (attention(*x, dropout_p=P, dropout_key=key).mul_(3),)

    expected = step(scaled, inputs)
    assert_identical(step(WRAPPERS[wrapper](scaled), inputs), expected)
    assert_identical(step(WRAPPERS[wrapper](scaled_in_place), inputs), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_output_of_a_compiled_call_with_a_key_may_be_edited_in_place(backend):
    inputs, key = operands(70, 90, 32), torch.tensor(KEY, device="cuda")

    def attend(*x):
        return attention(*x, dropout_p=P, dropout_key=key)

    torch.compiler.reset()
    graph = torch.compile(attend, fullgraph=True, backend=backend)
    assert_identical(step(lambda *x: (graph(*x).mul_(3),), inputs), step(lambda *x: (attend(*x) * 3,), inputs))


def test_an_ensemble_of_converted_layers_runs_under_vmap():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device="cuda", dtype=torch.bfloat16).eval()
    (x,) = normal((3, 2, 20, 32))
    expected = torch.stack([layer(sample) for sample in x])
    torch.testing.assert_close(torch.vmap(leanops.convert(layer))(x), expected, rtol=0.03, atol=0.06)


def test_backward_runs_forward_again_only_after_an_edit():
    inputs = leaves(operands(70, 90, 32))
    (output,) = ours()(*inputs)
    grad = torch.randn_like(output)
    assert not runs_flash_kernel(lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True))
    output.detach().zero_()
    assert runs_flash_kernel(lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True))


def test_it_saves_the_inputs_the_output_a_number_for_each_query_and_the_key():
    inputs, saved = leaves(operands(500, 700, 64)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        output = attention(*inputs, dropout_p=P)
    assert sum(saved) == sum(x.nbytes for x in (*inputs, output)) + 4 * 2 * 3 * 500 + 16


def peak_bytes(call):
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def test_memory_is_linear_in_the_length():
    inputs = operands(30000, 30000, 64, batch=(1, 2))
    seen = torch.arange(30000, device="cuda") < 20000
    assert peak_bytes(lambda: step(ours(attn_mask=seen, is_causal=True), inputs)) < 3 * sum(x.nbytes for x in inputs)


def with_padding(padding, is_causal=False):
    dropout = Dropout(P, torch.tensor(KEY))
    return lambda query, key, value, bias: (plans.attention(query, key, value, bias, padding, dropout, is_causal),)


@each_width
@causal_or_not
def test_padding_and_a_learned_bias_together_need_nothing_of_the_weights_size(width, is_causal):
    inputs = [*operands(300, 300, width, batch=(4, 3)), *normal((1, 3, 300, 300))]
    padding = (torch.arange(300) < torch.tensor([[300], [129], [64], [7]])).cuda()[:, None, None]

    def drop(weights):
        return weights * reference_mask(weights.shape, P, torch.tensor(KEY)).cuda() / (1 - P)

    def stock(query, key, value, bias):
        joined = bias.where(padding, -math.inf)
        return (stock_attention(query, key, value, joined, is_causal=is_causal, drop=drop, stored=actual),)

    actual = step(with_padding(padding, is_causal), inputs)
    expected = step(stock, [x.double() for x in inputs], [random_like(inputs[:1])[0].double()])
    assert_near(actual, expected)

    large = [*operands(2048, 2048, 8, batch=(32, 2)), *normal((1, 2, 2048, 2048))]
    call = with_padding(torch.rand(32, 1, 1, 2048, device="cuda") > 0.2, is_causal)
    assert peak_bytes(lambda: step(call, large)) < 32 * large[-1].nbytes / 4


def test_a_graph_of_forward_and_backward_replays_with_eagers_masks():
    inputs = leaves([*operands(100, 130, 64), *normal((100, 130))])
    seen, (upstream,) = torch.rand(2, 1, 100, 130, device="cuda") > 0.2, random_like(inputs[:1])

    def call():
        output = attention(*inputs, dropout_p=P) + attention(*inputs[:3], seen, dropout_p=P)
        return output.detach(), *torch.autograd.grad(output, inputs, upstream)

    torch.manual_seed(1)
    expected = [call() for _ in range(3)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    torch.manual_seed(1)
    for eager in expected:
        graph.replay()
        assert_identical(results, eager)


def test_inductor_compiles_it_once_for_every_length_with_eagers_masks():
    def call(query, key, value, bias):
        return (attention(query.transpose(1, 2), key, value, bias, P).transpose(1, 2).flatten(2),)

    torch.compiler.reset()
    dynamic = torch.compile(call, fullgraph=True, dynamic=True)
    for stance, length in [("default", 70), ("fail_on_recompile", 133)]:
        inputs, results = normal((2, length, 3, 32), *[(2, 3, length + 9, 32)] * 2, (length, length + 9)), []
        with torch.compiler.set_stance(stance), torch._functorch.config.patch(enable_autograd_cache=False):
            for form in (dynamic, call):
                torch.manual_seed(1)
                results.append(step(form, inputs))
        assert_identical(*results)


def test_a_second_derivative_goes_through_the_definition():
    inputs, results = operands(20, 30, 16), []
    for tensors in (leaves(inputs), leaves([x.double() for x in inputs])):
        (grad,) = torch.autograd.grad(ours()(*tensors)[0].sum(), tensors[0], create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), tensors))
    assert_near(*results, roundings=12)


def small_model(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 60, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=96), add_pooling_layer=False)
    return transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=60, d_model=64, d_kv=64, d_ff=96, num_layers=2, num_heads=2)
    )


def model_step(model, length, rows=slice(None)):
    ids = torch.randint(2, 60, (4, length), generator=torch.Generator().manual_seed(0)).cuda()
    padding = (torch.arange(length) < length - torch.tensor([[0], [3], [length // 2], [9]])).long().cuda()
    torch.manual_seed(1)
    output = model(ids[rows], attention_mask=padding[rows])[0]
    tuned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output, tuned, random_like([output]))


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_converted_model_keeps_off_cudnn_without_dropout_and_is_as_accurate_as_stock(name):
    stock = small_model(name).to("cuda", torch.bfloat16).eval()
    converted, exact = leanops.convert(copy.deepcopy(stock)), model_step(copy.deepcopy(stock).double(), 131)
    assert runs_flash_kernel(lambda: model_step(converted, 131))
    assert not any("cudnn" in kernel for kernel in kernels_of(lambda: model_step(converted, 131)))
    errors = [
        torch.cat([(a - b).flatten() for a, b in zip(model_step(model, 131), exact, strict=True)]).norm()
        for model in (converted, stock)
    ]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_shards_of_a_converted_model_match_one_process_with_no_flag(name):
    model = leanops.convert(small_model(name).to("cuda", torch.bfloat16))
    whole = model_step(model, 70)[0]
    leanops.distributed.shard_batch(model, 1, 2)
    torch.testing.assert_close(model_step(model, 70, slice(2, 4))[0], whole[2:], rtol=0.05, atol=0.05)


@pytest.mark.parametrize(("length", "training"), list(itertools.product([61, 192], [True, False])))
def test_a_converted_t5_survives_offloading_and_low_scores(length, training):
    model = leanops.convert(small_model("t5").to("cuda", torch.bfloat16)).train(training)
    model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.requires_grad_(False).weight.sub_(120)
    expected = model_step(model, length)
    assert all(result.isfinite().all() for result in expected)
    with torch.autograd.graph.save_on_cpu():
        assert_identical(model_step(model, length), expected)
