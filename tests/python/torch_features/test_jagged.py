"""An op on a jagged nested tensor is that op on its `values()`."""

import pytest
import torch

import leanops
from agreement import assert_identical, step
from op_table import ROWS, P, each, named
from random_state import untouched_generators
from subjects import seeded

OFFSETS = (0, 3, 3, 4, 9)
VALUES_SHAPE = (OFFSETS[-1], 5, 8)
JAGGED_OPS = (
    "dropout",
    "dropout_",
    "bias_add",
    "bias_dropout_add",
    "bias_dropout_add_norm",
    "gated",
    "linear",
    "lora_linear",
    "norm",
)
# A row's `dim` and `shared_dims` count from the front, where a jagged tensor has one more dimension.
JAGGED = [
    row for row in ROWS if row.op in JAGGED_OPS and row.options.get("dim", -1) < 0 and "shared_dims" not in row.options
]


def jagged(values, offsets=None):
    offsets = torch.tensor(OFFSETS, device=values.device) if offsets is None else offsets
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def nest(inputs):
    """Nests the inputs that have x's rank, all on the same offsets."""
    offsets = torch.tensor(OFFSETS, device=inputs[0].device)
    return [jagged(tensor, offsets) if tensor.dim() == inputs[0].dim() else tensor for tensor in inputs]


def through_jagged(row):
    """The row as a function of `values()`."""

    def call(*inputs):
        nested = nest(inputs)
        outputs = row(*nested)
        assert all(output.shape == row.result_shape(nested[0].shape) for output in outputs)
        return [output.values() for output in outputs]

    return call


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@each(JAGGED)
def test_a_jagged_call_equals_the_call_on_its_values(row, device, training):
    row, inputs = row.but(training=training) if row.drops else row, row.sample(VALUES_SHAPE, device=device)
    assert_identical(seeded(step, through_jagged(row), inputs), seeded(step, row, inputs))


@each(JAGGED)
def test_a_jagged_call_works_in_inference_mode(row, device):
    inputs = row.sample(VALUES_SHAPE, device=device)
    nested = nest(inputs)
    with torch.inference_mode():
        for tensors in (nested, [tensor.clone() for tensor in nested]):
            assert_identical([output.values() for output in seeded(row, *tensors)], seeded(row, *inputs))


def test_dimensions_count_as_the_jagged_tensors_own(device):
    values, bias = torch.randn(VALUES_SHAPE, device=device), torch.randn(VALUES_SHAPE[1], device=device)
    assert_identical(leanops.bias_add(jagged(values), bias, 2).values(), values + bias[:, None])
    assert_identical(
        leanops.bias_add(jagged(values).transpose(1, 2), bias, 1).values().transpose(0, 1), values + bias[:, None]
    )
    actual = seeded(leanops.dropout, jagged(values), P, shared_dims=[2])
    assert_identical(actual.values(), seeded(leanops.dropout, values, P, shared_dims=[1]))


def test_in_place_dropout_writes_to_the_values(device):
    values = torch.randn(VALUES_SHAPE, device=device)
    expected, x = seeded(leanops.dropout, values, P), jagged(values)
    assert seeded(leanops.dropout_, x, P) is x
    assert_identical(values, expected)


def test_eval_returns_x_itself():
    x = jagged(torch.randn(VALUES_SHAPE))
    assert leanops.dropout(x, P, training=False) is x


def test_modules_take_jagged_tensors_eager_and_compiled(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Sequential(leanops.nn.Dropout(P, portable=True), leanops.nn.Bias(VALUES_SHAPE[-1]))
            self.second = leanops.nn.BiasDropoutAdd(VALUES_SHAPE[-1], P, activation="gelu")
            self.third = leanops.nn.BiasDropoutAddNorm(VALUES_SHAPE[-1], P)

        def forward(self, x):
            return self.third(self.second(self.first(x), x), x)

    def on_jagged(model):
        return lambda values: [output.values() for output in model(jagged(values))]

    model, inputs = Block().to(device), [torch.randn(VALUES_SHAPE, device=device)]
    expected = seeded(step, model, inputs)
    assert_identical(seeded(step, on_jagged(model), inputs), expected)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_identical(seeded(step, on_jagged(compiled), inputs), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_dropout_takes_a_strided_nested_tensor_as_torchs_does(device):
    def call(values):
        x = torch.nested.as_nested_tensor(list(values.tensor_split(OFFSETS[1:-1])))
        assert leanops.dropout(x, P, training=False) is x
        return (torch.cat(leanops.nn.Dropout(P)(x).unbind()),)

    (row,) = named("dropout")
    inputs = row.sample(VALUES_SHAPE, device=device)
    assert_identical(seeded(step, call, inputs), seeded(step, row, inputs))


def with_holes(x):
    return torch.nested.nested_tensor_from_jagged(x.values(), x.offsets(), lengths=x.offsets().diff())


def strided(x):
    return torch.nested.as_nested_tensor(list(x.unbind()), layout=torch.strided)


BIAS = torch.ones(VALUES_SHAPE[-1])
REFUSALS = {
    "batch_dim": (lambda x: leanops.bias_add(x, BIAS, 0), ValueError, "bias_add: dim must be a regular dimension"),
    "ragged_dim": (lambda x: leanops.dropout(x, shared_dims=[1]), ValueError, "dropout: each of shared_dims must be"),
    "ragged_last_dim": (
        lambda x: leanops.bias_dropout_add_norm(x.transpose(1, 3), None, None, torch.ones(VALUES_SHAPE[0])),
        ValueError,
        "bias_dropout_add_norm: the dim that it works along must be a regular dimension",
    ),
    "ragged_norm": (lambda x: leanops.norm(x.transpose(1, 3)), ValueError, "norm: .* must be a regular dimension"),
    "ragged_matmul": (
        lambda x: leanops.linear(x.transpose(1, 3), torch.ones(2, VALUES_SHAPE[0]), p=P),
        ValueError,
        "linear: .* must be a regular dimension",
    ),
    "matmul_with_other_offsets": (
        lambda x: leanops.linear(x, BIAS.diag(), None, jagged(x.values()), P),
        ValueError,
        "linear: residual must be jagged with x's own offsets",
    ),
    "holes": (lambda x: leanops.dropout(with_holes(x)), ValueError, "dropout: x must have no holes"),
    "window": (lambda x: leanops.dropout(x, global_size=[9] * 4), ValueError, "dropout: a nested x has no global_size"),
    "other_offsets": (
        lambda x: leanops.bias_dropout_add(x, None, jagged(x.values()), P),
        ValueError,
        "bias_dropout_add: residual must be jagged with x's own offsets",
    ),
    "dense_residual": (
        lambda x: leanops.bias_dropout_add(x, None, x.values(), P),
        ValueError,
        "bias_dropout_add: residual must be jagged",
    ),
    "dense_x": (lambda x: leanops.bias_dropout_add(x.values(), None, x, P), TypeError, "bias_dropout_add: .*jagged"),
    "nested_bias": (lambda x: leanops.bias_add(x, x), TypeError, "bias_add: only x may be nested, but bias is"),
    "strided": (lambda x: leanops.bias_add(strided(x), BIAS), TypeError, "bias_add: .*x must be jagged"),
    "bad_p": (lambda x: leanops.dropout(x, 2), ValueError, "dropout: p must be between 0 and 1"),
    "cudnn": (leanops.cudnn_dropout, TypeError, "cudnn_dropout: x must not be a nested tensor"),
    "attention": (
        lambda x: leanops.scaled_dot_product_attention(x, x, x),
        TypeError,
        "scaled_dot_product_attention: query must be a strided tensor",
    ),
    "value": (leanops.value, TypeError, "value: data must not be a nested tensor"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("call", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_what_has_no_meaning_on_a_nested_tensor_is_refused_before_any_draw(call, error, message):
    with untouched_generators("cpu"), pytest.raises(error, match=f"leanops.{message}"):
        call(jagged(torch.ones(VALUES_SHAPE)))
