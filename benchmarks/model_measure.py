"""Measures whole steps of a model: converted, stock and compiled."""

import copy
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Barrier

import torch
from torch import Tensor, nn

import leanops
from benchmarks.contenders import check_inductor_vectorises
from benchmarks.measure import excusing
from benchmarks.model_results import StepResult
from benchmarks.models import Network, StepJob
from benchmarks.timing import steady_the_process

CONTENDERS = ("ours", "eager", "compile")
GPU_BYTES_PER_WORKER = 18 * 2**30
PROFILED_STEPS = 2
PROFILE_ROWS = 30


@dataclass(frozen=True)
class Options:
    """What the command line asks of every job."""

    contenders: Collection[str]
    threads: int
    repeats: int | None = None
    profiled: Collection[str] = ()


def measure_steps(jobs: Sequence[StepJob], options: Options, workers: int) -> Iterator[StepResult]:
    """The jobs that compile come last. Several compile side by side, and are then timed one at a time."""
    compiling = [job for job in jobs if job.compiles and "compile" in options.contenders]
    yield from (Contest(job, options).result() for job in jobs if job not in compiling)
    _built.cache_clear()
    for device, group in itertools.groupby(compiling, lambda job: job.device):
        waiting = list(group)
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_WORKER if device == "cuda" else 1
        count = max(1, min(workers, room))
        for start in range(0, len(waiting), count):
            yield from _side_by_side(waiting[start : start + count], options)


def _side_by_side(jobs: Sequence[StepJob], options: Options) -> list[StepResult]:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn) as pool:
        compiled, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(_in_worker, job, options, compiled, turn) for job in jobs]
        return [future.result() for future in futures]


def _in_worker(job: StepJob, options: Options, compiled: Barrier, turn: AbstractContextManager[object]) -> StepResult:
    with tempfile.TemporaryDirectory() as cache:
        # An empty cache, or the time to the first step would be that of loading an earlier run's code.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, options.threads // compiled.parties))
        try:
            contest = Contest(job, options)
            torch.cuda.empty_cache()  # The other workers may still need the room.
        finally:
            compiled.wait()
        steady_the_process()
        with turn:
            return contest.result()


class Contest:
    """One job's contenders, which have each taken their first step. One that fails is listed with the reason."""

    def __init__(self, job: StepJob, options: Options) -> None:
        self.job, self.options = job, options
        self.steps: dict[str, Callable[[], None]] = {}
        self.first_step: dict[str, float] = {}
        self.saved_bytes: dict[str, int] = {}
        self.unavailable: dict[str, str] = {}
        torch.set_num_threads(options.threads)
        with excusing("ours", self.unavailable):
            stock = _built(job.network).train(job.training)
            job.step(stock)()  # Loading torch's own kernels is no contender's cost.
            for name in CONTENDERS:
                if name in options.contenders and (name != "compile" or job.compiles):
                    with excusing(name, self.unavailable):
                        self._enter(name, copy.deepcopy(stock))

    def result(self) -> StepResult:
        """Contenders take turns, so that a drift in the machine's speed falls on all alike."""
        job, options = self.job, self.options
        # One large step alone would leave the GPU idle until the host got ahead of it.
        count, repeats = (3, 3) if job.times_kernels else (1, 21 if job.batch == 1 else 3)
        rounds = [
            {name: self._time(step, count) for name, step in self.steps.items()}
            for _ in range(options.repeats or repeats)
        ]
        wall = {name: statistics.median(times[name] for times in rounds) for name in self.steps}
        profiles = {
            name: self._profile(step)
            for name, step in self.steps.items()
            if job.times_kernels or name in options.profiled
        }
        kernels = {name: sum(seconds for _, _, seconds in profile) for name, profile in profiles.items()}
        return StepResult(
            case=job.name,
            device=job.device,
            dtype=f"{job.dtype} autocast" if job.autocast else job.dtype,
            shape=job.shape,
            threads=self.options.threads,
            seconds=kernels if job.times_kernels else wall,
            wall_seconds=wall if job.times_kernels else {},
            first_step_seconds=self.first_step,
            saved_bytes=self.saved_bytes,
            speedup_targets=dict(job.speedups),
            saving_target=job.saving,
            unavailable=self.unavailable,
            profiles={name: profile for name, profile in profiles.items() if name in options.profiled},
        )

    def _enter(self, name: str, model: nn.Module) -> None:
        self._wait()
        began = time.perf_counter()
        if name == "ours":
            leanops.convert(model)
        elif name == "compile":
            check_inductor_vectorises(self.job.device)
            model.compile(dynamic=False)
        step = self.job.step(model)
        step()
        self._wait()
        self.first_step[name] = time.perf_counter() - began
        if self.job.training:
            self.saved_bytes[name] = saved_bytes(model, self.job.forward(model))
        self.steps[name] = step

    def _time(self, step: Callable[[], None], count: int) -> float:
        """Seconds a step by the wall clock."""
        self._wait()
        began = time.perf_counter()
        for _ in range(count):
            step()
        self._wait()
        return (time.perf_counter() - began) / count

    def _profile(self, step: Callable[[], None]) -> list[tuple[str, float, float]]:
        """The costliest kernels, or on the CPU ops: name, calls a step and seconds a step."""
        on_gpu = self.job.device == "cuda"
        activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            self._time(step, PROFILED_STEPS)
        rows = []
        for event in profile.key_averages():
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            if microseconds > 0:
                rows.append((event.key, event.count / PROFILED_STEPS, microseconds / 1e6 / PROFILED_STEPS))
        rows.sort(key=lambda row: -row[2])
        rest = rows[PROFILE_ROWS:]
        return [*rows[:PROFILE_ROWS], ("the rest", sum(row[1] for row in rest), sum(row[2] for row in rest))]

    def _wait(self) -> None:
        if self.job.device == "cuda":
            torch.cuda.synchronize()


def saved_bytes(model: nn.Module, forward: Callable[[], Tensor]) -> int:
    """The memory that one forward pass holds for backward, parameters apart."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: Tensor()):
        forward()
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)


@functools.lru_cache(maxsize=1)
def _built(network: Network) -> nn.Module:
    """Neighbouring jobs run one model at several sizes."""
    return network.build()
