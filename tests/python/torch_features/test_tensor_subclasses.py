"""A tensor whose storage does not hold its value gives torch's result, or is refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.masked import masked_tensor
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.utils._expanded_weights import ExpandedWeight
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT
from torch.testing import assert_close

import leanops
from agreement import assert_identical
from op_table import KEY, ONE_OF_EACH, ROWS, P, each, reference_mask, stock_attention
from random_state import untouched_generators
from subjects import seeded

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias will produce NaNs")

each_bias = pytest.mark.parametrize("make_bias", [causal_lower_right, causal_upper_left])
ATTENTIONS = {
    "function": leanops.scaled_dot_product_attention,
    "packet": torch.ops.leanops.scaled_dot_product_attention,
    "overload": torch.ops.leanops.scaled_dot_product_attention.default,
    "module": lambda q, k, v, mask, p, **options: leanops.nn.ScaledDotProductAttention(p)(q, k, v, mask, **options),
}
each_attention = pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)


def operands(queries, keys, device="cpu"):
    return [torch.randn(2, 2, length, 8, device=device, requires_grad=True) for length in (queries, keys, keys)]


def as_bool_mask(make_bias, queries, keys, device="cpu"):
    last_seen = torch.arange(queries) + (keys - queries if make_bias is causal_lower_right else 0)
    return (torch.arange(keys) <= last_seen[:, None]).to(device)


def with_gradients(output, inputs):
    assert type(output) is torch.Tensor
    return output, *torch.autograd.grad(output, inputs, output.detach().cos())


@each_attention
@each_bias
@pytest.mark.parametrize("lengths", [(3, 9), (5, 5), (9, 3), (1, 7)], ids=str)
@pytest.mark.parametrize("p", [0.0, 1e-12])  # The second takes the kernels that drop, and keeps everything.
def test_causal_bias_gives_torchs_result(attend, make_bias, lengths, p, device):
    inputs, bias = operands(*lengths, device), make_bias(*lengths)
    actual = with_gradients(attend(*inputs, bias, p, scale=0.3), inputs)
    expected = with_gradients(F.scaled_dot_product_attention(*inputs, bias, scale=0.3), inputs)
    # On a GPU torch leaves the result of a query that sees no key unspecified.
    assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=device == "cuda")


@each_bias
@pytest.mark.parametrize("lengths", [(3, 9), (9, 3)], ids=str)
def test_causal_bias_drops_by_the_key(make_bias, lengths, device):
    inputs, key = operands(*lengths, device), torch.tensor(KEY)
    kept = reference_mask((2, 2, *lengths), P, key).to(device)
    actual = leanops.scaled_dot_product_attention(*inputs, make_bias(*lengths), P, dropout_key=key)
    seen = as_bool_mask(make_bias, *lengths, device)
    expected = stock_attention(*inputs, seen, drop=lambda weights: weights * kept / (1 - P))
    assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [causal_upper_left(6, 9), causal_lower_right(9, 9)], ids=["upper_left", "square"])
def test_causal_bias_that_is_causal_can_replace_saves_no_mask(bias):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda _: None):
        leanops.scaled_dot_product_attention(*operands(bias.seq_len_q, 9), bias, P)
    assert saved
    assert torch.bool not in saved


@each_bias
@pytest.mark.parametrize("name", ["function", "packet", "module"])
def test_compiled_causal_bias_gives_eagers_result(name, make_bias):
    torch.compiler.reset()
    inputs, module = operands(3, 9), leanops.nn.ScaledDotProductAttention(P)

    def attend(mask):
        ours = module(*inputs, mask) if name == "module" else ATTENTIONS[name](*inputs, mask, P)
        return ours + F.scaled_dot_product_attention(*inputs, mask)

    actual = seeded(torch.compile(attend, fullgraph=True, backend="aot_eager"), make_bias(3, 9))
    assert_close(with_gradients(actual, inputs), with_gradients(seeded(attend, as_bool_mask(make_bias, 3, 9)), inputs))


@each_attention
@each_bias
def test_causal_bias_with_is_causal_is_refused_as_torch_refuses_it(attend, make_bias):
    with pytest.raises(ValueError, match="CausalBias"):
        F.scaled_dot_product_attention(*operands(3, 9), make_bias(3, 9), is_causal=True)
    with pytest.raises(ValueError, match=r"scaled_dot_product_attention: is_causal must be false .* CausalBias"):
        attend(*operands(3, 9), make_bias(3, 9), P, is_causal=True)


@each(ONE_OF_EACH)
def test_causal_bias_as_any_other_operand_is_refused_before_any_draw(row):
    arguments = row.keyed().arguments(*row.sample())
    for name in (name for name, argument in arguments.items() if isinstance(argument, torch.Tensor)):
        for op in (getattr(leanops, row.op), getattr(torch.ops.leanops, row.op)):
            refusal = rf"leanops\.{row.op}: {name} must not be a CausalBias"
            with untouched_generators("cpu"), pytest.raises(TypeError, match=refusal):
                op(**{**arguments, name: causal_upper_left(3, 9)})


def with_each_input_changed(row, change):
    inputs = row.sample((16, 16))
    for at in range(len(inputs)):
        yield [change(each) if index == at else each for index, each in enumerate(inputs)]


class Tagged(torch.Tensor):
    """A subclass that adds nothing."""


LAZY = {
    "async_collective": (AsyncCollectiveTensor, torch.clone),
    "zero": (lambda tensor: torch._efficientzerotensor(tensor.shape), torch.zeros_like),
    "tagged": (lambda tensor: tensor.as_subclass(Tagged), torch.clone),
}


@each(ONE_OF_EACH)
@pytest.mark.parametrize(("lazy", "resolved"), LAZY.values(), ids=LAZY)
def test_a_lazy_tensor_gives_the_result_of_its_value(row, lazy, resolved):
    for inputs, values in zip(with_each_input_changed(row, lazy), with_each_input_changed(row, resolved), strict=True):
        actual = [torch.tensor(output.tolist()) for output in seeded(row, *inputs)]
        assert_identical(actual, seeded(row, *values))


class OwnMatmul(torch.Tensor):
    """Holds a matrix as half of its value, and knows only how to be transposed and multiplied."""

    def __new__(cls, half):
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape, half.stride(), dtype=half.dtype)
        tensor.half_value = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.t.default:
            return cls(args[0].half_value.t())
        assert op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return op(*args[:-1], 2 * args[-1].half_value)

    __torch_function__ = torch._C._disabled_torch_function_impl


@each([row for row in ROWS if "linear" in row.op])
def test_a_weight_with_a_matmul_of_its_own_is_asked_for_it(row):
    x, weight, *others = row.sample()
    assert_close(row.keyed()(x, OwnMatmul(weight / 2), *others), row.keyed()(x, weight, *others))


def masked(tensor):
    return masked_tensor(tensor, tensor > 0)


def semi_structured(tensor):
    return SparseSemiStructuredTensorCUSPARSELT(tensor.shape, tensor, None, None, None, None)


OPAQUE = {
    "MaskedTensor": masked,
    "UninitializedParameter": lambda _: torch.nn.UninitializedParameter(),
    "UninitializedBuffer": lambda _: torch.nn.UninitializedBuffer(),
    "SparseSemiStructured": semi_structured,
    "Expanded Weights": lambda tensor: ExpandedWeight(tensor.clone().requires_grad_(), 16, "sum"),
    "[Ss]parse": torch.Tensor.to_sparse,
    "[Mm]kldnn": torch.Tensor.to_mkldnn,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@each(ONE_OF_EACH)
@pytest.mark.parametrize("kind", OPAQUE)
def test_a_tensor_that_no_op_can_read_is_refused_by_name(row, kind):
    for name, inputs in zip(row.inputs, with_each_input_changed(row, OPAQUE[kind]), strict=True):
        if kind == "SparseSemiStructured" and (row.op == "lora_linear" or ("linear" in row.op and name in row.factors)):
            continue  # The matmul is torch's, and this class has one of its own.
        with pytest.raises((TypeError, ValueError, RuntimeError), match=kind):
            getattr(leanops, row.op)(**row.arguments(*inputs))
