"""What is particular to `linear`, and to several projections as one GEMM."""

import functools
import itertools
import math
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leanops
from agreement import (
    assert_agrees,
    assert_identical,
    assert_matmul_rounds_from,
    assert_rows_round_from,
    fresh_memory_as_nan,
    gradients,
    leaves,
    random_like,
    step,
)
from gpu_profile import kernels_of
from layouts import LAYOUTS
from op_table import ACTIVATIONS, DTYPES, P, each, each_dtype, linear_row, named
from plans import as_one_call, gemms_of, run_step
from random_state import untouched_generators

FORMS = named("linear", "linear_gelu", "linear_relu")
HALVES = [torch.bfloat16, torch.float16]
each_half = pytest.mark.parametrize("half", HALVES, ids=str)
# Rows, input width and output width. Each width in turn is padded, and then both.
PADDED = [(128, 131, 24), (130, 16, 129), (129, 133, 139)]
each_padded = pytest.mark.parametrize("sizes", PADDED, ids=str)


def sized(row, out):
    """The row with this output width."""
    options = row.options
    return linear_row(row.name, " ".join(row.inputs), options["activation"], options["p"], lambda _: out).keyed()


def autocast(call, device, dtype=torch.bfloat16):
    return torch.autocast(device, dtype)(lambda *inputs: call(*inputs))


def subsets(names):
    return [chosen for count in range(1, len(names) + 1) for chosen in itertools.combinations(names, count)]


def assert_is_one_node(output, inputs):
    earlier = [node.variable for node, _ in output.grad_fn.next_functions if node is not None]
    assert {id(tensor) for tensor in earlier} == {id(tensor) for tensor in inputs if tensor.requires_grad}


# Values


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("p", [0.0, P])
@pytest.mark.parametrize("optional", ["", "bias", "residual", "bias residual"])
def test_every_combination_of_stages(activation, p, optional, device):
    row = linear_row("linear", f"x weight {optional}", activation, p)
    assert_agrees(row, row.sample((3, 5, 14), device=device))


@each(FORMS)
@each_dtype
def test_any_pair_of_widths(row, dtype, device):
    for width, out in [(1, 1), (1, 9), (7, 1), (1001, 7), (7, 1001), (8200, 16), (16, 12288), (65537, 2), (2, 65537)]:
        form = sized(row, out)
        assert_agrees(form, form.sample((3, width), device=device, dtype=dtype), case=f"from {width} to {out},")


@each(FORMS)
@each_dtype
def test_an_empty_width_gives_zeros(row, dtype, device):
    for width, out in [(0, 5), (5, 0)]:
        form = sized(row, out)
        inputs = form.sample((2, 3, width), device=device, dtype=dtype)
        assert assert_agrees(form, inputs)[0].shape == (2, 3, out)


def assert_error_is_at_most_twice_stocks(ours, stock, exact):
    for position, (our, their, right) in enumerate(zip(ours, stock, exact, strict=True)):
        chance = torch.finfo(torch.float32).eps / 2 * right.norm()
        assert (our - right).norm() <= 2 * (their - right).norm() + chance, position


@each([*FORMS, linear_row("relu_and_the_rest", "x weight bias residual", "relu")])
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("sizes", [(256, 96, 64), PADDED[-1]], ids=["aligned", "padded"])
def test_the_error_is_at_most_twice_stock_pytorchs(row, mode, sizes, device):
    row = sized(row, sizes[2])
    inputs = row.sample(sizes[:2], device=device, dtype=torch.float32 if mode == "autocast" else getattr(torch, mode))

    def stock(x, weight, bias, residual=None):
        # Stock code adds the bias inside its GEMM, and so rounds once less.
        biased = F.linear(x, weight, bias)
        return replace(named("fused")[0], options=row.options).stock(biased, None, residual)

    calls = [autocast(call, device) if mode == "autocast" else call for call in (row, stock)]
    upstream = random_like(calls[0](*inputs))
    exact = step(row.stock, [tensor.double() for tensor in inputs], [grad.double() for grad in upstream])
    assert_error_is_at_most_twice_stocks(*(step(call, inputs, upstream) for call in calls), exact)


def test_it_drops_what_dropout_drops_from_the_gemms_output(device):
    x, weight, key = torch.randn(6, 8, device=device), torch.randn(20, 8, device=device), leanops.new_key()
    assert_close(leanops.linear(x, weight, p=P, key=key), leanops.dropout(F.linear(x, weight), P, key=key))


def test_vmap_may_batch_the_key_alone(device):
    (row,) = named("linear")
    inputs, keys = row.sample(device=device), torch.stack([leanops.new_key(device) for _ in range(2)])
    assert_close(torch.func.vmap(lambda key: row.keyed(key)(*inputs)[0])(keys)[1], row.keyed(keys[1])(*inputs)[0])


def test_shards_of_the_rows_and_of_the_weight_join_to_the_whole(device):
    (row,) = named("linear")
    row, (x, weight, bias, residual) = row.keyed(), row.sample((7, 14), device=device)
    (whole,) = row(x, weight, bias, residual)
    for rows, columns in itertools.product([slice(0, 3), slice(3, 7)], [slice(0, 5), slice(5, 21)]):
        shard = row.but(global_size=whole.shape, global_offset=(rows.start, columns.start))
        assert_close(shard(x[rows], weight[columns], bias[columns], residual[rows, columns])[0], whole[rows, columns])


@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_one_tensor_may_be_several_operands(mixed, device):
    row = sized(FORMS[0], 8)
    x, _, bias, _ = row.sample((8, 8), device=device)
    call = autocast(row, device) if mixed else row
    output, grad = step(lambda x: call(x, x, bias, x), [x])
    expected, grad_x, grad_weight, _, grad_residual = step(call, [x, x, bias, x])
    assert_close((output, grad), (expected, grad_x + grad_weight + grad_residual))


@pytest.mark.parametrize("arguments", ["x weight", "x weight bias", "x weight bias residual"])
@pytest.mark.parametrize("shape", [(16,), (5, 16), (2, 3, 16), (2, 64, 131)], ids=str)
def test_the_result_may_be_edited_in_place(arguments, shape, device):
    row = linear_row("linear", arguments, p=0.0, out_width=lambda width: width)
    inputs = row.sample(shape, device=device, dtype=torch.bfloat16)
    assert_identical(step(lambda *t: (row(*t)[0].mul_(2),), inputs), step(lambda *t: (row(*t)[0] * 2,), inputs))


@each(FORMS)
def test_an_edit_to_what_backward_needs_is_noticed(row, device):
    for saved in row.saves:
        inputs = [tensor * 1 for tensor in row.sample(device=device, requires_grad=True)]
        outputs = row(*inputs)
        (dict(zip(row.inputs, inputs, strict=True)) | dict(enumerate(outputs)))[saved].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            outputs[0].sum().backward()


def test_gemms_follow_torchs_float32_precision_on_the_cpu():
    row = linear_row("linear", "x weight", p=0.0)
    inputs, before = row.sample((128, 128)), torch.get_float32_matmul_precision()
    exact = step(row, inputs)
    torch.set_float32_matmul_precision("medium")
    try:
        ours, stock = step(row, inputs), step(row.stock, inputs)
    finally:
        torch.set_float32_matmul_precision(before)
    if torch.allclose(stock[0], exact[0], atol=1e-4):
        pytest.skip("this CPU has no faster, rougher GEMM")
    assert_close(ours, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.cuda
def test_gemms_follow_torchs_tf32_setting(monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    row = linear_row("linear", "x weight", p=0.0)
    inputs = row.sample((256, 256), device="cuda")
    exact, errors = step(row.reference, inputs), {}
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        errors[allowed] = [(ours - right).norm() for ours, right in zip(step(row, inputs), exact, strict=True)]
    assert all(rough > 30 * fine for rough, fine in zip(errors[True], errors[False], strict=True))


# One node


@each([*FORMS, linear_row("bare", "x weight", p=0.0)])
@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("shape", [(16,), (4, 5, 16), (2, 64, 131)], ids=str)
def test_a_call_is_one_autograd_node(row, mixed, shape, device):
    for layout in (torch.clone, LAYOUTS["reversed"]):
        inputs = leaves(map(layout, row.sample(shape, device=device)))
        assert_is_one_node((autocast(row, device) if mixed else row)(*inputs)[0], inputs)


@each(FORMS)
def test_backward_makes_only_the_gemms_that_are_asked_for(row, device):
    inputs = row.sample(device=device, requires_grad=True)
    outputs = row(*inputs)
    upstream, by_name = random_like(outputs), dict(zip(row.inputs, inputs, strict=True))
    for names in subsets(row.inputs):
        wanted = [by_name[name] for name in names]
        gemms = gemms_of(lambda w=wanted: torch.autograd.grad(outputs, w, upstream, retain_graph=True))
        assert len(gemms) == len({"x", "weight"} & set(names)), names


def saved_by(call, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None):
        call(*inputs)
    return saved


@each(FORMS)
@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_each_factor_is_saved_only_for_the_gradient_of_the_other(row, mixed, device):
    sample, itemsize = row.sample(device=device), 2 if mixed else 4
    sizes = {name: tensor.numel() * itemsize for name, tensor in zip(row.inputs, sample, strict=True)}
    result_bytes = math.prod(row.result_shape(row.shape)) * itemsize
    for needed in subsets(row.inputs):
        inputs = [t.detach().requires_grad_(name in needed) for name, t in zip(row.inputs, sample, strict=True)]
        saved = saved_by(autocast(row, device) if mixed else row, inputs)
        expected = [sizes["x"]] * ("weight" in needed) + [sizes["weight"]] * ("x" in needed)
        expected += [result_bytes] * (row.options["activation"] != "none")
        matrices = [tensor.untyped_storage().nbytes() for tensor in saved if tensor.dim() > 1]
        assert sorted(matrices) == sorted(expected), needed


def test_under_autocast_the_graph_lets_a_float32_x_go(device):
    (row,) = named("linear")
    x, *others = row.sample(device=device, requires_grad=True)
    x = x * 1
    storage, outputs = weakref.ref(x.untyped_storage()), autocast(row, device)(x, *others)
    del x
    assert outputs[0].requires_grad
    assert storage() is None


# Autocast


def assert_follows_float64(call, row, inputs, half):
    """For `call`, which is the row with its factors cast to `half`."""
    inputs = leaves(inputs)
    with fresh_memory_as_nan():
        outputs = call(*inputs)
        upstream = random_like(outputs)
        grads = gradients(outputs, inputs, upstream)
    assert [grad.dtype for grad in grads] == [tensor.dtype for tensor in inputs]
    assert outputs[0].dtype == (inputs[3].dtype if "residual" in row.inputs else half)
    wide = [tensor.double() for tensor in row.with_factors_in(half, inputs)]
    exact = step(lambda *t: row.reference(*t, stored=outputs), wide, [grad.double() for grad in upstream])
    for name, actual, right in zip(["the result", *row.inputs], (*outputs, *grads), exact, strict=True):
        assert_matmul_rounds_from(actual, right, name, dtype=half, compute=torch.float32)


@each(FORMS)
@each_half
def test_autocast_takes_factors_of_any_dtypes_and_gives_each_its_own_gradient(row, half, device):
    row, (x, weight, *others) = row.keyed(), row.sample(device=device)
    for x_dtype, weight_dtype in itertools.product([torch.float32, *HALVES], repeat=2):
        inputs = [x.to(x_dtype), weight.to(weight_dtype), *others]
        assert_follows_float64(autocast(row, device, half), row, inputs, half)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_autocast_takes_any_layout(layout, device):
    row = FORMS[0].keyed()
    inputs = [LAYOUTS[layout](tensor) for tensor in row.sample(device=device)]
    assert_follows_float64(autocast(row, device), row, inputs, torch.bfloat16)


def test_autocast_leaves_float64_alone(device):
    row = FORMS[0].keyed()
    inputs = row.sample(device=device, dtype=torch.float64)
    assert_identical(step(autocast(row, device), inputs), step(row, inputs))


def test_autocast_of_another_device_casts_nothing():
    row = FORMS[0].keyed()
    inputs = row.sample()
    torch.set_autocast_enabled("cuda", True)
    try:
        actual = step(row, inputs)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert_identical(actual, step(row, inputs))


@each(FORMS)
@pytest.mark.parametrize("half", [None, torch.float16], ids=str)
def test_backward_ignores_the_autocast_that_it_runs_under(row, half, device):
    row, inputs = row.keyed(), row.sample(device=device, requires_grad=True)
    outputs = (autocast(row, device, half) if half else row)(*inputs)
    upstream = random_like(outputs)
    expected = torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        assert_identical(torch.autograd.grad(outputs, inputs, upstream), expected)


def test_a_weight_changed_inside_one_autocast_region_takes_effect(device):
    x, weight = torch.randn(4, 8, device=device), torch.randn(6, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        before = leanops.linear(x, weight)
        weight.data.mul_(2)
        assert_identical(leanops.linear(x, weight), 2 * before)


@pytest.mark.cuda
def test_a_float32_gradient_is_not_rounded_to_16_bits():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("float32 results of 16-bit GEMMs need Ampere")
    row = linear_row("linear", "x weight", p=0.0)
    inputs = [tensor.bfloat16().float() for tensor in row.sample((64, 32), device="cuda")]
    call = autocast(row, "cuda")
    upstream = random_like(call(*inputs))
    exact = step(row.reference, inputs, [upstream[0].double()])
    assert_close(step(call, inputs, upstream)[1:], exact[1:], rtol=1e-4, atol=1e-4)


def penalty_gradients(call, inputs, needed=None):
    inputs = [tensor.detach().requires_grad_(needed is None or at in needed) for at, tensor in enumerate(inputs)]
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    grads = torch.autograd.grad(call(*inputs)[0].float().sin().sum(), trained, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), trained)


@each(FORMS[:2])
@pytest.mark.parametrize("sizes", [(40, 16, 24), PADDED[-1]], ids=["aligned", "padded"])
@pytest.mark.parametrize("needed", [None, (0,), (1,), (2,), (1, 2)], ids=str)
def test_a_gradient_penalty_under_autocast_reaches_the_float32_operands(row, sizes, needed, device):
    row = sized(row, sizes[2])
    inputs = row.sample(sizes[:2], device=device)
    actual = penalty_gradients(autocast(row, device, torch.float16), inputs, needed)
    for ours, right in zip(actual, penalty_gradients(row.reference, inputs, needed), strict=True):
        assert ours.dtype == torch.float32
        assert (ours - right).norm() < 16 * torch.finfo(torch.float16).eps * right.norm()


@each(FORMS)
@pytest.mark.parametrize("way", ["checkpoint", "hooks"])
def test_a_gradient_penalty_under_autocast_survives_tensors_that_are_not_kept(row, way, device):
    call, inputs = autocast(row.keyed(), device), row.sample(device=device)
    expected = penalty_gradients(call, inputs)
    if way == "checkpoint":
        actual = penalty_gradients(functools.partial(checkpoint, call, use_reentrant=False), inputs)
    else:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            actual = penalty_gradients(call, inputs)
    assert_identical(actual, expected)


@each_padded
def test_batched_upstream_gradients_pass_through_casts_and_padding(sizes, device):
    row = sized(FORMS[1], sizes[2])
    inputs = row.sample(sizes[:2], device=device, requires_grad=True)
    (output,) = autocast(row, device)(*inputs)
    upstream = torch.stack(random_like([output, output]))
    batched = torch.autograd.grad(output, inputs, upstream, retain_graph=True, is_grads_batched=True)
    for actual, alone in zip(batched, torch.autograd.grad(output, inputs, upstream[1]), strict=True):
        assert_matmul_rounds_from(actual[1], alone.double(), dtype=torch.bfloat16, compute=torch.float32)


def test_compiled_autograd_takes_the_node_with_its_casts_and_padding(device):
    row = sized(FORMS[1], PADDED[-1][2])
    call, inputs = autocast(row, device), row.sample(PADDED[-1][:2], device=device)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        compiled = step(call, inputs)
    for actual, eager in zip(compiled, step(call, inputs), strict=True):
        assert_matmul_rounds_from(actual, eager.double(), dtype=torch.bfloat16, compute=torch.float32)


WRAPPERS = {
    "reentrant_checkpoint": lambda call: functools.partial(checkpoint, call, use_reentrant=True),
    "checkpoint": lambda call: functools.partial(checkpoint, call, use_reentrant=False),
    "script": torch.jit.script,
    "compile": functools.partial(torch.compile, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WRAPPERS)
def test_autocast_reaches_the_op_through(way, device):
    def block(x, weight, bias):
        return leanops.linear(x, weight, bias, None, 0.3, activation="gelu")

    def train(call):
        torch.manual_seed(3)
        inputs = FORMS[1].sample(device=device, requires_grad=True)
        output = autocast(call, device)(*inputs)
        output.backward(*random_like([output]))
        return output.dtype, [output.float(), *(tensor.grad for tensor in inputs)]

    (dtype, actual), (_, expected) = train(WRAPPERS[way](block)), train(block)
    assert dtype == torch.bfloat16
    assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-3)


# Widths that are padded


@each([*FORMS, linear_row("bare", "x weight", p=0.0)])
@each_padded
def test_padding_changes_no_value(row, sizes, device):
    row = sized(row, sizes[2])
    for dtype in DTYPES:
        (output,) = assert_agrees(row, row.sample(sizes[:2], device=device, dtype=dtype))
        assert output.is_contiguous()
    assert_follows_float64(autocast(row, device), row, row.sample(sizes[:2], device=device), torch.bfloat16)


@each_padded
def test_padding_supports_any_layout_and_any_one_gradient(sizes, device):
    row = sized(FORMS[0], sizes[2])
    sample = row.sample((1, *sizes[:2]), device=device, dtype=torch.bfloat16)
    for name in row.inputs:
        assert_agrees(row, sample, needed=[name])
    for name in ("transposed", "offset_by_one", "odd_columns", "one_sample_repeated"):
        layout = LAYOUTS[name]
        assert_agrees(row, [*map(layout, sample)], upstream=lambda grads, f=layout: [*map(f, grads)], case=name)


@pytest.mark.parametrize("where", range(3), ids=["x", "weight", "gradient"])
def test_padding_spreads_no_inf(where, device):
    row = linear_row("linear", "x weight", p=0.0, out_width=lambda _: PADDED[-1][2])
    inputs = row.sample(PADDED[-1][:2], device=device, dtype=torch.bfloat16)
    tensors = [*inputs, *random_like(row(*inputs))]
    tensors[where][-1, -1] = tensors[where][3, 0] = math.inf
    probe = torch.ones(129, 136, dtype=torch.bfloat16)
    if device == "cpu" and not F.linear(probe.index_fill(0, torch.tensor(3), math.inf), probe)[2].isfinite().all():
        pytest.skip("torch's own GEMM spreads an inf to the row before, as oneDNN's does with AMX")
    wide = [tensor.double() for tensor in tensors]
    ours, exact = step(row, tensors[:2], tensors[2:]), step(row.stock, wide[:2], wide[2:])
    assert_identical([tensor.isfinite() for tensor in ours], [tensor.isfinite() for tensor in exact])


@pytest.mark.parametrize("mixed", [False, True], ids=["bfloat16", "autocast"])
def test_every_gemm_of_an_odd_width_is_aligned(mixed, device):
    row = sized(FORMS[0], 139)
    inputs = row.sample((128, 133), device=device, dtype=torch.float32 if mixed else torch.bfloat16)
    gemms = gemms_of(lambda: step(autocast(row, device) if mixed else row, inputs))
    assert len(gemms) == 3
    assert all(size % 8 == 0 for gemm in gemms for matrix in gemm for size in matrix), gemms


@pytest.mark.parametrize("mixed", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("trained", ["x", "weight", "x weight bias"])
@pytest.mark.parametrize("classes", [1025, 1151])
def test_a_head_of_an_odd_width_pads_the_gradient_of_the_loss(classes, trained, mixed, device):
    shapes = {"x": (2, 70, 24), "weight": (classes, 24), "bias": (classes,)}
    values = {name: torch.randn(shape, device=device).div(2).bfloat16() for name, shape in shapes.items()}
    target = torch.randint(classes - 70, classes, (140,), device=device)

    def gradients(linear, loss, dtype):
        inputs = [value.detach().to(dtype).requires_grad_(name in trained) for name, value in values.items()]
        with torch.autocast(device, torch.bfloat16, mixed):
            logits = linear(*inputs)
        wanted = [each for each in inputs if each.requires_grad]
        return torch.autograd.grad(loss(logits.view(-1, classes), target, reduction="sum"), wanted)

    def our_gradients():
        return gradients(leanops.linear, leanops.cross_entropy, torch.float32 if mixed else torch.bfloat16)

    with fresh_memory_as_nan():
        actual = our_gradients()
    for ours, exact in zip(actual, gradients(F.linear, F.cross_entropy, torch.float64), strict=True):
        assert_rows_round_from(ours, exact, dtype=torch.bfloat16, terms=0)
    sizes = {size for gemm in gemms_of(our_gradients) for matrix in gemm for size in matrix}
    assert sizes == {140, 24, math.ceil(classes / 64) * 64}


@pytest.mark.slow
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)], ids=["x", "weight", "both"])
def test_a_large_gradient_of_an_odd_width_is_padded_in_slices(trained, device):
    rows, out = 2**16, 1027  # A slice then has 1024 columns.
    x, weight, upstream = (torch.randn(shape, device=device).bfloat16() for shape in ((rows, 8), (out, 8), (rows, out)))
    wanted, actual = [(x, weight)[at].requires_grad_() for at in trained], []
    y = leanops.linear(x, weight)
    with fresh_memory_as_nan():
        gemms = gemms_of(lambda: actual.extend(torch.autograd.grad(y, wanted, upstream)))
    assert {size for gemm in gemms for matrix in gemm for size in matrix} == {rows, 8, 1024, 64}
    exact = torch.autograd.grad(F.linear(x.float(), weight.float()), wanted, upstream.float())
    for ours, right in zip(actual, exact, strict=True):
        assert_rows_round_from(ours, right.double())


@pytest.mark.parametrize("hooked", [0, 1], ids=["logits", "their_view"])
def test_a_hook_on_the_logits_of_an_odd_head_gets_a_dense_gradient(hooked, device):
    x, weight = leaves(torch.randn(shape, device=device).bfloat16() for shape in ((2, 70, 8), (1025, 8)))
    logits, seen = leanops.linear(x, weight), []
    both = logits, logits.view(140, -1)
    loss = leanops.cross_entropy(both[1], torch.arange(140, device=device))
    both[hooked].register_hook(lambda grad: seen.append(grad.is_contiguous()))
    loss.backward()
    assert seen == [True]


def test_a_few_rows_are_not_worth_padding_the_weight(device):
    row = sized(FORMS[0], 139)
    inputs = row.sample((4, 133), device=device, dtype=torch.bfloat16)
    assert gemms_of(lambda: row(*inputs)) == [[[4, 133], [133, 139]]]


# Bad input


BAD_CALLS = {
    "weight_dtype": (
        lambda x, w: {"weight": w.double()},
        TypeError,
        "weight.*float32.*float64|weight.*float64.*float32",
    ),
    "weight_1d": (lambda x, w: {"weight": w[0]}, ValueError, r"weight.*\[6\]"),
    "weight_3d": (lambda x, w: {"weight": w[None]}, ValueError, r"weight.*\[1, 9, 6\]"),
    "weight_transposed": (lambda x, w: {"weight": w.T}, ValueError, r"weight.*\[6, 9\]"),
    "bias_of_xs_width": (lambda x, w: {"bias": x[0]}, ValueError, r"bias.*\b6\b.*\b9\b|bias.*\b9\b.*\b6\b"),
    "bias_of_one": (lambda x, w: {"bias": x[0, :1]}, ValueError, r"bias.*\b1\b"),
    "bias_2d": (lambda x, w: {"bias": w.T[:1]}, ValueError, r"bias.*\[1, 9\]"),
    "bias_0d": (lambda x, w: {"bias": x[0, 0]}, ValueError, r"bias.*\[\]"),
    "residual_of_xs_shape": (lambda x, w: {"residual": x}, ValueError, r"residual.*\[4, 6\]"),
    "residual_that_would_broadcast": (lambda x, w: {"residual": w.T[:1]}, ValueError, r"residual.*\[1, 9\]"),
    "residual_of_another_rank": (lambda x, w: {"residual": w.T[None, :4]}, ValueError, r"residual.*\[1, 4, 9\]"),
    "window_of_x": (lambda x, w: {"global_size": [8, 6], "global_offset": [0, 0]}, ValueError, "lies outside"),
}


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
@pytest.mark.parametrize("way", ["eager", "definition"])
def test_operands_that_do_not_fit_are_refused_before_any_draw(changes, error, message, way, device):
    x, weight = torch.ones(4, 6, device=device), torch.ones(9, 6, device=device)

    def call(x):
        return leanops.linear(**{"x": x, "weight": weight, "p": P} | changes(x, weight))

    with untouched_generators(device), pytest.raises(error, match=rf"^leanops\.linear: .*({message})"):
        call(x) if way == "eager" else torch.func.vjp(call, x)


def test_autocast_does_not_make_float64_fit(device):
    x = torch.ones(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16), pytest.raises(TypeError, match=r"^leanops\.linear: .*float64"):
        leanops.linear(x, x.double())


# Several projections of one input


def projections(x, weights, biases):
    return run_step("linear", x, weights, biases)[0]


def stock_projections(x, weights, biases):
    return torch.cat([F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)], -1)


def projection_sample(device, shape=(2, 5, 16), outs=(8, 3, 13), dtype=torch.float32):
    """x, each weight, then each bias."""
    weights = [torch.randn(out, shape[-1]) / math.sqrt(shape[-1]) for out in outs]
    return [tensor.to(device, dtype) for tensor in (torch.randn(shape), *weights, *map(torch.randn, outs))]


def on_flat_inputs(project, missing=()):
    def call(x, *parameters):
        count = len(parameters) // 2
        biases = [None if at in missing else bias for at, bias in enumerate(parameters[count:])]
        return (project(x, list(parameters[:count]), biases),)

    return call


def assert_projects(inputs, *, missing=(), half=None):
    """The inputs that need a gradient get the right one, from one node."""
    call, device = on_flat_inputs(projections, missing), inputs[0].device.type
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    with fresh_memory_as_nan():
        outputs = (autocast(call, device, half) if half else call)(*inputs)
        upstream = random_like(outputs)
        actual = gradients(outputs, inputs, upstream)
    expected = on_flat_inputs(stock_projections, missing)(*wide)
    expected += gradients(expected, wide, [upstream[0].double()])
    dtype = half or inputs[0].dtype
    assert outputs[0].dtype == dtype
    assert all(hasattr(node, "variable") for node, _ in outputs[0].grad_fn.next_functions if node is not None)
    for position, (ours, right) in enumerate(zip((*outputs, *actual), expected, strict=True)):
        assert (ours is None) == (right is None), position
        if right is not None:
            compute = torch.promote_types(dtype, torch.float32)
            assert_matmul_rounds_from(ours, right, f"result {position}", dtype=dtype, compute=compute, terms=10)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "outs"),
    [((2, 5, 16), (8, 3, 13)), ((16,), (5,)), ((0, 16), (4, 4)), ((3, 7), (2, 0, 1)), ((128, 131), (70, 61))],
    ids=["three", "one", "no_rows", "no_columns", "padded"],
)
def test_projections_lie_side_by_side(dtype, shape, outs, device):
    assert_projects(leaves(projection_sample(device, shape, outs, dtype)))


@pytest.mark.parametrize("half", [None, torch.bfloat16], ids=["float32", "autocast"])
def test_projections_take_any_mix_of_frozen_and_missing_parameters(half, device):
    sample = projection_sample(device, outs=(8, 5))
    for trained, missing in itertools.product(subsets(range(len(sample))), [(), (0,), (1,), (0, 1)]):
        if set(trained) - {3 + at for at in missing}:
            inputs = [tensor.detach().requires_grad_(at in trained) for at, tensor in enumerate(sample)]
            assert_projects(inputs, missing=missing, half=half)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("half", [None, torch.float16], ids=["float32", "autocast"])
def test_projections_take_any_layout(layout, half, device):
    assert_projects(leaves(map(LAYOUTS[layout], projection_sample(device))), half=half)


def test_projections_under_autocast_take_parameters_of_several_dtypes(device):
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
    assert_projects(leaves(tensor.to(next(dtypes)) for tensor in projection_sample(device)), half=torch.bfloat16)


def test_projections_are_one_gemm_forward_and_two_backward(device):
    inputs = projection_sample(device)
    assert len(gemms_of(lambda: step(autocast(on_flat_inputs(projections), device), inputs))) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [None, "transposed", "offset_by_one", "aligned_columns"])
@pytest.mark.parametrize("missing", [(0, 1, 2), (1,)], ids=["no_bias", "biases"])
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_large_projections_are_right_in_any_layout(layout, missing, x_dtype):
    x, *parameters = projection_sample("cuda", (3, 43, 1024), (2112, 2176, 2112), torch.bfloat16)
    inputs = [x.to(x_dtype), *parameters]
    assert_projects(leaves(map(LAYOUTS[layout], inputs) if layout else inputs), missing=missing, half=torch.bfloat16)


@pytest.mark.cuda
def test_large_weights_are_not_copied_to_join_them():
    inputs = projection_sample("cuda", (128, 1024), (2112, 2112), torch.bfloat16)
    call = on_flat_inputs(projections, missing=(0, 1))
    assert len(gemms_of(lambda: step(call, inputs))) == 5
    assert not [name for name in kernels_of(lambda: step(call, inputs)) if "copies_kernel" in name]


@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_projections_see_a_change_to_a_weight(mixed, device):
    inputs, call = leaves(projection_sample(device)), on_flat_inputs(projections, missing=range(3))
    with torch.autocast(device, torch.bfloat16, mixed):
        (before,) = call(*inputs)
        inputs[2].data.mul_(2)
        (after,) = call(*inputs)
    assert_identical(after, torch.cat([before[..., :8], 2 * before[..., 8:11], before[..., 11:]], -1))


def test_projections_accumulate_each_parameters_gradient_apart(device):
    inputs, call = leaves(projection_sample(device)), on_flat_inputs(projections)
    upstream = random_like(call(*inputs))
    for _ in range(2):
        torch.autograd.backward(call(*inputs), upstream)
    assert_identical([tensor.grad for tensor in inputs], [2 * grad for grad in step(call, inputs, upstream)[1:]])


def test_projections_may_use_one_weight_twice(device):
    x, weight, bias = projection_sample(device, outs=(5,))
    ours, stock = (
        step(lambda x, w, b, f=project: (f(x, [w, w], [b, b]),), [x, weight, bias])
        for project in (projections, stock_projections)
    )
    assert_close(ours, stock)


def test_projections_have_second_derivatives(device):
    call = on_flat_inputs(projections, missing=(1,))
    inputs = leaves(projection_sample(device, (2, 3), (2, 1), torch.float64))
    assert torch.autograd.gradgradcheck(lambda *used: call(*used, inputs[-1]), inputs[:-1], check_fwd_over_rev=True)
    inputs, stock = projection_sample(device), on_flat_inputs(stock_projections)
    actual = penalty_gradients(autocast(on_flat_inputs(projections), device, torch.float16), inputs)
    for ours, right in zip(actual, penalty_gradients(stock, inputs), strict=True):
        assert (ours - right).norm() < 16 * torch.finfo(torch.float16).eps * right.norm()


def test_projections_compile_and_transform(device):
    inputs, call = projection_sample(device), on_flat_inputs(projections)
    expected = step(on_flat_inputs(stock_projections), inputs)
    compiled = torch.compile(as_one_call(call), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(step(compiled, inputs), expected)
    outputs, backward = torch.func.vjp(call, *inputs)
    assert_close((*outputs, *backward(tuple(random_like(outputs)))), expected)


BAD_PROJECTIONS = {
    "no_weights": (lambda w, b: ([], []), ValueError),
    "too_few_biases": (lambda w, b: ([w, w], [b]), ValueError),
    "too_many_biases": (lambda w, b: ([w], [b, b]), ValueError),
    "another_width": (lambda w, b: ([w, w[:, 1:]], [b, b]), ValueError),
    "bias_of_another_length": (lambda w, b: ([w, w], [b[1:], torch.cat([b, b[:1]])]), ValueError),
    "another_device": (lambda w, b: ([w, w.to("meta")], [b, b]), ValueError),
    "another_dtype": (lambda w, b: ([w, w.double()], [b, b]), TypeError),
    "integer_bias": (lambda w, b: ([w, w], [b, b.long()]), TypeError),
}


@pytest.mark.parametrize(("parameters", "error"), BAD_PROJECTIONS.values(), ids=BAD_PROJECTIONS)
def test_projections_that_do_not_fit_are_refused(parameters, error, device):
    x, weight, bias = projection_sample(device, outs=(5,))
    with pytest.raises(error, match=r"^leanops\."):
        projections(x, *parameters(weight, bias))


@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("op", ["linear", "projections"])
def test_a_freed_operand_is_refused_before_it_is_cast_or_joined(op, mixed, device):
    call = on_flat_inputs(projections) if op == "projections" else leanops.linear
    outs = (8, 5) if op == "projections" else (8,)
    for position in range(1 + 2 * len(outs)):
        inputs = leaves(projection_sample(device, outs=outs))
        inputs[position].untyped_storage().resize_(0)
        with torch.autocast(device, torch.bfloat16, mixed), pytest.raises(ValueError, match=r"needs \d+ bytes"):
            call(*inputs)
