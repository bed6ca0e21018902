"""Offloading and FSDP free or empty a parameter between uses. An op that then needs it raises an error."""

import itertools

import pytest
import torch

import leanops
from agreement import assert_identical, gradients, random_like
from op_table import KEY, KEYED, ONE_OF_EACH, P, each, named
from subjects import seeded

ROWS = [*ONE_OF_EACH, *named("bias_cublas", "gelu", "rms_norm", "linear_gelu", "attention_learned_mask")]
# Torch raises the second where the op takes a view before its kernel runs.
FREED = r"^leanops\.\w+: \w+ needs \d+ bytes, but its storage has \d+|^setStorage"


def free(tensor):
    tensor.untyped_storage().resize_(0)


def shorten(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)


def empty(tensor):
    tensor.data = tensor.new_empty(0)


@each(ROWS)
@pytest.mark.parametrize("release", [free, shorten])
def test_an_input_that_was_freed_before_forward_is_refused(row, release, device):
    for position, requires_grad in itertools.product(range(len(row.inputs)), [False, not row.op.endswith("_")]):
        inputs = row.sample(device=device, requires_grad=requires_grad)
        release(inputs[position])
        with pytest.raises((ValueError, RuntimeError), match=FREED):
            getattr(leanops, row.op)(**row.keyed().arguments(*inputs))


@each([row for row in ROWS if len(row.inputs) > 1])
def test_an_input_that_was_emptied_before_forward_is_refused(row, device):
    for position in range(len(row.inputs)):
        inputs = row.sample(device=device, requires_grad=True)
        empty(inputs[position])
        with pytest.raises(ValueError, match=rf"^leanops\.{row.op}: .*\b0\b"):
            row.keyed()(*inputs)


@each(ROWS)
@pytest.mark.parametrize("release", [free, shorten, empty])
def test_backward_refuses_a_released_input_or_gives_the_right_gradients(row, release, device):
    def backward(released=None):
        inputs = row.sample(device=device, requires_grad=True)
        outputs = seeded(row.keyed(), *inputs)
        upstream = random_like(outputs)
        if released is not None:
            release(inputs[released])
        return gradients(outputs, inputs, upstream)

    expected = backward()
    is_varlen = row.op == "varlen_attention"
    backward_op = "scaled_dot_product_attention" if is_varlen else row.op
    for position, name in enumerate(row.inputs):
        # A view keeps the memory that emptying lets go.
        is_saved_as_view = is_varlen or name == "attn_mask"
        if name in row.saves and not (is_saved_as_view and release is empty):
            with pytest.raises(ValueError, match=rf"^leanops\.{backward_op}: "):
                backward(position)
        else:
            assert_identical(backward(position), expected)


@each([row for row in ROWS if row in KEYED])
def test_a_freed_key_is_refused_in_both_passes(row, device):
    key, inputs = torch.tensor(KEY, device=device), row.sample(device=device, requires_grad=True)
    outputs = row.keyed(key)(*inputs)
    free(key)
    with pytest.raises(ValueError, match=FREED):
        gradients(outputs, inputs, random_like(outputs))
    with pytest.raises(ValueError, match=FREED):
        row.keyed(key)(*inputs)
    with pytest.raises(ValueError, match=FREED):
        leanops.dropout_mask([9], P, key)


@each(ROWS)
def test_inputs_that_are_freed_and_gathered_again_give_the_right_gradients(row, device):
    inputs = row.sample(device=device, requires_grad=True)
    outputs = row.keyed()(*inputs)
    upstream = random_like(outputs)
    expected = torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)
    for tensor in inputs:
        kept = tensor.detach().clone()
        free(tensor)
        tensor.untyped_storage().resize_(kept.nbytes)
        tensor.data.copy_(kept)
    assert_identical(gradients(outputs, inputs, upstream), expected)


@each(named("gelu", "layer_norm", "norm", "linear_gelu"))
def test_a_definition_refuses_a_freed_parameter(row, device):
    row, inputs = row.keyed(), row.sample(device=device, requires_grad=True)
    outputs = row(*inputs)
    parameter = next(name for name in ("norm_weight", "weight", "bias") if name in row.inputs)
    free(inputs[list(row.inputs).index(parameter)])
    with pytest.raises(ValueError, match=FREED):
        torch.autograd.grad(outputs, inputs, random_like(outputs), create_graph=True)
    with pytest.raises(ValueError, match=FREED):
        torch.func.vjp(row, *inputs)


def test_a_freed_value_is_not_written_as_json(device):
    module = leanops.nn.Value(torch.ones(64, device=device))
    free(module.value)
    with pytest.raises(ValueError, match=r"^leanops\..* needs 256 bytes"):
        module.to_json()
