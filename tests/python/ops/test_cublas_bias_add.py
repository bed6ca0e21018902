"""bias_add(backend="cublas"), against float64 PyTorch and the bare cuBLAS calls."""

import ctypes
import re

import pytest
import torch

import leanops
from benchmarks.ops import bare_vendor
from gpu_profile import kernels_of

pytestmark = pytest.mark.cuda

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CUBLAS_KERNEL = re.compile("gemm|gemv|gemk|nvjet|cutlass|cublas", re.IGNORECASE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def forward_and_gradient(x, bias, grad, dim=-1):
    bias = bias.detach().requires_grad_()
    y = leanops.bias_add(x, bias, dim, backend="cublas")
    return y.detach(), torch.autograd.grad(y, bias, grad)[0]


def assert_right(x, bias, grad, dim=-1):
    """The sum is rounded once, and the gradient is as close as a sum in float32 or float64 must be."""
    y, sums = forward_and_gradient(x, bias, grad, dim)
    wide = torch.promote_types(x.dtype, torch.float32)
    assert y.stride() == torch.empty_like(x).stride()
    assert torch.equal(y.movedim(dim, -1), (x.movedim(dim, -1).to(wide) + bias.to(wide)).to(x.dtype))

    terms = grad.movedim(dim, -1).reshape(-1, bias.numel()).double()
    exact = terms.sum(0)
    tolerance = 4 * torch.finfo(wide).eps * terms.abs().sum(0) + torch.finfo(bias.dtype).eps * (exact.abs() + 1e-4)
    assert sums.dtype == bias.dtype
    assert ((sums - exact).abs() <= tolerance).all()


@pytest.fixture
def tf32_allowed():
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = before


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_directions_run_cublas_kernels(dtype):
    x, bias = randn(512, 768, dtype=dtype), randn(768, dtype=dtype).requires_grad_()
    y = leanops.bias_add(x, bias, backend="cublas")
    for call in (lambda: leanops.bias_add(x, bias, backend="cublas"), lambda: torch.autograd.grad(y, bias, x)):
        kernels = kernels_of(call)
        assert any(map(CUBLAS_KERNEL.search, kernels)), kernels
        assert not any("leanops" in name or "DtoH" in name for name in kernels), kernels


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_directions_equal_the_bare_calls(dtype):
    # Small integers sum exactly, so the order that cuBLAS chooses for each handle cannot matter.
    x, bias, grad = randn(512, 768, dtype=dtype), randn(768, dtype=dtype), randn(512, 768, dtype=dtype).round()
    bare = bare_vendor.CublasBias(x)
    y, sums = forward_and_gradient(x, bias, grad)
    assert torch.equal(y, bare.forward(x, bias))
    assert torch.equal(sums, bare.gradient(grad))


@pytest.mark.parametrize("bias_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_pair_of_dtypes_rounds_once_along_any_dim(dtype, bias_dtype, dim):
    x = randn(5, 33, 70, dtype=dtype)
    assert_right(x, randn(x.size(dim), dtype=bias_dtype), torch.randn_like(x), dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((9, width), -1) for width in (1, 7, 1001, 1600, 8200, 12288, 65537, 2**20 + 3)]
    + [((1,), 0), ((7,), 0), ((2**23 + 1, 3), 1), ((3, 2**20 + 3), 0), ((70_000, 3, 2), 1), ((2, 2**20 + 3, 2), 1)],
    ids=str,
)
def test_no_shape_is_refused(dtype, shape, dim):
    assert_right(randn(*shape, dtype=dtype), randn(shape[dim], dtype=dtype), randn(*shape, dtype=dtype), dim)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("batch", [1, 3, 4, 8])
def test_a_channel_bias_equals_a_broadcast_add(batch, memory_format):
    x = randn(batch, 512, 28, 28, dtype=torch.float16).contiguous(memory_format=memory_format)
    assert_right(x, randn(512, dtype=torch.float16), torch.randn_like(x), dim=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("argument", range(3), ids=["x", "bias", "grad"])
@pytest.mark.parametrize("layout", ["misaligned", "every_second", "expanded"])
def test_an_awkward_argument_gives_the_bits_of_its_copy(dtype, argument, layout):
    arguments = [randn(*shape, dtype=dtype) for shape in [(300, 64), (64,), (300, 64)]]
    shape, numel = arguments[argument].shape, arguments[argument].numel()
    buffer = randn(2 * numel, dtype=dtype)
    views = {"misaligned": buffer[1 : numel + 1], "every_second": buffer[::2], "expanded": buffer[0].expand(numel)}
    arguments[argument] = views[layout].view(shape)
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in arguments]
    torch.testing.assert_close(forward_and_gradient(*arguments), forward_and_gradient(*copies), rtol=0, atol=0)


def test_inf_and_nan_stay_in_their_own_column():
    x, bias = randn(100, 16, dtype=torch.float16), randn(16, dtype=torch.float16)
    x[3, 1], x[4, 2], bias[5], bias[6] = float("inf"), float("nan"), float("-inf"), float("nan")
    y, sums = forward_and_gradient(x, bias, x)
    torch.testing.assert_close(y, x + bias, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(sums, x.double().sum(0).half(), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_gradient_has_the_same_bits_each_time(dtype):
    x, bias = randn(65536, 768, dtype=dtype), randn(768, dtype=dtype)
    assert_right(x, bias, x)
    first = forward_and_gradient(x, bias, x)[1]
    assert all(torch.equal(forward_and_gradient(x, bias, x)[1], first) for _ in range(20))


@pytest.mark.usefixtures("tf32_allowed")
@pytest.mark.parametrize("dim", [0, 1])
def test_float32_is_exact_when_tf32_is_allowed(dim):
    assert_right(randn(1024, 1024), randn(1024), randn(1024, 1024), dim)


@pytest.mark.usefixtures("tf32_allowed")
def test_torchs_handle_is_left_as_it_was_found():
    def mode(name):
        value = ctypes.c_int()
        cublas.call(name, handle, ctypes.byref(value))
        return value.value

    x, bias, cublas = randn(64, 64), randn(64), bare_vendor.load_cublas()
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    getters = ["cublasGetMathMode", "cublasGetPointerMode_v2", "cublasGetAtomicsMode"]
    cublas.call("cublasSetPointerMode_v2", handle, 1)  # Scalars on the device, unlike ours.
    try:
        before = list(map(mode, getters))
        y = leanops.bias_add(x, bias, backend="cublas")
        assert list(map(mode, getters)) == before
    finally:
        cublas.call("cublasSetPointerMode_v2", handle, 0)
    assert torch.equal(y, x + bias)


def test_neither_direction_waits_for_the_gpu():
    x, bias = randn(512, 768), randn(768)
    forward_and_gradient(x, bias, x)
    torch.cuda._sleep(2_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    forward_and_gradient(x, bias, x)
    assert not asleep.query()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_captured_graph_follows_its_inputs(dim):
    x, bias, grad = randn(96, 96), randn(96), randn(96, 96)
    forward_and_gradient(x, bias, grad, dim)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = forward_and_gradient(x, bias, grad, dim)
    for _ in range(2):
        for tensor in (x, bias, grad):
            tensor.normal_()
        graph.replay()
        torch.testing.assert_close(captured, forward_and_gradient(x, bias, grad, dim))


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "dim"), [((2**20 + 1, 4096), 1), ((2, 2**31 + 17), 0), ((2**31 + 17, 2), 1)], ids=str
)
def test_a_tensor_past_32_bits_is_computed_to_its_end(shape, dim):
    x = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    corners = [x[:2, :2], x[-2:, -2:]]
    for corner in corners:
        corner.copy_(torch.randint_like(corner, 1, 9))
    bias = randn(shape[dim], dtype=torch.bfloat16)
    y, sums = forward_and_gradient(x, bias, x, dim)
    assert torch.equal(y[-2:, -2:], corners[1] + bias[-2:].unsqueeze(1 - dim))
    expected = torch.zeros_like(bias)
    expected[:2] += corners[0].sum(1 - dim)
    expected[-2:] += corners[1].sum(1 - dim)
    assert torch.equal(sums, expected)
