"""What backward keeps, what it skips, and that it is the derivative."""

import itertools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leanops
from agreement import assert_agrees, assert_identical, gradients, is_flash_attention, leaves, random_like
from op_table import MAIN, PREDICTABLE, ROWS, each, each_dtype, named

NORMS = [row for row in ROWS if row.op == "bias_dropout_add_norm"]
KEY_BYTES = 16


def forward_and_saved(row, inputs):
    saved = []

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return row(*inputs), saved


@each(PREDICTABLE)
@each_dtype
def test_backward_keeps_the_key_and_only_what_its_maths_needs(row, dtype, device):
    inputs = row.sample(device=device, dtype=dtype, requires_grad=True)
    outputs, saved = forward_and_saved(row, inputs)
    tensors = dict(zip(row.inputs, inputs, strict=True)) | dict(enumerate(outputs))
    needed = {tensors[name].data_ptr() for name in row.saves if name in tensors}
    if row.op.endswith("attention") and is_flash_attention(inputs[0], inputs[2]):
        needed.add(outputs[0].data_ptr())
    others = [tensor for tensor in saved if tensor.data_ptr() not in needed]
    per_row = row.saved_per_row * inputs[0].shape[:-1].numel() * max(dtype.itemsize, 4)
    expected = KEY_BYTES * row.drops + per_row + row.intermediates * outputs[0].nbytes
    expected += row.other_saved_bytes(inputs[0].shape, dtype, device)
    assert sum(tensor.untyped_storage().nbytes() for tensor in others) == expected


@each(PREDICTABLE)
def test_the_graph_holds_no_other_input_alive(row, device):
    inputs = [tensor * 1 for tensor in row.sample(device=device, requires_grad=True)]
    storages = {name: weakref.ref(tensor.untyped_storage()) for name, tensor in zip(row.inputs, inputs, strict=True)}
    outputs = row(*inputs)
    del inputs
    assert outputs[0].grad_fn is not None
    assert {name for name, storage in storages.items() if storage() is not None} <= set(row.saves)


@each(ROWS)
def test_backward_changes_nothing_that_it_reads_and_so_repeats(row, device):
    inputs = row.sample(device=device, requires_grad=True)
    outputs, saved = forward_and_saved(row, inputs)
    upstream = random_like(outputs)
    read = [*inputs, *outputs, *saved, *upstream]
    before = [tensor.clone() for tensor in read]
    first, second = (torch.autograd.grad(outputs, inputs, upstream, retain_graph=True) for _ in range(2))
    assert_identical(second, first)
    assert_identical(read, before)
    assert_identical(inputs, row.sample(device=device))


@pytest.mark.cpu_kernel
@each(
    named("bias", "bias_cublas_dim1", "fused", "fused_p0", "gelu_tanh", "layer_norm", "layer_norm_p0", "rms_norm")
    + named("norm", "norm_offset", "linear", "linear_gelu", "linear_relu", "lora", "gated", "rotary", "rotary_partial")
)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 24), torch.bfloat16), ((3, 3, 11), torch.float32)], ids=["vectorized", "odd"]
)
def test_any_of_the_gradients_may_be_the_only_ones_needed(row, shape, dtype, device):
    inputs = row.sample(shape, device=device, dtype=dtype)
    for count in range(1, len(inputs)):
        for needed in itertools.combinations(row.inputs, count):
            assert_agrees(row, inputs, needed=needed, case=f"needing {needed},")


@pytest.mark.cpu_kernel
@pytest.mark.parametrize("needed", ["x", "bias", "norm_weight", "norm_bias", "bias norm_bias"])
@pytest.mark.parametrize("width", [12288, 16392])
def test_wide_rows_support_any_of_the_parameter_gradients(needed, width, device):
    (row,) = named("layer_norm")
    assert_agrees(row, row.sample((3, width), device=device), needed=needed.split())


class ComputedTensors(TorchDispatchMode):
    """Notes the shape of each tensor that a leanops kernel returns."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "leanops":
            self.shapes += [tensor.shape for tensor in (result if isinstance(result, list) else [result])]
        return result


@each(named("bias", "fused", "gelu_tanh", "layer_norm", "norm"))
def test_a_gradient_that_nobody_asks_for_is_not_computed(row, device):
    inputs = row.sample(device=device, requires_grad=True)
    outputs = row(*inputs)
    upstream = random_like(outputs)
    for tensor in inputs:
        with ComputedTensors() as computed:
            torch.autograd.grad(outputs, tensor, upstream, retain_graph=True)
        assert computed.shapes in ([], [tensor.shape])


@pytest.mark.cpu_kernel
@each(NORMS)
@each_dtype
@pytest.mark.parametrize("used", ["normed", "total"])
def test_the_norm_takes_a_gradient_on_either_output_alone(row, dtype, used, device):
    def upstream(grads):
        return [grads[0], None] if used == "normed" else [None, grads[1]]

    assert_agrees(row, row.sample(device=device, dtype=dtype), upstream=upstream)


@each(named("bias", "fused_p0", "layer_norm_p0"))
def test_inputs_that_share_a_gradient_accumulate_it_apart(row, device):
    inputs = row.sample(device=device, requires_grad=True)
    outputs = row(*inputs)
    upstream = random_like(outputs)
    once = [grad.clone() for grad in gradients(outputs, inputs, upstream)]
    for _ in range(2):
        torch.autograd.backward(row(*inputs), [grad.clone() for grad in upstream])
    assert_identical([tensor.grad for tensor in inputs], [2 * grad for grad in once])


@each(named("fused", "gelu_tanh", "layer_norm"))
def test_x_may_be_its_own_residual(row, device):
    row, (x, bias, _, *others) = row.keyed(), leaves(row.sample(device=device))
    outputs, expected = row(x, bias, x, *others), row.stock(x, bias, x, *others)
    upstream = random_like(outputs)
    torch.testing.assert_close(gradients(outputs, [x], upstream), gradients(expected, [x], upstream))


@each(ROWS)
def test_gradients_match_finite_differences(row, device):
    def reseeded(*inputs):
        torch.manual_seed(1)
        return row(*inputs)

    inputs = row.sample((2, 3, 4), device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(row.keyed() if row.takes_key else reseeded, inputs, fast_mode=True)


@each(MAIN)
def test_nothing_is_recorded_where_no_gradient_is_needed(row, device):
    outputs, saved = forward_and_saved(row, row.sample(device=device))
    assert not saved
    assert not any(output.requires_grad for output in outputs)


def test_dropout_in_place_on_a_view_reaches_the_gradient_of_its_base(device):
    x, key = torch.randn(6, 20, device=device, requires_grad=True), leanops.new_key()
    ours, expected = x * 1, torch.cat([x[:, :3], leanops.dropout(x[:, 3:], 0.3, key=key)], 1)
    leanops.dropout_(ours[:, 3:], 0.3, key=key)
    upstream = random_like([x])
    assert_identical(ours, expected)
    assert_identical(gradients([ours], [x], upstream), gradients([expected], [x], upstream))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dropout_in_place_on_a_tensor_that_another_op_saved_is_noticed(requires_grad, device):
    x = torch.randn(8, device=device, requires_grad=requires_grad) * 1
    product = x * torch.randn(8, device=device, requires_grad=True)
    leanops.dropout_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
