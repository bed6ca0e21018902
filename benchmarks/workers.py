"""Measures many jobs. Worker processes compile their peers side by side, and then time them one at a time."""

import contextlib
import multiprocessing
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from benchmarks.cases import JOBS, Job
from benchmarks.contenders import COMPILED, Arena
from benchmarks.measure import measure
from benchmarks.results import Result
from benchmarks.timing import steady_the_process

GPU_BYTES_PER_WORKER = 6 * 2**30


def measure_all(
    jobs: Sequence[Job], contenders: Collection[str], repeats: int | None, workers: int
) -> Iterator[Result]:
    """The results, in the jobs' order."""
    names = [name for name in COMPILED if name in contenders]
    compiling = [JOBS.index(job) for job in jobs if set(names) & set(job.plan.contenders)]
    if any(job.setting.device == "cuda" for job in jobs):
        workers = min(workers, torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_WORKER)
    workers = min(workers, len(compiling))
    with contextlib.ExitStack() as stack:
        # A pool of one for each worker, since a job is timed by the process that holds its compiled peers.
        spawn = multiprocessing.get_context("spawn")
        pools = [ProcessPoolExecutor(1, spawn) for _ in range(workers if workers > 1 else 0)]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        owners = {index: pools[turn % workers] for turn, index in enumerate(compiling) if pools}
        compiled = [pool.submit(_compile, index, names) for index, pool in owners.items()]
        for future in tqdm(as_completed(compiled), "compiling", len(compiled), leave=False, disable=None):
            future.result()
        for index in map(JOBS.index, jobs):
            owner = owners.get(index)
            yield (
                owner.submit(_time, index, contenders, repeats).result() if owner else _time(index, contenders, repeats)
            )


def _compile(index: int, names: Sequence[str]) -> None:
    job = JOBS[index]
    torch.set_num_threads(job.setting.threads)
    for name in (name for name in names if name in job.plan.contenders):
        with contextlib.suppress(Exception):  # A peer that fails here fails again when timed, and is reported then.
            Arena(job, job.build(job.setting), rotate=False).calls(name)
    torch.cuda.empty_cache()


def _time(index: int, contenders: Collection[str], repeats: int | None) -> Result:
    steady_the_process()
    result = measure(JOBS[index], contenders, repeats)
    torch.cuda.empty_cache()  # The next job may run in another process.
    return result
