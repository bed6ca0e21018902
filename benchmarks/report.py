"""Writes the tables and the plot of saved results: `python -m benchmarks.report RESULTS.json`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.model_results import StepResult
from benchmarks.models import MAIN_STEPS
from benchmarks.results import Run
from benchmarks.tables import markdown


def report(run: Run, stem: Path, *, with_plot: bool = True) -> None:
    """Prints the tables, and writes them and the plot to `stem` with the suffixes .md and .png."""
    text = markdown(run)
    print(text, flush=True)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    if with_plot:
        # matplotlib takes seconds to load on a fresh machine.
        from benchmarks.model_plot import plot_steps
        from benchmarks.plot import plot

        if run.results or not run.steps:
            plot(run, stem.with_suffix(".png"))
        if steps := _headline_steps(run.steps):
            plot_steps(steps, run.machine, stem.with_name(f"{stem.stem}_models.png"))


def _headline_steps(steps: Sequence[StepResult]) -> list[StepResult]:
    """The GPU's main steps, or in a run without them whatever was timed."""
    timed = [step for step in steps if step.fastest(["ours", "eager"])]
    return [step for step in timed if step.case in {job.name for job in MAIN_STEPS}] or timed


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file of results; the .md and .png go beside it")
    path = parser.parse_args().results
    try:
        run = Run.load(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    report(run, path)


if __name__ == "__main__":
    main()
