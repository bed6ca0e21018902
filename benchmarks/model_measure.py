"""One contender's model and optimiser, and the measurements of its steps. It needs a process of its own."""

import gc
import importlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import leanops
from benchmarks.contenders import check_inductor_vectorises, cpu_peak_bytes
from benchmarks.model_results import COMPILE, LIGER, Profile
from benchmarks.models import CONTENDERS, StepJob
from benchmarks.networks import Batch, TorchLayers, blocks

Span = tuple[float, float]
"""From when to when, on the monotonic clock, which all processes share."""

TURN_SECONDS = 0.15
MOST_STEPS_A_TURN = 8
PROFILED_STEPS = 2
PROFILE_ROWS = 30
COMPILE_THREADS_SHARE = 4


@dataclass(frozen=True)
class Options:
    """What the command line asks of every job."""

    peers: Collection[str]
    threads: int
    workers: int = 1
    repeats: int | None = None
    profiled: Collection[str] = ()
    timeout: float = 600
    backend: str = "inductor"


class Runner:
    """Takes its first step when made. `wait_for_room(alone)` returns once it may run steps."""

    def __init__(self, job: StepJob, name: str, options: Options, wait_for_room: Callable[[bool], None]) -> None:
        self.job, self.name, self.options = job.as_run_by(name), name, options
        self.first_step: list[Span] = []
        self._on_gpu = job.device == "cuda"
        self._wait_for_room, self._admitted = wait_for_room, False
        self._resting: list[tuple[Tensor, int]] = []
        self._step_seconds = math.inf
        torch.set_num_threads(options.threads)
        if name in LIGER:
            importlib.import_module("liger_kernel.transformers.monkey_patch")
        self._wait()  # This starts CUDA.
        if name not in COMPILE:
            wait_for_room(False)
            self._admitted = True

        torch.manual_seed(0)
        self.model = self.job.network.build(job.device, getattr(torch, job.weights_dtype)).train(job.training)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        self._batches: Iterator[Batch] = map(self._batch, unseen_lengths(job.length))
        if not self.job.new_lengths:
            self._batches = itertools.repeat(next(self._batches))
        self._take_first_step()
        gc.collect()
        gc.freeze()
        self._cpu_peak = 0 if self._on_gpu else self._measure_cpu_peak()
        if self._on_gpu:
            self.rest()

    def forward(self, batch: Batch) -> Any:
        """The model's outputs, with its own loss in training."""
        job = self.job
        with torch.autocast(job.device, torch.bfloat16, job.autocast), torch.set_grad_enabled(job.training):
            return self.model(**batch)

    def step(self, batch: Batch) -> None:
        """Forward, and in training backward and the optimiser."""
        if not self.job.training:
            self.forward(batch)
            return
        self.forward(batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def turn(self) -> tuple[float, int]:
        """Seconds a step by the wall clock, and the most bytes that tensors held."""
        self._wake()
        # On a GPU the host works ahead, and lengths come in pairs.
        unit = 2 if self._on_gpu or self.job.new_lengths else 1
        count = min(unit * max(1, math.ceil(TURN_SECONDS / self._step_seconds / unit)), MOST_STEPS_A_TURN)
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._step_seconds = self._time(list(itertools.islice(self._batches, count)))
        return self._step_seconds, torch.cuda.max_memory_allocated() if self._on_gpu else self._cpu_peak

    def diagnose(self) -> tuple[Profile, int]:
        """The costliest kernels, and the bytes saved for backward. The profiler slows every later launch."""
        self._wake()
        batches = list(itertools.islice(self._batches, PROFILED_STEPS))
        activity = torch.profiler.ProfilerActivity.CUDA if self._on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            self._time(batches)
        rows = []
        for event in profile.key_averages():
            microseconds = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            if microseconds > 0:
                rows.append((event.key, event.count / PROFILED_STEPS, microseconds / 1e6 / PROFILED_STEPS))
        rows.sort(key=lambda row: -row[2])
        rest = ("the rest", sum(row[1] for row in rows[PROFILE_ROWS:]), sum(row[2] for row in rows[PROFILE_ROWS:]))
        return [*rows[:PROFILE_ROWS], rest], saved_bytes(self.model, partial(self.forward, next(self._batches)))

    def nodes_in_a_layer(self) -> int:
        """The autograd nodes of one of torch's layers, on an input that needs a gradient."""
        self._wake()
        x = next(self._batches)["x"].detach().requires_grad_()
        with torch.autocast(self.job.device, torch.bfloat16, self.job.autocast):
            return autograd_nodes(blocks(self.model)[0](x))

    def rest(self) -> None:
        """Gives up nearly all memory until the next turn. The matrices are random, so they need not be kept."""
        if self._resting:
            return
        self._wait()
        self._resting = [(tensor, tensor.untyped_storage().nbytes()) for tensor in self._held() if tensor.dim() > 1]
        for tensor, _ in self._resting:
            tensor.untyped_storage().resize_(0)
        if self._on_gpu:
            torch._C._cuda_clearCublasWorkspaces()  # One of these can pin the gigabytes of the block that it lies in.
            torch.cuda.empty_cache()

    def _wake(self) -> None:
        if not self._resting:
            return
        with torch.no_grad():
            for tensor, size in self._resting:
                tensor.untyped_storage().resize_(size)
                if isinstance(tensor, nn.Parameter):
                    tensor.normal_(std=0.02)
                else:
                    tensor.zero_()
        self._resting = []
        self._time([next(self._batches)])  # The allocator gets its blocks back.

    def _take_first_step(self) -> None:
        batch = next(self._batches)
        self._wait()
        self._since = time.monotonic()
        self._install()
        try:
            self.step(batch)
            out_of_memory = False
        except torch.OutOfMemoryError:
            out_of_memory = True  # Until this block ends, the exception keeps the step's tensors alive.
        if out_of_memory:
            self.optimizer.zero_grad()
            self.optimizer.state.clear()
            gc.collect()
            self._stand_by(alone=True)
            self.step(next(self._batches))
        self._wait()
        self.first_step.append((self._since, time.monotonic()))

    def _stand_by(self, *, alone: bool) -> None:
        self.first_step.append((self._since, time.monotonic()))
        self._wait_for_room(alone)
        self._admitted, self._since = True, time.monotonic()

    def _install(self) -> None:
        if CONTENDERS[self.name] == "ours":
            leanops.convert(self.model, portable=self.name == "portable")
        elif self.name in LIGER:
            liger = importlib.import_module("liger_kernel.transformers")
            apply = getattr(liger, f"apply_liger_kernel_to_{self.job.network.model_type}")
            model = self.model if self.job.network.lora_dropout is None else self.model.get_base_model()
            logits = self.name == "liger_logits"
            apply(model=model, cross_entropy=logits, fused_linear_cross_entropy=not logits)
        elif self.name in COMPILE:
            self._compile()

    def _compile(self) -> None:
        from torch._dynamo import lookup_backend
        from torch._functorch import config as functorch
        from torch._inductor import config as inductor

        if self.options.backend == "inductor":
            check_inductor_vectorises(self.job.device)
        if not self.job.padded and not isinstance(self.job.network, TorchLayers):
            build_no_mask(self.model)
        inductor.compile_threads = max(1, self.options.threads // COMPILE_THREADS_SHARE)
        # Otherwise backward is compiled when it is first run, while the activations fill the GPU.
        functorch.force_non_lazy_backward_lowering = True

        def backend(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., object]:
            compiled = lookup_backend(self.options.backend)(graph, example_inputs)

            def run_when_admitted(*inputs: Tensor) -> object:
                if not self._admitted:
                    self._stand_by(alone=False)
                return compiled(*inputs)

            return run_when_admitted

        for module in [self.model] if self.name == "compile" else blocks(self.model):
            module.compile(backend=backend, dynamic=False)

    def _batch(self, length: int) -> Batch:
        job = self.job
        batch = job.network.batch(self.model.config, job.batch, length, padded=job.padded)
        return {name: tensor.to(job.device) for name, tensor in batch.items() if job.training or name != "labels"}

    def _held(self) -> list[Tensor]:
        """What lives from step to step."""
        return [
            *self.model.parameters(),
            *(value for state in self.optimizer.state.values() for value in state.values()),
        ]

    def _measure_cpu_peak(self) -> int:
        return sum(tensor.nbytes for tensor in self._held()) + cpu_peak_bytes(partial(self.step, next(self._batches)))

    def _time(self, batches: list[Batch]) -> float:
        self._wait()
        began = time.perf_counter()
        for batch in batches:
            self.step(batch)
        self._wait()
        return (time.perf_counter() - began) / len(batches)

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()


def unseen_lengths(mean: int) -> Iterator[int]:
    """`mean`, and then pairs ever farther to either side of it."""
    yield mean
    for distance in range(1, mean - 1):
        yield from (mean + distance, mean - distance)
    raise RuntimeError(f"every length around {mean} has been seen; ask for fewer --repeats")


def build_no_mask(model: Any) -> None:
    """Keeps a traced model without padding on torch's fastest attention.

    Eager transformers sees that no mask is needed. Traced, it builds one anyway: a dense one in place of `is_causal`,
    or one of stride 0, which no fused kernel takes. It builds none for an attention that has no mask function.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unpadded", AttentionInterface()["sdpa"])
    model.set_attn_implementation("unpadded")


def autograd_nodes(output: Tensor) -> int:
    """How many nodes backward would run, apart from those that accumulate a leaf's gradient."""
    nodes, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return len(nodes)


def saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """The memory that one forward pass holds for backward, parameters apart."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: Tensor()):
        forward()
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)
