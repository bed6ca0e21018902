"""A view whose sign is lazy, such as `z.conj().imag`, acts as its value does."""

import pytest
import torch

import leanops
from agreement import assert_identical, random_like, step
from op_table import KEY, KEYED, ONE_OF_EACH, P, as_tuple, each, named, reference_mask
from subjects import seeded

ROWS = [*ONE_OF_EACH, *named("bias_cublas", "gelu", "linear_gelu", "attention_learned_mask")]
each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def negated(tensor):
    """The same value, over memory that holds its opposite."""
    return tensor.detach().neg()._neg_view()


def with_one_negated(tensors):
    return [[negated(tensor) if tensor is chosen else tensor for tensor in tensors] for chosen in tensors]


def call(row, inputs):
    """Unlike a row's own call, this hands an op that works in place the view itself."""
    return as_tuple(seeded(getattr(leanops, row.op), **row.arguments(*inputs)))


@each(ROWS)
def test_each_input_and_upstream_gradient_may_be_negated(row, device):
    row, inputs = row.keyed(), row.sample(device=device)
    upstream = random_like(row(*inputs))
    expected = seeded(step, row, inputs, upstream)
    for changed in with_one_negated(inputs):
        assert_identical(seeded(step, row, changed, upstream), expected)
    for changed in with_one_negated(upstream):
        assert_identical(seeded(step, row, inputs, changed), expected)


@each(ROWS)
@each_mode
def test_each_input_may_be_negated_without_autograd(row, mode, device):
    row = row.keyed()
    expected = call(row, row.sample(device=device))
    with mode():
        for position in range(len(row.inputs)):
            assert_identical(call(row, with_one_negated(row.sample(device=device))[position]), expected)


@each([row for row in ROWS if row in KEYED])
def test_a_key_may_be_negated(row, device):
    inputs, key = row.sample(device=device), torch.tensor(KEY)
    expected = step(row.keyed(key), inputs)
    for place in sorted({"cpu", device}):
        assert_identical(step(row.keyed(negated(key.to(place))), inputs), expected)
        with torch.inference_mode():
            assert_identical(row.keyed(negated(key.to(place)))(*inputs)[0], expected[0])


@each_mode
def test_a_negated_key_gives_the_mask_of_its_value(mode, device):
    key = torch.tensor(KEY)
    with mode():
        assert_identical(leanops.dropout_mask([99], P, negated(key.to(device))).cpu(), reference_mask([99], P, key))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_in_place_writes_through_to_the_complex_tensor(mode, device):
    key = torch.tensor(KEY)
    with mode():
        z = torch.randn(64, dtype=torch.cfloat, device=device)
        expected = torch.complex(z.real, z.imag * 2 * reference_mask(z.shape, 0.5, key).to(device))
        view = z.conj().imag
        assert view.is_neg()
        assert leanops.dropout_(view, 0.5, key=key) is view
    assert_identical(z, expected)


def test_dropout_in_place_on_a_negated_view_reaches_the_gradient_of_its_base(device):
    key = torch.tensor(KEY)
    factor = 2 * reference_mask([64], 0.5, key).to(device)

    def through_a_view(real, imaginary):
        z = torch.complex(real, imaginary)
        leanops.dropout_(z.conj().imag, 0.5, key=key)
        return z.real, z.imag

    inputs = torch.randn(2, 64, device=device).unbind()
    assert_identical(
        step(through_a_view, inputs),
        step(lambda real, imaginary: (real * 1, imaginary * factor), inputs),
    )
