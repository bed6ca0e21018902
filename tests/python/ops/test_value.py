"""What is particular to `value` and `nn.Value`."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import leanops
from leanops.nn import Value

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5)], ids=str)
@pytest.mark.parametrize("batch_shape", [(), (1,), (0,), (4, 2)], ids=str)
def test_output_repeats_the_data_and_gradient_sums_the_batch(device, shape, batch_shape):
    data = torch.randn(shape, device=device, requires_grad=True)
    y = leanops.value(data, batch_shape)
    assert torch.equal(y, data.expand(batch_shape + shape))
    grad = torch.randn_like(y)
    y.backward(grad)
    assert_close(data.grad, grad.double().sum_to_size(shape).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
def test_gradient_of_a_large_batch_is_rounded_once_and_repeats(device, dtype, out_dtype):
    data = torch.randn(5, device=device, dtype=dtype, requires_grad=True)
    y = leanops.value(data, (256, 256), dtype=out_dtype)
    assert_close(y[-1, -1], data.to(out_dtype), rtol=0, atol=0)
    grad = torch.rand_like(y)
    first, *others = (torch.autograd.grad(y, data, grad, retain_graph=True)[0] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
    sum_dtype = torch.float64 if torch.float64 in (dtype, out_dtype) else torch.float32
    tolerance = torch.finfo(dtype).eps / 2 + 16 * torch.finfo(sum_dtype).eps
    assert first.dtype == dtype
    assert_close(first.double(), grad.double().sum((0, 1)), rtol=tolerance, atol=0)


def test_each_sample_keeps_the_layout_of_the_data(device):
    data = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert leanops.value(data).stride() == data.stride()
    assert leanops.value(data, (6,)).stride() == (data.numel(), *data.stride())
    assert torch.equal(leanops.value(data[..., 1::2], (6,))[5], data[..., 1::2])


def test_forward_and_second_derivatives_match_finite_differences(device):
    data = torch.randn(2, 3, device=device, dtype=torch.float64, requires_grad=True)

    def cubed(data):
        return leanops.value(data, (2, 2)) ** 3

    assert gradcheck(cubed, data, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(cubed, data, check_fwd_over_rev=True)


def test_tangent_is_fresh_too(device):
    tangent = torch.ones(3, device=device)
    with forward_ad.dual_level():
        leanops.value(forward_ad.make_dual(torch.ones(3, device=device), tangent)).zero_()
    assert tangent.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func_transforms_it(device):
    def loss(data):
        return leanops.value(data, (4,)).pow(3).sum()

    samples = torch.randn(5, 3, device=device)
    assert_close(torch.func.vmap(torch.func.grad(loss))(samples), 12 * samples**2)
    assert_close(torch.func.hessian(loss)(samples[0]), torch.diag(24 * samples[0]))


def test_private_op_passes_opcheck(device):
    data = torch.randn(2, 3, device=device, requires_grad=True)
    results = torch.library.opcheck(torch.ops.leanops._value.default, (data, [4, 5], torch.float64))
    assert set(results.values()) == {"SUCCESS"}


def test_one_compiled_graph_supports_every_batch_size(device):
    layer = Value([1.0, 2.0], device=device)
    compiled = torch.compile(lambda x: x + layer(x.shape[:-1]), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(3, "default"), (5, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert compiled(torch.zeros(rows, 2, device=device)).tolist() == [[1, 2]] * rows


class TwoOutputs(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self):
        return self.layer(), self.layer()


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model,
        torch.jit.script,
        lambda model: torch.jit.trace(model, ()),
        lambda model: torch.jit.freeze(torch.jit.script(model)),
        lambda model: torch.jit.optimize_for_inference(torch.jit.script(model)),
    ],
    ids=["eager", "script", "trace", "freeze", "optimize_for_inference"],
)
def test_writing_to_an_output_changes_no_other(device, convert):
    model = convert(TwoOutputs(Value([1.0, 2.0], device=device)).eval())
    for _ in range(4):
        first, second = model()
        assert first.tolist() == [1, 2]
        first.zero_()
        assert second.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: leanops.value(torch.arange(3)), TypeError, "value: data.*int64"),
        (lambda: leanops.value(torch.ones(3), dtype=torch.bool), TypeError, "value: dtype.*bool"),
        (lambda: leanops.value(torch.ones(3), (2, -1)), ValueError, r"value: batch_shape.*\[2, -1\]"),
        (lambda: leanops.value(torch.ones(3), (1,) * 64), ValueError, "value: batch_shape.*64.*65"),
        (lambda: Value(torch.arange(3)), TypeError, "nn.Value: data.*int64"),
        (lambda: Value([1], dtype=torch.int32), TypeError, "nn.Value: dtype.*int32"),
        (lambda: Value(torch.ones(3, device="meta"), device="cpu"), ValueError, "nn.Value: data was a meta tensor"),
        (lambda: Value([[1, 2], [3]]), ValueError, "nn.Value: data must be"),
        (lambda: Value('{"value": 1}'), TypeError, "nn.Value: data must be"),
    ],
)
def test_bad_argument_is_refused(call, error, message):
    with pytest.raises(error, match=f"^leanops.{message}"):
        call()


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (2, None, torch.tensor(2.0)),
        ([[1, 2.5]], None, torch.tensor([[1, 2.5]])),
        ([0.1], torch.float64, torch.tensor([0.1], dtype=torch.float64)),
        (torch.ones(2, dtype=torch.bfloat16), None, torch.ones(2, dtype=torch.bfloat16)),
        (torch.arange(2), torch.float16, torch.tensor([0, 1], dtype=torch.float16)),
    ],
)
def test_module_takes_numbers_lists_and_tensors(data, dtype, expected):
    assert_close(Value(data, dtype=dtype)(), expected, rtol=0, atol=0)


def test_module_owns_a_copy_on_the_device_of_its_data(device):
    data = torch.ones(2, device=device)
    layer = Value(data)
    data.zero_()
    assert_close(layer(), torch.ones(2, device=device))
    layer.value.add_(1)
    layer.reset_parameters()
    assert_close(layer(), torch.ones(2, device=device))


@pytest.mark.parametrize("convert", [lambda layer: layer, torch.jit.script], ids=["eager", "script"])
def test_only_an_unfrozen_value_gets_a_gradient(device, convert):
    layer = convert(Value([1.0, 2.0], device=device))
    assert list(dict(layer.named_parameters())) == ["value"]
    assert not layer((3,)).requires_grad
    layer.unfreeze()
    layer((3,)).sum().backward()
    assert layer.value.grad.tolist() == [3, 3]
    layer.freeze()
    assert not layer((3,)).requires_grad


def test_freezing_stops_an_optimizer_with_momentum():
    layer = Value([1.0], frozen=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)
    layer().sum().backward()
    optimizer.step()
    layer.freeze()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert layer().tolist() == [0.5]
