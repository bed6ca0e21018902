"""Turns a job and a contender's name into calls that are warm and ready to time."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from benchmarks.harness.memory import cpu_bytes, extra_gpu_bytes
from benchmarks.ops import bare_vendor, timing
from benchmarks.ops.cases import DIRECTIONS, TWINS, Job
from benchmarks.ops.inputs import Setting
from benchmarks.ops.timing import Calls
from benchmarks.ops.workloads import Function, P, Tensors, Workload

# TorchScript profiles a call before it fuses, and compiles on the call after.
WARM_UP_CALLS = 3


def bare_cudnn(x: Tensor, grad: Tensor) -> Calls:
    """cuDNN's forward and backward. It has no bfloat16, so it gets float16, which is as many bytes."""
    dtype = torch.float16 if x.dtype == torch.bfloat16 else x.dtype
    x = x.detach().to(dtype)
    cudnn = bare_vendor.CudnnDropout(x, P, seed=0)
    return partial(cudnn.forward, x), partial(cudnn.backward, grad.to(dtype))


def bare_cublas(x: Tensor, bias: Tensor, grad: Tensor) -> Calls:
    """cuBLAS's forward and gradient."""
    cublas = bare_vendor.CublasBias(x)
    return partial(cublas.forward, x.detach(), bias.detach()), partial(cublas.gradient, grad)


VENDORS: dict[str, Callable[..., Calls]] = {"cudnn": bare_cudnn, "cublas": bare_cublas}

_compiled: dict[tuple[str, Setting, str], Function] = {}
"""Kept, so that a job can be compiled long before it is timed."""


class Arena:
    """A workload's tensors, and any contender's calls on them."""

    def __init__(self, job: Job, workload: Workload, *, rotate: bool = True) -> None:
        self.job, self.workload = job, workload
        self.moved_bytes = {"forward": workload.forward_bytes, "backward": workload.backward_bytes}
        count = timing.sets_to_outsize_l2(min(self.moved_bytes.values())) if rotate and job.times_kernels else 1
        self.inputs = [tuple(t.detach().requires_grad_(job.plan.grad) for t in workload.inputs()) for _ in range(count)]

    @cached_property
    def upstream(self) -> list[Tensors]:
        """A random gradient for each output of each set, laid out as the output is."""
        with torch.no_grad():
            outputs = as_tuple(self.workload.stock(*self.inputs[0]))
            return [tuple(torch.randn_like(output) for output in outputs) for _ in self.inputs]

    def calls(self, contender: str) -> dict[str, Calls]:
        """The contender's calls, by direction."""
        if contender == "floor":
            return {direction: self._copies(self.moved_bytes[direction]) for direction in self.job.directions}
        if contender in TWINS:
            return Arena(self.job, TWINS[contender](self.job)).calls("ours")
        if contender in VENDORS:
            # One for each set, since each has its own output buffers.
            pairs = [
                VENDORS[contender](*inputs, *grad) for inputs, grad in zip(self.inputs, self.upstream, strict=True)
            ]
            return {direction: warmed([pair[index] for pair in pairs]) for index, direction in enumerate(DIRECTIONS)}
        return self._through_autograd(self._function(contender))

    def saved_bytes(self, contender: str) -> int:
        """What one call saves for backward, parameters apart."""
        sizes: dict[int, int] = {}

        def record(tensor: Tensor) -> Tensor:
            sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self._function(contender)(*self.inputs[0])
        parameters = {tensor.data_ptr() for tensor in self.inputs[0] if tensor.dim() == 1}
        return sum(size for address, size in sizes.items() if address not in parameters)

    def peak_bytes(self, contender: str) -> int:
        """The most memory that one forward and backward hold at once, besides their inputs."""
        function, inputs, upstream = self._function(contender), self.inputs[0], self.upstream[0]

        def step() -> object:
            return torch.autograd.grad(function(*inputs), inputs, upstream)

        return cpu_bytes(step)[0] if self.job.setting.device == "cpu" else extra_gpu_bytes(step)

    def _function(self, contender: str) -> Function:
        stock, key = self.workload.stock, (self.job.name, self.job.setting, contender)
        if contender not in ("script", "compile"):
            return {"ours": self.workload.ours, "eager": stock, **self.workload.others}[contender]
        if key not in _compiled:
            device = self.job.setting.device
            _compiled[key] = traced(stock, self.inputs[0]) if contender == "script" else compiled(stock, device)
        return _compiled[key]

    def _through_autograd(self, function: Function) -> dict[str, Calls]:
        ready = (lambda calls: calls) if self.job.plan.slow else warmed
        forward = ready([partial(function, *inputs) for inputs in self.inputs])
        if not self.job.plan.grad:
            return {"forward": forward}
        backward = [
            partial(torch.autograd.grad, function(*inputs), inputs, upstream, retain_graph=True, allow_unused=True)
            for inputs, upstream in zip(self.inputs, self.upstream, strict=True)
        ]
        return {"forward": forward, "backward": ready(backward)}

    def _copies(self, moved_bytes: int) -> Calls:
        """A copy reads half of the bytes and writes the other half."""
        count = moved_bytes // 2 // torch.float32.itemsize
        return warmed([torch.randn(count, device=self.job.setting.device).clone for _ in self.inputs])


def as_tuple(outputs: Tensor | Tensors) -> Tensors:
    """One or more outputs, in one form."""
    return (outputs,) if isinstance(outputs, Tensor) else outputs


def warmed(calls: Calls) -> Calls:
    """The same calls, after whatever they load or compile at first."""
    for _ in range(WARM_UP_CALLS):
        calls[0]()
    return calls


def traced(function: Function, inputs: Tensors) -> Function:
    """TorchScript with an executor of its own, so that its fuser specializes on this one shape."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script: Function = torch.jit.trace(function, inputs, check_trace=False)
    return script


def check_inductor_vectorises(device: str) -> None:
    """Raises where torch.compile would be an unfairly slow peer."""
    from torch._inductor import cpu_vec_isa

    if device == "cpu" and not cpu_vec_isa.pick_vec_isa():
        raise RuntimeError("Inductor found no vector instructions that it can compile, and would run scalar code")


def compiled(function: Function, device: str) -> Function:
    """torch.compile on static shapes, raising where it would fall back to something slower."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    check_inductor_vectorises(device)
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 1024  # Many jobs share one code object.
    functorch.donated_buffer = False  # Donation forbids running one backward twice.
    inductor.compile_threads = 1  # Whole jobs are compiled in parallel instead.
    return torch.compile(function, fullgraph=True, dynamic=False)
