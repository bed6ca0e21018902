"""Measures one job."""

import contextlib
import statistics
from collections.abc import Collection, Iterator

import torch

from benchmarks.cases import Job
from benchmarks.contenders import Arena
from benchmarks.results import Result
from benchmarks.targets import judge
from benchmarks.timing import Calls, KernelTimer, SlowCallTimer, Timer, WallTimer

KERNEL_REPEATS = 5
WALL_REPEATS = 11
SLOW_REPEATS = 3


@contextlib.contextmanager
def excusing(name: str, unavailable: dict[str, str]) -> Iterator[None]:
    """Notes in `unavailable` why a contender failed, and goes on."""
    try:
        yield
    except Exception as error:  # Peers fail in ways of their own, and none may end the run.
        unavailable[name] = describe(error)


def describe(error: Exception) -> str:
    """A failure in one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _timer(arena: Arena, calls: Calls, direction: str) -> Timer:
    if arena.times_kernels:
        return KernelTimer(calls, arena.moved_bytes[direction])
    return SlowCallTimer(calls) if arena.job.plan.slow else WallTimer(calls, arena.job.setting.device)


def measure(job: Job, contenders: Collection[str], repeats: int | None = None) -> Result:
    """Times those of the job's contenders that are asked for. One that fails is listed with the reason."""
    setting = job.setting
    torch.set_num_threads(setting.threads)
    arena = Arena(job, job.build(setting))
    unavailable: dict[str, str] = {}

    timers: dict[tuple[str, str], Timer] = {}
    for name in (name for name in job.plan.contenders if name in contenders):
        with excusing(name, unavailable):
            for direction, calls in arena.calls(name).items():
                timers[name, direction] = _timer(arena, calls, direction)

    # Contenders take turns, so that a drift in the machine's speed falls on all alike.
    samples: dict[tuple[str, str], list[float]] = {key: [] for key in timers}
    usual_repeats = KERNEL_REPEATS if arena.times_kernels else SLOW_REPEATS if job.plan.slow else WALL_REPEATS
    for _ in range(repeats or usual_repeats):
        for (name, direction), timer in timers.items():
            if name not in unavailable:
                with excusing(name, unavailable):
                    samples[name, direction].append(timer.sample())

    times: dict[str, dict[str, float]] = {}
    for (name, direction), seconds in samples.items():
        if name not in unavailable:
            times.setdefault(name, {})[direction] = statistics.median(seconds)

    timers.clear()  # Their graphs may hold gigabytes.
    saved: dict[str, int] = {name: arena.saved_bytes(name) for name in ("ours", "eager") if name in times}
    return Result(
        case=job.name,
        section=job.plan.section,
        device=setting.device,
        dtype=setting.dtype,
        shape=setting.shape,
        threads=setting.threads,
        moved_bytes=arena.moved_bytes,
        times=times,
        saved_bytes=saved,
        saved_limit=arena.workload.saved_limit,
        unavailable=unavailable,
        verdicts=[judge(target, times) for target in job.plan.targets],
        peak_bytes={name: arena.peak_bytes(name) for name in saved if job.plan.peak},
        peak_limit=arena.workload.peak_limit if job.plan.peak else None,
    )
