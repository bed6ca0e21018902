"""A contender's process, as the schedule sees it: started, admitted, asked, stopped and killed."""

import contextlib
import enum
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Collection
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from typing import Any

import torch

from benchmarks.measure import describe
from benchmarks.model_measure import Options, Runner, Span
from benchmarks.model_results import COMPILE
from benchmarks.models import StepJob
from benchmarks.timing import steady_the_process

Context = ForkServerContext | SpawnContext

CUDA_CONTEXT_GIB = 0.9
FRAGMENTATION = 1.15
ANSWER_SECONDS = 120


class State(enum.Enum):
    """A worker goes through these in order, but for a second wait if it ran out of memory."""

    NEW = enum.auto()
    PREPARING = enum.auto()
    WAITING = enum.auto()
    ADMITTED = enum.auto()
    READY = enum.auto()
    GONE = enum.auto()


class Worker:
    """One contender of one job. If it raises, dies or hangs, it is gone, and `failure` says why."""

    def __init__(self, job: StepJob, name: str, options: Options) -> None:
        self.job, self.name, self.options = job, name, options
        self.state = State.NEW
        self.failure: str | None = None
        self.first_step: list[Span] = []
        self.deadline = math.inf
        self.on_gpu = job.device == "cuda"
        self.idle_gib = CUDA_CONTEXT_GIB + job.weights_gib * (name in COMPILE) if self.on_gpu else 0
        self.step_gib = job.peak_gib * FRAGMENTATION if self.on_gpu else 0
        self.alone = not self.on_gpu
        """Whether its first step needs the machine to itself. A step on the CPU takes every core."""

    @property
    def busy(self) -> bool:
        """Whether it is working without being asked."""
        return self.state in (State.PREPARING, State.ADMITTED)

    @property
    def alive(self) -> bool:
        """Whether it has a process."""
        return self.state not in (State.NEW, State.GONE)

    def start(self, context: Context, runner: type[Runner], scratch: str) -> None:
        """It builds or compiles as far as it can without running a step."""
        self.pipe, far_end = context.Pipe()
        arguments = runner, self.job, self.name, self.options, tempfile.mkdtemp(dir=scratch), far_end
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        self._work(State.PREPARING)
        far_end.close()

    def admit(self) -> None:
        """Lets it take its first step."""
        self._work(State.ADMITTED)
        self._send(None)

    def ask(self, method: str) -> Any:
        """What the runner's method returns, or None if it is gone."""
        if self.state is State.READY:
            self._send(method)
            if self.pipe.poll(min(ANSWER_SECONDS, self.options.timeout)):
                return self.receive()
            self.end("it hung in a step")
        return None

    def receive(self) -> Any:
        """Takes in one message, and returns its value."""
        try:
            kind, value, reserved_bytes = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            self.end(f"its process died with status {self._process.exitcode}")
            return None
        if kind == "failed":
            self.end(value)
            return None
        if kind == "waiting":
            self.state, self.alone = State.WAITING, self.alone or value
        elif kind == "ready":
            self.state, self.first_step = State.READY, value
        if self.on_gpu:
            self.idle_gib = CUDA_CONTEXT_GIB + reserved_bytes / 2**30
        return value

    def signal(self, number: int) -> None:
        """Reaches the compilers that it started, too. Until it has made its group, only `kill` finds it."""
        if self.alive and self._process.pid is not None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self._process.pid, number)

    def end(self, failure: str | None = None) -> None:
        """Returns when its memory is free."""
        if self.alive:
            self.signal(signal.SIGKILL)
            self._process.join(ANSWER_SECONDS)
            self.pipe.close()
        self.state, self.failure = State.GONE, self.failure or failure

    def _work(self, state: State) -> None:
        self.state, self.deadline = state, time.monotonic() + self.options.timeout

    def _send(self, message: str | None) -> None:
        with contextlib.suppress(OSError):  # The next `receive` reports its death.
            self.pipe.send(message)


def quick_start(jobs: Collection[StepJob]) -> Context:
    """Forks workers from a server that has done their imports, which take longer than most first steps."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that an import which looks for a GPU does not start CUDA.
    modules = dict.fromkeys(module for job in jobs for module in job.network.imports)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", *modules, __name__])
    if any(job.device == "cuda" for job in jobs):
        probe = context.Process(target=torch.cuda.synchronize)
        probe.start()
        probe.join()
        if probe.exitcode != 0:
            print("A forked process cannot use CUDA here, so each worker does its own imports.", file=sys.stderr)
            return multiprocessing.get_context("spawn")
    return context


def _serve(runner_class: type[Runner], job: StepJob, name: str, options: Options, cache: str, pipe: Connection) -> None:
    os.setpgid(0, 0)
    # Empty caches, or a contender would load the code that an earlier run, or another contender, had compiled.
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = os.path.join(cache, variable.lower())
    if job.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or it would open a context there, which takes memory.
    steady_the_process()

    def send(kind: str, value: object) -> None:
        pipe.send((kind, value, torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0))

    def wait_for_room(alone: bool) -> None:
        torch.cuda.empty_cache()
        send("waiting", alone)
        pipe.recv()

    try:
        runner = runner_class(job, name, options, wait_for_room)
        send("ready", runner.first_step)
        while True:
            send("answer", getattr(runner, pipe.recv())())
    except Exception as error:  # Peers fail in ways of their own, and none may end the run.
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        pipe.send(("failed", describe(error), 0))
