"""Writes the tables and the plot of saved results: `python -m benchmarks.report RESULTS.json`."""

import argparse
from pathlib import Path

from benchmarks.results import Run
from benchmarks.tables import markdown


def report(run: Run, stem: Path, *, with_plot: bool = True) -> None:
    """Prints the tables, and writes them and the plot to `stem` with the suffixes .md and .png."""
    text = markdown(run)
    print(text, flush=True)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    if with_plot:
        from benchmarks.plot import plot  # matplotlib takes seconds to load on a fresh machine.

        plot(run, stem.with_suffix(".png"))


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
