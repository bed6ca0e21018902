"""torch.library.opcheck, on every private op that a forward and a backward reach."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import leanops
from agreement import step
from layouts import LAYOUTS
from op_table import KEY, PREDICTABLE, each, named

QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")


class KernelCalls(TorchDispatchMode):
    """Notes each leanops op that reaches a kernel, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "leanops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def assert_kernels_pass(call, **options):
    with KernelCalls() as seen:
        call()
    assert seen.calls
    for op, args in seen.calls:
        differentiable = not op._schema.is_mutable and not op.name().endswith("_backward")

        def as_leaf(tensor, differentiable=differentiable):
            return tensor.detach().requires_grad_(differentiable and tensor.is_floating_point())

        torch.library.opcheck(op, tree_map_only(torch.Tensor, as_leaf, args), **options)


@each(PREDICTABLE)
def test_schemas_and_fake_kernels_describe_the_real_ones(row, device):
    row = row.keyed(torch.tensor(KEY, device=device))
    inputs = [LAYOUTS["channels_last"](tensor) for tensor in row.sample(device=device, dtype=torch.bfloat16)]
    assert_kernels_pass(lambda: step(row, inputs), test_utils=QUICK_CHECKS)


@each(
    named("dropout", "dropout_in_place", "bias", "gelu_tanh", "layer_norm", "norm", "attention_learned_mask")
    + named("gated", "rotary", "cross_entropy")
)
def test_kernels_trace_with_dynamic_shapes(row, device):
    row = row.keyed(torch.tensor(KEY, device=device))
    inputs = row.sample((3, 8), device=device)
    assert_kernels_pass(lambda: row(*inputs), test_utils="test_aot_dispatch_dynamic")


@pytest.mark.parametrize("window", [{}, {"global_size": [9, 8], "global_offset": [2, 1]}], ids=["whole", "window"])
def test_the_mask_kernel_passes_every_check(window, device):
    assert_kernels_pass(lambda: leanops.dropout_mask([3, 5], 0.3, torch.tensor(KEY, device=device), **window))
