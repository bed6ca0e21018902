"""Runs a test's body on four real processes, joined by gloo. One group serves every test, as starting it is slow."""

import atexit
import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

WORLD = 4
# Long enough for one rank to compile while the others wait.
PATIENCE = datetime.timedelta(minutes=5)


def on_ranks(test):
    """Makes a test run on every rank, seeded alike. Its arguments must pickle."""

    @functools.wraps(test)
    def run(**arguments):
        _group().run(test.__module__, test.__name__, arguments)

    return run


class _Group:
    def __init__(self):
        # A fork server imports torch once for all ranks, but those imports touch CUDA, which no fork can then use.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["pytest", "torch._inductor.compile_fx", "torch.distributed.tensor"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, Path(self._folder.name), theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.stop)

    def run(self, *request):
        for pipe in self._pipes:
            pipe.send(request)
        busy = list(self._pipes)
        while busy:
            ready = wait(busy, PATIENCE.total_seconds())
            if failure := self._failure(ready[0]) if ready else "the ranks hang":
                # The others may be stuck in a collective, so the next test gets a new group.
                self.stop()
                pytest.fail(failure, pytrace=False)
            busy.remove(ready[0])

    def _failure(self, pipe):
        try:
            return pipe.recv()
        except EOFError:
            return f"rank {self._pipes.index(pipe)} died"

    def stop(self):
        _group.cache_clear()
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_group = functools.cache(_Group)


def _serve(rank, folder, pipe):
    # The ranks share one compile cache, as those of one machine do. It starts cold.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"))
    torch.set_num_threads(1)
    inductor = importlib.import_module("torch._inductor.config")
    inductor.compile_threads = 1
    # Probing the compiler for vector types and precompiling their headers would take most of these tests' time.
    inductor.cpp.vec_isa_ok = False
    inductor.cpp_cache_precompile_headers = False
    dist.init_process_group("gloo", f"file://{folder}/store", PATIENCE, WORLD, rank)
    while True:
        module, name, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
