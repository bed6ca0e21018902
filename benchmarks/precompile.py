"""Compiles the peers of many jobs at once, in worker processes that fill the compilers' disk caches."""

import contextlib
import multiprocessing
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from benchmarks.cases import JOBS, Job
from benchmarks.contenders import COMPILED, Arena

GPU_BYTES_PER_WORKER = 6 * 2**30


def precompile(jobs: Sequence[Job], contenders: Collection[str], workers: int) -> None:
    """Returns when the workers have exited, so that they disturb no timing."""
    names = [name for name in COMPILED if name in contenders]
    indices = [JOBS.index(job) for job in jobs if set(names) & set(job.plan.contenders)]
    if any(job.setting.device == "cuda" for job in jobs):
        workers = min(workers, torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_WORKER)
    workers = min(workers, len(indices) - 1)
    if workers < 2 or "compile" not in names:
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(_run_once, index, names): index for index in indices[1:]}
        # This process loads each result as it comes, and pays for its own first compilation while the workers start.
        _run_once(indices[0], ["compile"])
        for future in tqdm(as_completed(futures), "compiling", len(futures), leave=False, disable=None):
            _run_once(futures[future], ["compile"])
    finally:
        pool.shutdown(cancel_futures=True)


def _run_once(index: int, names: Sequence[str]) -> None:
    job = JOBS[index]
    torch.set_num_threads(job.setting.threads)
    for name in (name for name in names if name in job.plan.contenders):
        with contextlib.suppress(Exception):  # A peer that fails here fails again when timed, and is reported then.
            Arena(job, job.build(job.setting), rotate=False).calls(name)
    torch.cuda.empty_cache()
