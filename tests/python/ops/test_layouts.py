"""Strides and alignment, of every argument and of the upstream gradient."""

import re

import pytest
import torch

import leanops
from agreement import assert_agrees, assert_identical, leaves, step
from layouts import DENSE, GAPPED, LAYOUTS, laid_out
from op_table import KEY, MAIN, PREDICTABLE, ROWS, each, each_dtype, named

pytestmark = pytest.mark.cpu_kernel

# Every size a multiple of the vector, and none.
SHAPES = [(2, 8, 8, 16), (3, 5, 7, 11)]
ONE_OF_EACH_SIZE = [torch.bfloat16, torch.float32, torch.float64]
OF_LANGUAGE_MODELS = named("gated", "rotary", "rotary_partial", "cross_entropy_rows")


def on_all(layout):
    return lambda tensors: [layout(tensor) for tensor in tensors]


@each(
    [
        *MAIN,
        *named("dropout_shared", "bias_cublas", "bias_cublas_dim1", "value", "relu", "silu", "linear", "lora"),
        *OF_LANGUAGE_MODELS,
    ]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_tensors_in_one_layout(row, layout, device):
    arrange = on_all(LAYOUTS[layout])
    for dtype in ONE_OF_EACH_SIZE:
        for shape in SHAPES:
            assert_agrees(row, arrange(row.sample(shape, device=device, dtype=dtype)), upstream=arrange)


@each(named("bias", "fused", "gelu_tanh", "layer_norm", "norm", "linear", "lora", "gated", "rotary"))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_each_input_alone_in_a_layout(row, layout, dtype, device):
    for position, name in enumerate(row.inputs):
        inputs = list(row.sample(SHAPES[0], device=device, dtype=dtype))
        inputs[position] = LAYOUTS[layout](inputs[position])
        assert_agrees(row, inputs, case=f"with {name} rearranged,")


@each([*MAIN, *named("linear", "linear_relu", "lora", "gated", "rotary", "cross_entropy_rows")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_upstream_gradient_alone_in_a_layout(row, layout, device):
    for dtype in ONE_OF_EACH_SIZE:
        assert_agrees(row, row.sample(SHAPES[0], device=device, dtype=dtype), upstream=on_all(LAYOUTS[layout]))


@each(named("dropout", "bias_dim1", "gelu_tanh", "gated"))
@pytest.mark.parametrize("layout", ["transposed", "channels_last"])
@pytest.mark.parametrize("shape", [(1, 1032, 1, 136), (1, 3, 1031, 131), (2, 24, 25, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_layout_that_crosses_the_mask_over_several_tiles(row, layout, shape, dtype, device):
    arrange = on_all(LAYOUTS[layout])
    assert_agrees(row, arrange(row.sample(shape, device=device, dtype=dtype)), upstream=arrange)


@each([*MAIN, *OF_LANGUAGE_MODELS])
@pytest.mark.parametrize("layout", ["reversed", "padded_all_round"])
def test_many_dimensions_that_cannot_be_merged(row, layout, device):
    arrange = on_all(LAYOUTS[layout])
    assert_agrees(row, arrange(row.sample((2, 3, 2, 2, 3, 2, 8), device=device)), upstream=arrange)


@each([*MAIN, *named("linear_gelu"), *OF_LANGUAGE_MODELS])
@each_dtype
def test_any_offset_into_the_buffer(row, dtype, device):
    for offset in [1, 2, 4, 7]:
        arrange = on_all(lambda tensor, offset=offset: laid_out(tensor, offset=offset))
        assert_agrees(row, arrange(row.sample(device=device, dtype=dtype)), upstream=arrange, case=f"at {offset},")


@each(PREDICTABLE)
def test_the_gradient_of_a_sum_equals_that_of_a_tensor_of_ones(row, device):
    row, inputs = row.keyed(), leaves(row.sample(device=device))
    outputs = row(*inputs)
    expected = step(row, inputs, [torch.ones_like(output) for output in outputs])[len(outputs) :]
    torch.testing.assert_close(torch.autograd.grad(sum(output.sum() for output in outputs), inputs), expected)


@each([row for row in ROWS if row.op not in ("value", "rotary") and not re.search("linear|cross_entropy", row.op)])
def test_outputs_keep_the_memory_format_of_x(row, device):
    x, *others = row.sample(device=device)
    for name, layout in (DENSE | GAPPED).items():
        arranged = layout(x)
        assert {output.stride() for output in row(arranged, *others)} == {torch.empty_like(arranged).stride()}, name


@each([row for row in ROWS if row.op in ("linear", "lora_linear")])
def test_a_matmul_is_row_major_whatever_its_inputs_are(row, device):
    for name, layout in LAYOUTS.items():
        assert row(*map(layout, row.sample(device=device)))[0].is_contiguous(), name


@pytest.mark.parametrize("layout", DENSE | GAPPED)
@each_dtype
def test_dropout_in_place_writes_its_own_elements_and_no_others(layout, dtype, device):
    (row,) = named("dropout")
    key = torch.tensor(KEY)
    for shape in SHAPES:
        (x,) = row.sample(shape, device=device, dtype=dtype)
        arranged = LAYOUTS[layout](x)
        assert leanops.dropout_(arranged, 0.3, key=key) is arranged
        assert_identical(arranged, leanops.dropout(x, 0.3, key=key))
        assert (~arranged._base.isnan()).sum() == x.numel()


@pytest.mark.parametrize("backend", ["auto", "native", "cublas"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_channel_bias_on_float16_images_equals_a_broadcast_add(backend, memory_format, device):
    images = torch.randn(8, 512, 28, 28 if device == "cuda" else 2, device=device).half()
    bias = torch.randn(512, device=device).half()
    for count in [1, 3, 4, 8]:
        x = images[:count].contiguous(memory_format=memory_format)
        assert torch.equal(leanops.bias_add(x, bias, 1, backend=backend), x + bias[:, None, None]), count
