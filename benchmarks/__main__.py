"""Times leanops beside a device copy and its peers, and says which targets it meets."""

import argparse
import math
import platform
import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from benchmarks.harness.plot import plot
from benchmarks.harness.process import start_method
from benchmarks.harness.results import Result, by_row, load
from benchmarks.harness.rows import Row
from benchmarks.harness.runner import DeadlinePassed, Limits, Runner
from benchmarks.harness.tables import markdown
from benchmarks.models import contender as models
from benchmarks.models import jobs
from benchmarks.ops import cases
from benchmarks.ops import contender as ops

ALWAYS = {"floor", "whole", *cases.TWINS, *jobs.OURS}
PEERS = sorted({*jobs.CONTENDERS, *(name for job in cases.JOBS for name in job.plan.contenders)} - ALWAYS)
OP_ROWS_AT_ONCE = 8


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, devices = parser.add_argument, ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    add("--device", nargs="+", choices=devices, default=devices, help="default: all that are here")
    add("--only", type=pattern, default="", metavar="REGEX", help="cases whose name matches")
    add("--dtype", nargs="+", choices=["bfloat16", "float16", "float32"])
    add("--shape", nargs="+", metavar="ROWSxWIDTH", help="such as 16384x4096")
    add("--peers", nargs="+", choices=[*PEERS, "none"], default=PEERS, help="default: all")
    add("--repeats", type=count, help="rounds of timed turns")
    add("--tiny", action="store_true", help="only the models, tiny, to check that everything runs")
    add("--profile", nargs="+", choices=jobs.CONTENDERS, default=[], help="list the kernels of these contenders' steps")
    add("--workers", type=count, default=max(torch.get_num_threads() - 1, 1), help="processes busy at once")
    add("--at-once", type=count, metavar="ROWS", help="rows whose contenders compile together")
    add("--compile-timeout", type=count, default=Limits.compile_timeout, metavar="SECONDS", help="for each contender")
    add("--timeout", type=count, default=Limits.timeout, metavar="SECONDS", help="for a warm-up or a turn")
    add("--deadline", type=count, default=math.inf, metavar="SECONDS", help="stop then, and print what was measured")
    add("--resume", action="store_true", help="measure only what the file of results lacks")
    add("--retry", type=pattern, metavar="REGEX", help="resume, and measure again where a failure matches")
    add("--report", action="store_true", help="measure nothing, and print the file of results")
    add("--out", type=Path, default=Path("out/bench"), help="default: %(default)s")
    add("--no-plot", action="store_true")
    return parser


def count(text: str) -> int:
    """Parses a whole number from 1 to a million."""
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to a million, got {text}")
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    """Parses a regular expression."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


@cache
def machine(device: str) -> str:
    """The hardware and the version of torch that a device's figures belong to."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return ", ".join([*([torch.cuda.get_device_name()] if device == "cuda" else []), cpu, f"torch {torch.__version__}"])


def select(args: argparse.Namespace) -> list[Row]:
    """The rows that pass every filter, device by device, each with the contenders that were asked for."""
    steps = [job.tiny(args.device[0]) if args.tiny else job for job in jobs.JOBS]
    rows = [models.row(job, args.profile) for job in steps] + [ops.row(job) for job in cases.JOBS if not args.tiny]
    return [
        replace(
            row,
            label=replace(row.label, machine=machine(device)),
            contenders=[name for name in row.contenders if name in ALWAYS or name in args.peers],
            rounds=(args.repeats, args.repeats) if args.repeats else row.rounds,
        )
        for device in dict.fromkeys(args.device)
        for row in rows
        if row.label.device == device and args.only.search(row.label.case)
        if (not args.dtype or row.label.dtype.split()[0] in args.dtype)
        and (not args.shape or row.label.shape in args.shape)
    ]


def unmeasured(rows: Sequence[Row], results: Sequence[Result], retry: re.Pattern[str] | None) -> list[Row]:
    """The rows without the contenders that have a result, unless that is a failure to retry."""
    failures = {(result.label, result.contender): result.failure for result in results}
    done = {key for key, failure in failures.items() if not (failure and retry and retry.search(failure))}
    rows = [replace(row, contenders=[name for name in row.contenders if (row.label, name) not in done]) for row in rows]
    return [row for row in rows if row.contenders]


def measure(rows: Sequence[Row], args: argparse.Namespace, path: Path) -> None:
    """Appends each result to the file as soon as it exists."""
    limits = Limits(args.workers, args.compile_timeout, args.timeout, time.monotonic() + args.deadline)
    networks = [job.network for job in jobs.JOBS if any(row.label.case == job.name for row in rows)]
    imports = [*dict.fromkeys(module for network in networks for module in network.imports), models.__name__]
    for of_models, at_once in ((True, 1), (False, OP_ROWS_AT_ONCE)):
        if group := [row for row in rows if row.patches == of_models]:
            context = start_method(imports, for_gpu=any(row.label.device == "cuda" for row in group))
            Runner(context, limits, lambda result: result.append_to(path)).run(group, args.at_once or at_once)


def report(results: Sequence[Result], out: Path, with_plots: bool) -> None:
    """Prints the tables, and writes them and the plots."""
    order = {name: index for index, name in enumerate([*jobs.OURS, "floor", *jobs.CONTENDERS[len(jobs.OURS) :]])}
    places = {label: index for index, label in enumerate(dict.fromkeys(result.label for result in results))}
    rows = by_row(sorted(results, key=lambda result: (places[result.label], order.get(result.contender, len(order)))))
    print(text := markdown(rows), flush=True)
    (out / "results.md").write_text(text, encoding="utf-8")
    steps = [row for row in rows if row.figures("wall")]
    headline = [row for row in steps if any(row.label.case == job.name for job in (*jobs.FINE_TUNING, *jobs.MAIN))]
    kernels = {(row.label.device, row.label.case): row for row in rows[::-1] if row.label.section in ops.PLOTTED}
    for name, plotted in (("models", headline or steps), ("ops", list(kernels.values())[::-1])):
        if with_plots and any(row.figures("wall") or row.figures("total") for row in plotted):
            plot(plotted, out / f"{name}.png")


def interrupt_once(number: int, _frame: object) -> None:
    """`timeout` signals a process and then its group, and the second must not cut the clean-up short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if leanops failed or a contender's memory grew. A missed target is a result, not an error."""
    parser = make_parser()
    args = parser.parse_args(arguments)
    path = args.out / "results.jsonl"
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        earlier = load(path)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.report and not earlier:
        parser.error(f"there are no results in {path}")
    if not (rows := [] if args.report else select(args)) and not args.report:
        names = dict.fromkeys([*(job.name for job in jobs.JOBS), *(job.name for job in cases.JOBS)])
        parser.error(f"no case passes the filters; the cases are {', '.join(names)}")
    stale = 0 if args.resume or args.retry or args.report else len(earlier)
    signal.signal(signal.SIGTERM, interrupt_once)
    try:
        measure(unmeasured(rows, earlier[stale:], args.retry), args, path)
    except DeadlinePassed:
        print("The deadline has passed. --resume measures the rest.", file=sys.stderr)
    finally:
        results = load(path)[stale:]
        report(results, args.out, with_plots=not args.no_plot)
    latest = [result for row in by_row(results) for result in row.results.values()]
    return int(any(result.grows or (result.failure and result.contender in jobs.OURS) for result in latest))


if __name__ == "__main__":
    sys.exit(main())
