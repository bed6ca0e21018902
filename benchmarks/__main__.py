"""Times leanops beside a device copy and its peers, and says which targets it meets."""

import argparse
import contextlib
import platform
import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.cases import JOBS, TWINS, Job
from benchmarks.model_measure import Options
from benchmarks.model_schedule import measure_steps
from benchmarks.models import CONTENDERS, STEP_JOBS, StepJob
from benchmarks.report import report
from benchmarks.results import Run
from benchmarks.timing import steady_the_process
from benchmarks.workers import measure_all

ALWAYS = {"ours", "floor", "whole", *TWINS}
PEERS = sorted({name for job in JOBS for name in job.plan.contenders} - ALWAYS)
SAVE_EVERY_SECONDS = 3
MOST_OF_ANYTHING = 10**6


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", nargs="+", choices=devices, default=devices, help="default: all that are here")
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose name matches")
    parser.add_argument("--dtype", nargs="+", choices=sorted({job.setting.dtype for job in JOBS}))
    parser.add_argument("--shape", nargs="+", metavar="ROWSxWIDTH", help="such as 16384x4096")
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "none"], default=PEERS, help="default: all")
    parser.add_argument("--repeats", type=int, help="samples behind each median")
    parser.add_argument("--workers", type=int, default=torch.get_num_threads() - 1, help="processes busy at once")
    parser.add_argument("--layers", type=int, help="give every model this depth, for a quick check")
    parser.add_argument("--timeout", type=float, default=Options.timeout, help="seconds for a model's first step")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="default: %(default)s")
    parser.add_argument("--no-plot", action="store_true")
    parser.add_argument("--profile", nargs="+", choices=CONTENDERS, default=[], help="list these model steps' kernels")
    return parser


def select(args: argparse.Namespace) -> list[Job]:
    """The jobs that pass every filter, device by device."""
    return [
        job
        for device in dict.fromkeys(args.device)
        for job in JOBS
        if job.setting.device == device and passes(args, job.name, job.setting.dtype, job.setting.shape)
    ]


def select_steps(args: argparse.Namespace) -> list[StepJob]:
    """The models' steps that pass every filter."""
    jobs = [job for job in STEP_JOBS if job.device in args.device and passes(args, job.name, job.dtype, job.shape)]
    return [replace(job, network=job.network.with_layers(args.layers)) for job in jobs] if args.layers else jobs


def passes(args: argparse.Namespace, name: str, dtype: str, shape: str) -> bool:
    """Whether `--only`, `--dtype` and `--shape` keep a row."""
    return bool(re.search(args.only, name)) and dtype in (args.dtype or [dtype]) and shape in (args.shape or [shape])


def describe_machine(devices: Sequence[str]) -> dict[str, str]:
    """The hardware and versions that the figures belong to."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    cpu = f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    gpu = {"GPU": torch.cuda.get_device_name()} if "cuda" in devices else {}
    return {**gpu, "CPU": cpu, "torch": str(torch.__version__)}


def interrupt_once(number: int, _frame: object) -> None:
    """`timeout` signals a process and then its group, and the second must not cut the clean-up short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own ops failed. A missed target is a result, not an error."""
    parser = make_parser()
    args = parser.parse_args(arguments)
    for flag in ("repeats", "layers", "timeout"):
        if (number := getattr(args, flag)) is not None and not 1 <= number <= MOST_OF_ANYTHING:
            parser.error(f"--{flag} must be at least 1 and at most {MOST_OF_ANYTHING}, got {number}")
    try:
        jobs, step_jobs = select(args), select_steps(args)
    except re.error as error:
        parser.error(f"--only {args.only!r} is not a regular expression: {error}")
    if not jobs and not step_jobs:
        names = dict.fromkeys([*(job.name for job in JOBS), *(job.name for job in STEP_JOBS)])
        parser.error(f"no case passes the filters; the cases are {', '.join(names)}")

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    contenders = ALWAYS | set(args.peers)
    options = Options(
        contenders, torch.get_num_threads(), max(args.workers, 1), args.repeats, args.profile, args.timeout
    )
    run = Run(describe_machine(args.device), [])
    if args.layers:
        run.machine["layers in every model"] = str(args.layers)
    signal.signal(signal.SIGTERM, interrupt_once)
    try:
        steady_the_process()
        saved_at = time.monotonic()
        results = measure_all(jobs, contenders, args.repeats, args.workers)
        for result in tqdm(results, "timing", len(jobs), leave=False, disable=None):
            run.results.append(result)
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                run.save(path)
                saved_at = time.monotonic()
        run.save(path)
        order = [job.name for job in step_jobs]
        with contextlib.closing(measure_steps(step_jobs, options)) as steps:
            for step in steps:
                run.steps = sorted([*run.steps, step], key=lambda step: order.index(step.case))
                run.save(path)
        run.complete = True
    finally:
        run.save(path)
        report(run, path, with_plot=not args.no_plot)
    return int(any("ours" in row.unavailable for rows in (run.results, run.steps) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
