"""Values and gradients against float64, in every dtype and mix of dtypes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import leanops
from agreement import assert_agrees, assert_identical, assert_rounds_from, random_like, step
from op_table import ACTIVATIONS, DTYPES, KEYED, MAIN, PREDICTABLE, each, each_dtype, named

pytestmark = pytest.mark.cpu_kernel

HALVES = [torch.float16, torch.bfloat16]
NORMS = named("layer_norm", "rms_norm")
# Whole vectors, and rows that end inside one.
SHAPES = [(4, 6, 5, 16), (3, 5, 37)]


@each(PREDICTABLE)
@each_dtype
def test_values_and_gradients_are_rounded_once(row, dtype, device):
    for shape in SHAPES:
        outputs = assert_agrees(row, row.sample(shape, device=device, dtype=dtype))
        assert all(output.dtype == row.result_dtype(dtype) and output.device.type == device for output in outputs)


@each([row for row in PREDICTABLE if "x" in row.inputs and len(row.inputs) > 1])
@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("residual_is_half", [False, True], ids=["float32_residual", "half_residual"])
def test_a_half_input_takes_float32_parameters(row, half, residual_is_half, device):
    dtypes = {**dict.fromkeys(("x", *row.factors), half), "residual": half if residual_is_half else torch.float32}
    for shape in SHAPES:
        sample = zip(row.inputs, row.sample(shape, device=device), strict=True)
        outputs = assert_agrees(row, [tensor.to(dtypes.get(name, torch.float32)) for name, tensor in sample])
        expected = row.result_dtype(dtypes["residual" if "residual" in row.inputs else "x"])
        assert {output.dtype for output in outputs} == {expected}


@each(
    named(
        "bias",
        "bias_dim1",
        "bias_cublas",
        "fused",
        "gelu_tanh",
        "layer_norm",
        "norm",
        "linear",
        "lora",
        "gated",
        "rotary",
    )
)
@each_dtype
def test_each_input_may_have_a_dtype_of_its_own(row, dtype, device):
    for position, other in itertools.product(range(len(row.inputs)), DTYPES):
        inputs = list(row.sample(device=device, dtype=dtype))
        inputs[position] = inputs[position].to(other)
        assert_agrees(row, row.with_factors_in(inputs[0].dtype, inputs), case=f"input {position} in {other}:")


@each(NORMS)
@each_dtype
def test_out_dtype_sets_only_that_of_normed(row, dtype, device):
    for shape, out_dtype in itertools.product(SHAPES, DTYPES):
        normed, total = assert_agrees(row.but(out_dtype=out_dtype), row.sample(shape, device=device, dtype=dtype))
        assert (normed.dtype, total.dtype) == (out_dtype, dtype)


@each([row for row in KEYED if not row.op.startswith("dropout")])
def test_eval_drops_nothing_and_does_the_rest(row, device):
    assert_agrees(row.but(training=False), row.sample(device=device))


@each(KEYED)
@pytest.mark.parametrize("p", [1e-9, 0.1, 0.7, 1.0])
def test_the_scale_follows_the_rate(row, p, device):
    assert_agrees(row.but(p=p), row.sample(device=device))


def root_mean_square(tensor):
    return tensor.detach().double().square().mean().sqrt().item()


@each([*MAIN, *named("relu", "gelu_tanh", "silu")])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_errors_are_no_larger_than_stock_pytorchs(row, dtype, device):
    row, inputs = row.keyed(), row.sample((4, 128, 128), device=device, dtype=dtype)
    upstream = random_like(row(*inputs))
    ours, stock = step(row, inputs, upstream), step(row.stock, inputs, upstream)
    exact = step(row.stock, [tensor.double() for tensor in inputs], [grad.double() for grad in upstream])
    for position, (our, their, right) in enumerate(zip(ours, stock, exact, strict=True)):
        # Within one float32 rounding, which of two sound methods comes closer is chance.
        chance = torch.finfo(torch.float32).eps / 2 * root_mean_square(right)
        assert root_mean_square(our - right) <= 1.01 * root_mean_square(their - right) + chance, position


# Forms that do not cancel in the tails, as torch's own do even in float64.
EXACT_ACTIVATIONS = {
    "gelu": lambda z: z * torch.special.erfc(-z / math.sqrt(2)) / 2,
    "gelu_tanh": lambda z: z * torch.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "silu": lambda z: z * torch.sigmoid(z),
}
BANDS = [0, 1e-3, 0.5, 1, 2, 3, 4, 6, 9, 14, 30, 100, 6e4, 1e12]


@pytest.mark.parametrize("activation", EXACT_ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("sign", [-1, 1])
def test_activations_are_as_accurate_as_stock_all_along_their_tails(activation, dtype, sign, device):
    def value_and_slope(function, z):
        return step(lambda z: (function(z),), [z], [torch.ones_like(z)])

    for low, high in itertools.pairwise(band for band in BANDS if band <= torch.finfo(dtype).max):
        z = sign * torch.linspace(low, high, 2048, device=device).to(dtype)
        ours = value_and_slope(lambda z: leanops.bias_dropout_add(z, activation=activation), z)
        stock = value_and_slope(ACTIVATIONS[activation], z)
        exact = value_and_slope(EXACT_ACTIVATIONS[activation], z.double())
        for what, our, their, right in zip(["value", "slope"], ours, stock, exact, strict=True):
            single = torch.finfo(torch.float32)
            chance = 2 * single.eps * right.abs().max() + 1e3 * single.tiny
            assert (our - right).abs().max() <= (their - right).abs().max() + chance, (what, low, high)


@pytest.mark.parametrize("activation", EXACT_ACTIVATIONS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_precision_number_is_activated_to_within_its_rounding(activation, dtype, device):
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    z = torch.where(z.isfinite(), z, 0)
    actual = leanops.bias_dropout_add(z, activation=activation)
    stored = torch.finfo(dtype)
    # Stock GELU is 0 from about 1e-7 down.
    smallest = max(stored.tiny * stored.eps, 1e-9)
    exact = EXACT_ACTIVATIONS[activation](z.double())
    torch.testing.assert_close(actual.double(), exact, rtol=0.55 * stored.eps, atol=smallest)


def by_definition(call, inputs, upstream):
    """As `step`, but under torch.func, where an op runs as its definition."""
    outputs, backward = torch.func.vjp(call, *inputs)
    return (*outputs, *backward(tuple(upstream)))


each_way = pytest.mark.parametrize("way", [step, by_definition], ids=["kernel", "definition"])


@pytest.mark.parametrize(
    ("activation", "way"),
    [*((name, step) for name in ACTIVATIONS), *((name, by_definition) for name in ["none", "relu", "gelu", "silu"])],
)
@each_dtype
def test_every_finite_size_gives_an_activations_true_slope(activation, dtype, way, device):
    stored = torch.finfo(dtype)
    powers = torch.linspace(math.log2(stored.tiny), math.log2(stored.max), 8192, dtype=torch.float64)
    z = powers.exp2().clamp(max=stored.max).to(device, dtype)
    z = torch.cat([z, -z])
    _, slope = way(lambda z: (leanops.bias_dropout_add(z, activation=activation),), [z], [torch.ones_like(z)])
    # Beyond 50 every slope is flat to float64's last place, and torch's own formulas overflow in the end.
    near = z.double().clamp(-50, 50)
    _, exact = step(lambda z: (ACTIVATIONS[activation](z),), [near], [torch.ones_like(near)])
    assert_rounds_from(slope, exact, "the slope", compute=torch.promote_types(dtype, torch.float32))


@pytest.mark.parametrize("ulps", [0, 1], ids=["constant", "nearly_constant"])
@each_dtype
@each_way
def test_a_flat_row_at_a_tiny_eps_is_normed_no_worse_than_by_torch(ulps, dtype, way, device):
    stored = torch.finfo(dtype)
    sizes = [1e-20, 1e-3, 0.1, 1, -1234.567, 6e4, 1e9, 1e15]
    levels = torch.tensor([[size] for size in sizes if abs(size) < stored.max], dtype=torch.float64)
    for width, eps in itertools.product([1, 3, 100, 768, 4099], [1e-12, 1e-20]):
        # Which method comes closer on one short row is chance, so each level has many, and its worst counts.
        shape = (max(768 // width, 4), len(levels), width)
        x = (levels * (1 + ulps * stored.eps * torch.randint(-1, 2, shape))).flatten(0, 1).to(device, dtype)
        weight, upstream = torch.ones_like(x[0]), random_like([x])

        def stock(x, eps=eps):
            return (F.layer_norm(x, x.shape[1:], eps=eps),)

        ours = way(lambda x, w=weight, e=eps: leanops.bias_dropout_add_norm(x, None, None, w, eps=e)[:1], [x], upstream)
        # Moving a row changes neither result, and this move is exact.
        exact = step(stock, [x.double() - x[:, :1].double()], [upstream[0].double()])
        for what, our, their, right in zip(
            ["normed", "gradient"], ours, step(stock, [x], upstream), exact, strict=True
        ):
            # Where the true result overflows, so may ours.
            error, stock_error, size = (
                part.abs().nan_to_num(math.inf, math.inf).view(shape).amax((0, 2))
                for part in (our - right, their - right, right)
            )
            allowed = 8 * stored.eps * size + stored.tiny + (2 * stock_error if ulps else 0)
            assert ((error <= allowed) | (size > stored.max)).all(), (what, width, eps, error, allowed)


@pytest.mark.parametrize("width", [7, 768, 1001, 8192, 20000])
def test_the_variance_stays_right_when_the_mean_is_ten_thousand_times_the_spread(width, device):
    (row,) = named("layer_norm_p0")
    x, residual, weight = row.sample((4, width), device=device)
    inputs = [x, residual + 1e4, weight]
    upstream = random_like([x, x])
    normed, total, *actual = step(row, inputs, upstream)
    exact_normed, _, *exact = step(lambda *wide: row.reference(*wide, stored=(normed, total)), inputs, upstream)
    assert_rounds_from(normed, exact_normed)
    # Backward has the mean as a float32, as in stock PyTorch. This is its last place, in units of the spread.
    mean_rounding = 1e4 * torch.finfo(torch.float32).eps
    for grad, right in zip(actual, exact, strict=True):
        assert root_mean_square(grad - right) <= mean_rounding * root_mean_square(right)


@each(NORMS)
@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_norm_does_not_depend_on_the_size_of_its_input(row, size, device):
    row = row.keyed().but(eps=0.0)
    x, bias, residual, *parameters = row.sample(device=device)
    inputs = (x * size, bias * size, residual * size, *parameters)
    outputs = row(*inputs)
    assert_rounds_from(outputs[0], row.reference(*inputs, stored=outputs)[0])


def test_float16_sums_do_not_overflow_on_the_way(device):
    x = torch.full((4, 64), 6e4, dtype=torch.float16, device=device)
    assert_identical(leanops.bias_dropout_add(x, x[0], -x), x)
    normed, _ = leanops.bias_dropout_add_norm(x, None, None, torch.ones_like(x[0]), norm="rms")
    assert_identical(normed, torch.ones_like(x))


@each(named("bias", "bias_cublas", "fused", "gelu", "layer_norm", "norm", "linear"))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parameter_gradients_over_65536_rows_are_close_and_repeat_exactly(row, dtype, device):
    width, repeats = (264, 20) if device == "cuda" else (3, 3)
    row, inputs = row.keyed(), row.sample((65536, width), device=device, dtype=dtype)
    upstream = random_like(assert_agrees(row, inputs))
    first = step(row, inputs, upstream)
    for _ in range(repeats - 1):
        assert all(map(torch.equal, step(row, inputs, upstream), first))
