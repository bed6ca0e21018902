"""What is particular to `gated`, and the step of a plan that takes the halves of one tensor."""

import pytest
import torch

import leanops
from agreement import assert_agrees, assert_identical, fresh_memory_as_nan, leaves, random_like, step
from layouts import DENSE, GAPPED, LAYOUTS
from leanops._plans import Dropout
from op_table import ACTIVATIONS, KEY, P, each_dtype, named
from plans import as_one_call, run_step
from random_state import untouched_generators
from subjects import seeded

pytestmark = pytest.mark.cpu_kernel

(ROW,) = named("gated")
each_order = pytest.mark.parametrize("gate_first", [True, False], ids=["gate_first", "up_first"])


def on_halves(gate_first=True, activation="silu", **dropout):
    return lambda x: run_step("gate", x, gate_first, activation, Dropout(**dropout))


def on_views(gate_first=True, **options):
    def call(x):
        halves = x.tensor_split(2, -1)
        return (leanops.gated(*(halves if gate_first else halves[::-1]), **options),)

    return call


@pytest.mark.parametrize("activation", ACTIVATIONS)
@each_dtype
def test_every_activation_agrees_on_the_halves_of_one_tensor(activation, dtype, device):
    for shape in [(5, 2 * 1032), (3, 3, 2 * 11)]:
        x, _ = ROW.sample(shape, device=device, dtype=dtype)
        assert_agrees(ROW.but(activation=activation), x.chunk(2, -1))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_a_gate_of_any_size_gives_the_true_value_and_slope(activation, device):
    sizes = torch.logspace(-30, 12, 4096, device=device)
    gate = torch.cat([sizes, -sizes])
    assert_agrees(ROW.but(activation=activation, p=0.0), [gate, torch.ones_like(gate)])


@pytest.mark.parametrize(
    ("gate", "up"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_the_result_has_the_dtype_of_the_product(gate, up, device):
    x = torch.ones(8, device=device)
    assert leanops.gated(x.to(gate), x.to(up)).dtype == (x.to(gate) * x.to(up)).dtype


def test_each_gradient_has_the_memory_format_of_its_input(device):
    gate, up = ROW.sample(device=device)
    inputs = DENSE["channels_last"](gate), DENSE["reversed"](up)
    assert [grad.stride() for grad in step(ROW, inputs)[1:]] == [tensor.stride() for tensor in inputs]


@each_order
@each_dtype
def test_halves_give_the_result_of_their_views(gate_first, dtype, device):
    window = {"global_size": [9, 40], "global_offset": [2, 3]}
    for shape, options in [
        *((shape, {}) for shape in [(2,), (7, 2), (3, 5, 22), (5, 48), (3, 2 * 1032), (301, 16), (0, 4), (4, 0)]),
        ((5, 48), window),
        ((5, 48), {"p": 0.0, "activation": "gelu_tanh"}),
    ]:
        x, _ = ROW.sample(shape, device=device, dtype=dtype)
        with fresh_memory_as_nan():
            actual = seeded(step, on_halves(gate_first, **{"p": P} | options), [x])
        assert_identical(actual, seeded(step, on_views(gate_first, **{"p": P} | options), [x]))


@pytest.mark.parametrize("layout", DENSE | GAPPED)
def test_halves_take_any_layout(layout, device):
    x, _ = ROW.sample((2, 3, 4, 32), device=device)
    options, upstream = {"p": P, "key": torch.tensor(KEY)}, random_like([x[..., :16]])
    actual = step(on_halves(**options), [LAYOUTS[layout](x)], [LAYOUTS[layout](upstream[0])])
    torch.testing.assert_close(actual, step(on_views(**options), [x], upstream))


def test_halves_are_one_node_that_saves_x_and_the_key(device):
    x, saved = torch.randn(4, 32, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        (y,) = on_halves(p=P)(x)
    assert y.grad_fn.next_functions[0][0].variable is x
    assert [tensor.shape for tensor in saved] == [x.shape, (2,)]
    assert saved[0].data_ptr() == x.data_ptr()


@each_order
def test_halves_have_every_derivative(gate_first, device):
    call = on_halves(gate_first, p=P, key=torch.tensor(KEY))
    inputs = leaves([torch.randn(3, 6, dtype=torch.float64, device=device)])
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_halves_compile(device):
    call, x = on_halves(False, p=P), torch.randn(3, 32, device=device)
    compiled = torch.compile(as_one_call(call), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(seeded(step, compiled, [x]), seeded(step, call, [x]))


@pytest.mark.parametrize("shape", [[], [4, 7]], ids=str)
def test_a_tensor_without_halves_is_refused(shape, device):
    with untouched_generators(device), pytest.raises(ValueError, match=r"^leanops\.gated: x must .* even length"):
        on_halves(p=P)(torch.ones(shape, device=device))
