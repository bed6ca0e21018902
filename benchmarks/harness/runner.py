"""Measures rows. Contenders compile and warm up side by side, and take their timed turns while nothing else runs."""

import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

import torch

from benchmarks.harness.process import Context, Process
from benchmarks.harness.results import Result
from benchmarks.harness.rows import Row

ROUNDS_SECONDS = 3
OPENMP_SPIN_SECONDS = 0.03


class DeadlinePassed(Exception):
    """The run's time is up."""


@dataclass(frozen=True)
class Limits:
    """How much of the machine and the clock a run may take."""

    workers: int = 1
    compile_timeout: float = 600
    timeout: float = 600
    deadline: float = math.inf
    """When to stop, by `time.monotonic`."""


@dataclass(eq=False)
class Entry:
    """One contender of one row, on its way to a result."""

    row: Row
    result: Result
    process: Process | None = None
    done: bool = False


class Runner:
    """Hands each result to `record` as soon as it exists. A contender that raises, dies or hangs gets a failure."""

    def __init__(self, context: Context, limits: Limits, record: Callable[[Result], None]) -> None:
        self._context, self._limits, self._record = context, limits, record
        self._processes: list[Process] = []
        self._spare: dict[str, list[Process]] = {"cuda": [], "cpu": []}
        self._began = time.monotonic()

    def run(self, rows: Sequence[Row], at_once: int = 1) -> None:
        """Measures the rows, compiling `at_once` of them together. However it ends, it leaves no process behind."""
        with tempfile.TemporaryDirectory(prefix="leanops-bench-", ignore_cleanup_errors=True) as self._scratch:
            try:
                for first in range(0, len(rows), at_once):
                    wave = [self._entries(row) for row in rows[first : first + at_once]]
                    slow = [each for entries in wave for each in entries if each.result.contender in each.row.compiled]
                    slow.sort(key=lambda entry: entry.row.compiled.index(entry.result.contender))
                    self._ask(slow, "park", self._limits.workers, self._limits.compile_timeout)
                    for entries in wave:
                        while waiting := [entry for entry in entries if not entry.done]:
                            self._measure(waiting[: _fit_together(waiting[0].row)])
            finally:
                _end(self._processes)

    def _entries(self, row: Row) -> list[Entry]:
        entries = {name: Entry(row, Result(row.label, name, row.targets)) for name in row.contenders}
        for name in entries.keys() & row.unsupported.keys():
            self._fail(entries[name], row.unsupported[name])
        return list(entries.values())

    def _measure(self, entries: list[Entry]) -> None:
        """Contenders take turns, so that a drift in the machine's speed falls on all alike."""
        row, limits = entries[0].row, self._limits
        takes_all_cores = row.label.device == "cpu" and row.label.threads > 1
        self._ask(entries, "warm_up", 1 if takes_all_cores else limits.workers, limits.timeout)
        began, (least, most) = time.monotonic(), row.rounds
        for rounds in range(most):
            if rounds >= least and time.monotonic() - began > ROUNDS_SECONDS:
                break
            for entry in entries:
                time.sleep(OPENMP_SPIN_SECONDS * takes_all_cores)
                self._ask([entry], "turn", 1, limits.timeout)
        self._ask(entries, "finish", 1, limits.timeout)
        processes = [entry.process for entry in entries if entry.process]
        if row.patches:
            _end(processes)
        else:
            self._spare[row.label.device] += processes

    def _ask(self, entries: Sequence[Entry], method: str, workers: int, timeout: float) -> None:
        """Calls the method of each contender, `workers` at a time, and returns when all have answered or failed."""
        waiting = [entry for entry in entries if not entry.done]
        busy: dict[Entry, tuple[Process, float]] = {}
        while waiting or busy:
            if time.monotonic() >= self._limits.deadline:
                raise DeadlinePassed
            while waiting and len(busy) < workers:
                entry = waiting.pop(0)
                busy[entry] = self._send(entry, method), time.monotonic()
            until = min(self._limits.deadline, *(since + timeout for _, since in busy.values()))
            spoken = wait([process.pipe for process, _ in busy.values()], max(until - time.monotonic(), 0))
            for entry, (process, since) in list(busy.items()):
                seconds = time.monotonic() - since
                if process.pipe in spoken:
                    self._receive(entry, process)
                    if entry.row.patches and method in ("park", "warm_up") and not entry.done:
                        self._say(entry, f"{'compiled' if method == 'park' else 'warm'} in {seconds:.0f} s")
                elif seconds >= timeout:
                    work = "compiling" if method == "park" else "its steps"
                    self._fail(entry, f"did not finish {work} within {timeout:g} s")
                else:
                    continue
                del busy[entry]

    def _send(self, entry: Entry, method: str) -> Process:
        device = entry.row.label.device
        if entry.process is None and self._spare[device]:
            entry.process = self._spare[device].pop()
        elif entry.process is None:
            entry.process = Process(self._context, device, self._scratch)
            self._processes = [entry.process, *(each for each in self._processes if not each.pipe.closed)]
        with contextlib.suppress(OSError):  # `_receive` reports its death.
            entry.process.pipe.send((entry.row, entry.result.contender, method, [entry.result] * (method == "finish")))
        return entry.process

    def _receive(self, entry: Entry, process: Process) -> None:
        try:
            result, failure = process.pipe.recv()
        except (EOFError, OSError):
            result, failure = None, f"its process died with status {process.end()}"
        if failure:
            self._fail(entry, failure)
        elif result:
            entry.done = True
            self._record(result)
            if entry.row.patches or result.contender == "ours":  # The ops have thousands of results.
                self._say(entry, f"{1e3 * result.figures.get('wall', result.figures.get('total', 0)):.4g} ms")

    def _fail(self, entry: Entry, failure: str) -> None:
        self._record(replace(entry.result, failure=failure))
        self._say(entry, failure)
        if entry.process:
            entry.process.end()
        entry.process, entry.done = None, True

    def _say(self, entry: Entry, news: str) -> None:
        name = f"{entry.row.label.case}, {entry.result.contender}"
        print(f"[{time.monotonic() - self._began:4.0f} s] {name}: {news}", file=sys.stderr, flush=True)


def _fit_together(row: Row) -> int:
    """A CUDA graph keeps its memory between turns, so a large row's contenders are timed a few at a time."""
    if row.label.device == "cpu":
        return len(row.contenders)
    return max(1, int(torch.cuda.mem_get_info()[0] / 2**30 / row.gib))


def _end(processes: Sequence[Process]) -> None:
    for process in processes:
        process.kill()  # All first, so that they release the GPU side by side.
    for process in processes:
        process.end()
