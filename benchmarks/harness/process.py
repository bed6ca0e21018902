"""A contender's process: how it starts, what it answers, and how it ends."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext

import torch

Context = ForkServerContext | SpawnContext


def start_method(imports: Sequence[str], *, for_gpu: bool) -> Context:
    """Forks processes from a server that has done their imports, which take longer than most first steps."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that an import which looks for a GPU does not start CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", *imports, __name__])
    if for_gpu:
        probe = context.Process(target=torch.cuda.synchronize)
        probe.start()
        probe.join()
        if probe.exitcode != 0:
            print("A forked process cannot use CUDA here, so each one does its own imports.", file=sys.stderr)
            return multiprocessing.get_context("spawn")
    return context


class Process:
    """Runs one contender at a time. `pipe` takes (row, name, method, arguments), and gives (value, failure)."""

    def __init__(self, context: Context, device: str, scratch: str) -> None:
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, device, tempfile.mkdtemp(dir=scratch)))
        self._process.start()
        far_end.close()

    def kill(self) -> None:
        """Kills the compilers that it started too. Until it has made its group, only `os.kill` finds it."""
        if not self.pipe.closed and self._process.pid is not None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self._process.pid, signal.SIGKILL)
        self.pipe.close()

    def end(self) -> int | None:
        """Kills it, and returns its exit status once its memory is free."""
        self.kill()
        self._process.join(60)
        return self._process.exitcode


def _serve(pipe: Connection, device: str, scratch: str) -> None:
    os.setpgid(0, 0)
    # Empty caches, or a contender would load the code that an earlier run, or another contender, had compiled.
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = os.path.join(scratch, variable.lower())
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or it would open a context there, which takes memory.
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        # glibc maps each large block afresh and returns it when freed, so the kernel would zero every output's pages.
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
    contender = None
    with contextlib.suppress(EOFError, BrokenPipeError):  # The runner has gone.
        while True:
            row, name, method, arguments = pipe.recv()
            try:
                if contender is None:
                    torch.set_num_threads(row.label.threads)
                    torch.manual_seed(0)
                    contender = row.make(name)
                answer = getattr(contender, method)(*arguments), ""
                if method == "finish" and not row.patches:
                    contender = None
                    gc.collect()
                    torch.cuda.empty_cache()
            except Exception as error:  # Peers fail in ways of their own, and none may end the run.
                traceback.print_exc(limit=-8)
                answer = None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            pipe.send(answer)
