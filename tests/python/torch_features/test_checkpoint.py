"""Recomputation gets the masks that forward had. test_compile.py does the same for compiled checkpoints."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import leanops
from agreement import assert_identical, leaves, random_like
from op_table import KEYED, ONE_OF_EACH, each
from subjects import CALLS, seeded


def selective(is_saved):
    def policy(context, op, *args, **kwargs):
        # torch cannot save the result of a write.
        saved = is_saved(op) and not op._schema.is_mutable
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}


FORMS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "saving_our_ops": selective(lambda op: op.namespace == "leanops"),
    "saving_draws": selective(lambda op: torch.Tag.nondeterministic_seeded in op.tags),
    "saving_matmuls": selective(lambda op: op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)),
    "saving_nothing": selective(lambda op: False),
}
every_form = pytest.mark.parametrize("form", FORMS)


def twice_and_squared(row):
    """Two draws, whose results backward needs."""
    return lambda *inputs: tuple(a * b for a, b in zip(row(*inputs), row(*inputs), strict=True))


def train(call, inputs, watched=None):
    """Reentrant checkpointing refuses `torch.autograd.grad`. A draw comes between the two passes, and one after."""

    def mode_of(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    inputs, device = leaves(inputs), inputs[0].device
    with mode_of("forward"):
        outputs = seeded(call, *inputs)
    between = leanops.new_key(device)
    with mode_of("backward"):
        torch.autograd.backward(outputs, random_like(outputs))
    return outputs, [tensor.grad for tensor in inputs], between, leanops.new_key(device)


@every_form
@each(CALLS)
def test_checkpoint_changes_no_bit(row, device, form):
    call, inputs = twice_and_squared(row), row.sample(device=device)
    assert_identical(train(functools.partial(checkpoint, call, **FORMS[form]), inputs), train(call, inputs))


@pytest.mark.parametrize("form", ["reentrant", "non_reentrant"])
@pytest.mark.parametrize("watched", ["forward", "backward"])
@each([row for row in ONE_OF_EACH if row.drops])
def test_a_dispatch_mode_may_watch_one_pass_alone(row, device, form, watched):
    call, inputs = twice_and_squared(row), row.sample(device=device)
    assert_identical(train(functools.partial(checkpoint, call, **FORMS[form]), inputs, watched), train(call, inputs))


@every_form
@each(KEYED)
def test_a_generator_of_ones_own_is_refused_in_recomputation(row, device, form):
    call = twice_and_squared(row.but(generator=torch.Generator(device)))
    with pytest.raises(ValueError, match=rf"leanops.{row.op}: generator cannot be used during backward.*new_key"):
        train(functools.partial(checkpoint, call, **FORMS[form]), row.sample(device=device))


@each(KEYED)
def test_a_key_drawn_outside_needs_no_saved_random_state(row, device):
    call = twice_and_squared(row.keyed(leanops.new_key(generator=torch.Generator(device))))
    checkpointed = functools.partial(checkpoint, call, use_reentrant=False, preserve_rng_state=False)
    inputs = row.sample(device=device)
    assert_identical(train(checkpointed, inputs), train(call, inputs))


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 8)])
def test_an_edit_of_a_matmul_that_was_kept_is_noticed(shape, device):
    def block(x, weight):
        return leanops.linear(x, weight).add_(x).sin()

    x, weight = (torch.randn(size, device=device, requires_grad=True) for size in (shape, (8, 8)))
    with pytest.raises(RuntimeError, match="has been mutated"):
        checkpoint(block, x, weight, **FORMS["saving_matmuls"]).sum().backward()
