"""Measures whole steps. Contenders prepare side by side, and all but one job's are stopped while that job is timed."""

import contextlib
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from benchmarks.model_measure import Options, Runner, Span
from benchmarks.model_results import COMPILE, StepResult
from benchmarks.model_workers import Context, State, Worker, quick_start
from benchmarks.models import CONTENDERS, StepJob

Row = list[Worker]
"""The contenders of one job."""

LEAST_ROUNDS, MOST_ROUNDS = 3, 9
ROW_SECONDS = 3


def measure_steps(jobs: Sequence[StepJob], options: Options) -> Generator[StepResult, None, None]:
    """The results, each as soon as its contenders are ready."""
    if jobs:
        on_gpu = any(job.device == "cuda" for job in jobs)
        schedule = Schedule(jobs, options, torch.cuda.mem_get_info()[0] / 2**30 if on_gpu else 0)
        yield from schedule.run(quick_start(jobs))


class Schedule:
    """Shares out the cores, and `gpu_gib` of GPU memory."""

    def __init__(
        self, jobs: Sequence[StepJob], options: Options, gpu_gib: float, runner: type[Runner] = Runner
    ) -> None:
        self._options, self._gpu_gib, self._runner = options, gpu_gib, runner
        peers = {"ours", *options.peers}
        self._rows = [
            [Worker(job, name, options) for name in job.contenders if CONTENDERS[name] in peers] for job in jobs
        ]
        self._workers = [worker for row in sorted(self._rows, key=_compiles) for worker in row]
        self._workers.sort(key=_urgency)
        self._pauses: list[Span] = []
        self._began = time.monotonic()

    def run(self, context: Context) -> Generator[StepResult, None, None]:
        """However it ends, it leaves no process behind."""
        self._context = context
        with tempfile.TemporaryDirectory(prefix="leanops-bench-", ignore_cleanup_errors=True) as self._scratch:
            try:
                while self._rows:
                    if row := next(filter(self._can_be_timed, self._rows), None):
                        yield self._measure(row)
                        _end(row)
                        self._rows.remove(row)
                    else:
                        self._set_to_work()
                        self._listen()
            finally:
                _end(self._workers)

    def _count(self, *states: State) -> int:
        return sum(worker.state in states for worker in self._workers)

    def _room(self, *, for_good: bool = False) -> float:
        """The GiB that are free now, or that will be when the first steps under way have ended."""
        idle = sum(worker.idle_gib for worker in self._workers if worker.alive)
        steps = sum(worker.step_gib for worker in self._workers if worker.state is State.ADMITTED)
        return self._gpu_gib - idle - (0 if for_good else steps)

    def _can_be_timed(self, row: Row) -> bool:
        prepared = all(worker.state in (State.READY, State.GONE) for worker in row)
        return prepared and (row[0].step_gib <= self._room() or not self._count(State.ADMITTED))

    def _set_to_work(self) -> None:
        if any(worker.alone and worker.state is State.ADMITTED for worker in self._workers):
            return
        largest_step = max(row[0].step_gib for row in self._rows)
        for worker in self._workers:
            if worker.state is State.WAITING and not worker.alone and worker.step_gib <= self._room():
                worker.admit()
        for worker in self._workers:
            if worker.state is State.NEW and self._count(State.PREPARING, State.ADMITTED) < self._options.workers:
                room = min(self._room(), self._room(for_good=True) - largest_step)
                if not worker.on_gpu or worker.idle_gib <= room:
                    worker.start(self._context, self._runner, self._scratch)
        if not self._count(State.PREPARING, State.ADMITTED):
            # What is left must run alone, or seems not to fit. One row at a time holds the least memory.
            worker = next(worker for worker in self._rows[0] if worker.state in (State.NEW, State.WAITING))
            if worker.state is State.NEW:
                worker.start(self._context, self._runner, self._scratch)
            else:
                worker.admit()

    def _listen(self) -> None:
        busy = [worker for worker in self._workers if worker.busy]
        patience = min(worker.deadline for worker in busy) - time.monotonic()
        spoken = wait([worker.pipe for worker in busy], max(patience, 0))
        for worker in busy:
            if worker.pipe in spoken:
                worker.receive()
            elif time.monotonic() >= worker.deadline:
                worker.end(f"no first step within {self._options.timeout:g} s")
            if worker.state in (State.READY, State.GONE):
                news = worker.failure or f"first step in {self._first_step_seconds(worker):.1f} s"
                self._say(f"{worker.job.name}, {worker.name}: {news}")

    @contextlib.contextmanager
    def _only(self, row: Row) -> Iterator[None]:
        others = [worker for worker in self._workers if worker not in row]
        began = time.monotonic()
        for worker in others:
            worker.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            ended = time.monotonic()
            self._pauses.append((began, ended))
            for worker in others:
                worker.signal(signal.SIGCONT)
                worker.deadline += ended - began

    def _measure(self, row: Row) -> StepResult:
        """Contenders take turns, so that a drift in the machine's speed falls on all alike."""
        job, options = row[0].job, self._options
        crowded = row[0].on_gpu and sum(worker.step_gib for worker in row) > self._room()

        def ask(worker: Worker, method: str) -> Any:
            answer = worker.ask(method)
            if crowded:
                worker.ask("rest")
            return answer

        turns: dict[Worker, list[tuple[float, int]]] = {worker: [] for worker in row}
        with self._only(row):
            began = time.monotonic()
            for done in range(options.repeats or MOST_ROUNDS):
                if not options.repeats and done >= LEAST_ROUNDS and time.monotonic() - began > ROW_SECONDS:
                    break
                for worker in row:
                    turns[worker].append(ask(worker, "turn"))
            timed = [worker for worker in row if not worker.failure]
            counts_nodes = any(target.measure == "nodes" for target in job.targets)
            counted = [worker for worker in timed if counts_nodes and worker.name not in COMPILE]
            nodes = {worker.name: ask(worker, "nodes_in_a_layer") for worker in counted}
            diagnoses = {worker.name: ask(worker, "diagnose") for worker in timed if worker.name in options.profiled}

        profiles = {name: diagnosis[0] for name, diagnosis in diagnoses.items() if diagnosis}
        wall = {worker.name: statistics.median(seconds for seconds, _ in turns[worker]) for worker in timed}
        figures: dict[str, dict[str, float]] = {
            "wall": wall,
            "peak": {worker.name: max(peak for _, peak in turns[worker]) for worker in timed},
            "first step": {worker.name: self._first_step_seconds(worker) for worker in timed},
            "kernels": {name: sum(line[2] for line in profile) for name, profile in profiles.items() if row[0].on_gpu},
            "saved": {name: diagnoses[name][1] for name in profiles},
            "nodes": {name: count for name, count in nodes.items() if count is not None},
        }
        times = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in wall.items())
        self._say(f"{job.name}: {times or 'nothing was timed'} ({len(self._rows) - 1} rows to go)")
        dtype = f"{job.dtype} autocast" if job.autocast else job.dtype
        unavailable = {worker.name: worker.failure for worker in row if worker.failure}
        return StepResult(
            job.name, job.device, dtype, job.shape, options.threads, figures, list(job.targets), unavailable, profiles
        )

    def _first_step_seconds(self, worker: Worker) -> float:
        """Without the time for which it was stopped."""
        return sum(
            end - start - sum(max(0, min(end, resumed) - max(start, stopped)) for stopped, resumed in self._pauses)
            for start, end in worker.first_step
        )

    def _say(self, news: str) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {news}", file=sys.stderr, flush=True)


def _compiles(row: Row) -> bool:
    return any(worker.name in COMPILE for worker in row)


def _urgency(worker: Worker) -> tuple[bool, int, float]:
    """The GPU before the CPU. On each, the longest compilations start first, since the run ends after them."""
    if worker.name in COMPILE:
        return not worker.on_gpu, COMPILE.index(worker.name), -worker.job.peak_gib
    return not worker.on_gpu, len(COMPILE), 0


def _end(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.signal(signal.SIGKILL)  # All first, so that they release the GPU side by side.
    for worker in workers:
        worker.end()
