"""A call that is cut short while it saves for backward, as a checkpoint's recomputation is, leaves nothing behind."""

import itertools
import weakref

import pytest
import torch

from leaks import after_collecting, failing_to_save, inputs_left_by_checkpoints
from op_table import each
from subjects import CALLS

each_precision = pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])


def under(autocast, row):
    def call(*inputs):
        with torch.autocast(inputs[0].device.type, torch.bfloat16, autocast):
            return row(*inputs)

    return call


class Witness(torch.autograd.Function):
    """Its node lives for as long as any node after it does."""

    @staticmethod
    def forward(context, x, tokens):
        context.token = token = torch.empty(0)
        tokens.append(weakref.ref(token))
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad, None


@each_precision
@each(CALLS)
def test_a_hook_may_raise_at_any_saved_tensor(row, autocast, device):
    inputs = [tensor.requires_grad_() for tensor in row.sample(device=device)]
    for position in itertools.count():
        tokens = []
        with failing_to_save(position) as shapes:
            under(autocast, row)(*(Witness.apply(tensor, tokens) for tensor in inputs))
        alive = after_collecting(lambda tokens=tokens: sum(token() is not None for token in tokens))
        assert alive == 0, f"the graph outlived a failure at saved tensor {position}"
        if len(shapes) <= position:
            break


@each_precision
@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@each(CALLS)
def test_checkpointed_steps_leave_no_tensor(row, reentrant, autocast, device):
    assert inputs_left_by_checkpoints(under(autocast, row), row.sample(device=device), use_reentrant=reentrant) == 0
