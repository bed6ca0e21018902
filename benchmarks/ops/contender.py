"""An op's rows and contenders, as the runner sees them."""

import statistics
from functools import partial

import torch

from benchmarks.harness.results import Label, Result, Target
from benchmarks.harness.rows import Row
from benchmarks.ops.arena import Arena
from benchmarks.ops.cases import TOTAL, Job
from benchmarks.ops.timing import Calls, KernelTimer, SlowCallTimer, WallTimer

COMPILED = ("compile", "script", "liger")
PLOTTED = ("Base ops", "Fused ops")
KERNEL_ROUNDS, WALL_ROUNDS, SLOW_ROUNDS = 5, 11, 3


def row(job: Job) -> Row:
    """The job as a row of the report. Its limits on memory are known only once its workload is built."""
    setting, plan = job.setting, job.plan
    label = Label(plan.section, job.name, setting.device, setting.dtype, setting.shape, setting.threads)
    memory = [Target([], f"{kind} bytes over the limit", 0) for kind in ["saved", "peak"][: 1 + plan.peak]]
    rounds = KERNEL_ROUNDS if job.times_kernels else SLOW_ROUNDS if plan.slow else WALL_ROUNDS
    make, targets = partial(OpContender, job), [*plan.targets, *memory]
    return Row(label, make, plan.contenders, targets, COMPILED, rounds=(rounds, rounds), patches=False)


class OpContender:
    """Times one contender's calls in each direction."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name, self._workload = job, name, job.build(job.setting)
        self._samples: dict[str, list[float]] = {direction: [] for direction in job.directions}

    def park(self) -> None:
        """Compiles on one set of inputs, and frees it."""
        Arena(self._job, self._workload, rotate=False).calls(self._name)
        torch.cuda.empty_cache()

    def warm_up(self) -> None:
        """Makes the inputs and the timers."""
        self._arena = Arena(self._job, self._workload)
        self._timers = {way: self._timer(calls, way) for way, calls in self._arena.calls(self._name).items()}

    def turn(self) -> None:
        """One sample in each direction."""
        for direction, timer in self._timers.items():
            self._samples[direction].append(timer.sample())

    def finish(self, result: Result) -> Result:
        """The median times, and for ours and eager the memory."""
        self._timers.clear()  # Their graphs may hold gigabytes.
        figures = result.figures = {way: statistics.median(seconds) for way, seconds in self._samples.items()}
        figures[TOTAL] = sum(figures.values())
        if self._name in ("ours", "eager"):
            figures["saved bytes"] = self._arena.saved_bytes(self._name)
            figures["saved bytes over the limit"] = figures["saved bytes"] - self._workload.saved_limit
            if self._job.plan.peak:
                figures["peak bytes"] = self._arena.peak_bytes(self._name)
                figures["peak bytes over the limit"] = figures["peak bytes"] - self._workload.peak_limit
        return result

    def _timer(self, calls: Calls, direction: str) -> KernelTimer | SlowCallTimer | WallTimer:
        if self._job.times_kernels:
            return KernelTimer(calls, self._arena.moved_bytes[direction])
        return SlowCallTimer(calls) if self._job.plan.slow else WallTimer(calls, self._job.setting.device)
