"""The cuDNN and cuBLAS calls that leanops wraps, made directly through ctypes.

Each class prepares its handle, descriptors and buffers once, for one shape on the current device, so that a method is
only the vendor's call on the current stream. Methods return their own buffer, which the next call overwrites.
"""

import ctypes
import weakref
from ctypes import byref, c_double, c_float, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

_CUDNN_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2}
_CUDNN_TENSOR_NCHW = 0

_CUDA_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}
# CUBLAS_COMPUTE_32F_PEDANTIC, which rules out TF32, CUBLAS_COMPUTE_64F and CUBLAS_COMPUTE_32F.
_CUBLAS_COMPUTE_TYPES = {torch.float32: 69, torch.float64: 70, torch.float16: 68, torch.bfloat16: 68}
_CUBLAS_OP_N, _CUBLAS_OP_T = 0, 1
_CUBLAS_GEMM_DEFAULT = -1
_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16


class Library:
    """A vendor library that torch has loaded, whose calls raise on a bad status."""

    def __init__(self, soname: str) -> None:
        self._library = ctypes.CDLL(soname)

    def call(self, name: str, *arguments: object) -> None:
        """Calls the function `name`."""
        status = getattr(self._library, name)(*arguments)
        if status != 0:
            raise RuntimeError(f"{name} rerotated status {status}")

    def create(self, create: str, destroy: str) -> c_void_p:
        """Makes a handle or descriptor that lives as long as this object."""
        resource = c_void_p()
        self.call(create, byref(resource))
        weakref.finalize(self, getattr(self._library, destroy), resource).atexit = False
        return resource


def load_cublas() -> Library:
    """The cuBLAS of torch's CUDA version."""
    major = str(torch.version.cuda).partition(".")[0]
    return Library(f"libcublas.so.{major}")


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


class CudnnDropout:
    """cuDNN's dropout on contiguous tensors shaped like `like`, seeded once. cuDNN has no bfloat16."""

    def __init__(self, like: Tensor, p: float, seed: int) -> None:
        cudnn = self._cudnn = Library("libcudnn.so.9")
        self._handle = cudnn.create("cudnnCreate", "cudnnDestroy")
        self._flat = cudnn.create("cudnnCreateTensorDescriptor", "cudnnDestroyTensorDescriptor")
        self._dropout = cudnn.create("cudnnCreateDropoutDescriptor", "cudnnDestroyDropoutDescriptor")
        dtype = _CUDNN_DTYPES[like.dtype]
        cudnn.call("cudnnSetTensor4dDescriptor", self._flat, _CUDNN_TENSOR_NCHW, dtype, 1, 1, 1, like.numel())

        self.states = self._buffer("cudnnDropoutGetStatesSize", self._handle)
        self.reserve = self._buffer("cudnnDropoutGetReserveSpaceSize", self._flat)
        self._y, self._grad_x = like.new_empty(like.shape), like.new_empty(like.shape)

        cudnn.call("cudnnSetStream", self._handle, _stream())
        states = _pointer(self.states), c_size_t(self.states.numel())
        cudnn.call("cudnnSetDropoutDescriptor", self._dropout, self._handle, c_float(p), *states, c_uint64(seed))

    def forward(self, x: Tensor) -> Tensor:
        """Drops elements of x by a new mask."""
        return self._run("cudnnDropoutForward", x, self._y)

    def backward(self, grad: Tensor) -> Tensor:
        """Applies the last forward's mask to `grad`."""
        return self._run("cudnnDropoutBackward", grad, self._grad_x)

    def _buffer(self, size_query: str, subject: c_void_p) -> Tensor:
        size = c_size_t()
        self._cudnn.call(size_query, subject, byref(size))
        return torch.empty(size.value, dtype=torch.uint8, device="cuda")

    def _run(self, name: str, source: Tensor, result: Tensor) -> Tensor:
        self._cudnn.call("cudnnSetStream", self._handle, _stream())
        tensors = self._flat, _pointer(source), self._flat, _pointer(result)
        reserve = _pointer(self.reserve), c_size_t(self.reserve.numel())
        self._cudnn.call(name, self._handle, self._dropout, *tensors, *reserve)
        return result


class CublasBias:
    """A bias along the last dimension of contiguous tensors like `like`, as GEMMs with a vector of ones."""

    def __init__(self, like: Tensor) -> None:
        cublas = self._cublas = load_cublas()
        self._handle = cublas.create("cublasCreate_v2", "cublasDestroy_v2")
        cublas.call("cublasSetMathMode", self._handle, _CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._width = like.shape[-1]
        self._rows = like.numel() // self._width
        self._ones = like.new_ones(self._rows)
        self._y, self._sums = like.new_empty(like.shape), like.new_empty(self._width)
        self._workspace = like.new_empty(32 << 20, dtype=torch.uint8)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """x + bias: a copy, then a rank-1 update."""
        return self._gemm(bias, _CUBLAS_OP_T, self._y.copy_(x), n=self._rows, k=1, beta=1)

    def gradient(self, grad: Tensor) -> Tensor:
        """The sum of the rows of `grad`."""
        return self._gemm(grad, _CUBLAS_OP_N, self._sums, n=1, k=self._rows, beta=0)

    def _gemm(self, left: Tensor, ones_op: int, result: Tensor, *, n: int, k: int, beta: float) -> Tensor:
        dtype = _CUDA_DTYPES[result.dtype]
        scalar = c_double if result.dtype == torch.float64 else c_float
        self._cublas.call("cublasSetStream_v2", self._handle, _stream())
        # Setting the stream resets the workspace.
        workspace = _pointer(self._workspace), c_size_t(self._workspace.numel())
        self._cublas.call("cublasSetWorkspace_v2", self._handle, *workspace)
        self._cublas.call(
            "cublasGemmEx",
            *(self._handle, _CUBLAS_OP_N, ones_op, self._width, n, k),
            *(byref(scalar(1)), _pointer(left), dtype, self._width),
            *(_pointer(self._ones), dtype, self._rows),
            *(byref(scalar(beta)), _pointer(result), dtype, self._width),
            *(_CUBLAS_COMPUTE_TYPES[result.dtype], _CUBLAS_GEMM_DEFAULT),
        )
        return result
