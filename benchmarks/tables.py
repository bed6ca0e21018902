"""A run as Markdown, padded so that it also reads well in a terminal."""

from collections import Counter
from collections.abc import Sequence

from benchmarks.model_results import MEASURES, StepResult
from benchmarks.model_tables import profile_rows, step_cells
from benchmarks.models import CONTENDERS
from benchmarks.results import Result, Run
from benchmarks.targets import Verdict, ratio

DEVICE_NAMES = {"cuda": "GPU", "cpu": "CPU"}


def markdown(run: Run) -> str:
    """A table for each device and section, then the peers that failed and the count of targets."""
    sections: dict[str, list[Result]] = {}
    for result in run.results:
        sections.setdefault(f"{result.section}, {DEVICE_NAMES[result.device]}", []).append(result)
    parts = ["; ".join(f"{name}: {text}" for name, text in run.machine.items()) + "."]
    if sections:
        parts.append("Times in µs, forward + backward.")
    for title, results in sections.items():
        parts += [f"### {title}", _table([_cells(result) for result in results])]
    parts += _step_sections(run.steps)
    rows: list[Result | StepResult] = [*run.results, *run.steps]
    failures = Counter(failure for result in rows for failure in result.unavailable.items())
    parts += [f"`{name}` was unavailable in {count} rows: `{reason}`" for (name, reason), count in failures.items()]
    outcomes = Counter(met for result in run.results for _, met in _outcomes(result))
    outcomes += Counter(met for step in run.steps for _, met in step.outcomes())
    parts.append(f"Targets: {outcomes[True]} met, {outcomes[False]} missed, {outcomes[None]} not measured.")
    if not run.complete:
        parts.append("The run was cut short.")
    return "\n\n".join(parts) + "\n"


def _cells(result: Result) -> dict[str, str]:
    cells = {"case": result.case, "dtype": result.dtype, "shape": result.shape}
    if result.device == "cpu":
        cells["threads"] = str(result.threads)
    for name, times in result.times.items():
        cells[name] = " + ".join(f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}" for seconds in times.values())
        if name == "floor" and "ours" in result.times:
            cells["ours / floor"] = ", ".join(f"{ratio(result.times, 'ours', name, way):.2f}" for way in times)
    cells |= dict.fromkeys(result.unavailable, "unavailable")
    cells["saved"] = " vs ".join(_size(size) for size in result.saved_bytes.values())
    if result.peak_bytes:
        cells["peak"] = " vs ".join(_size(size) for size in result.peak_bytes.values())
    return cells | _target_cell(_outcomes(result))


def _step_sections(steps: Sequence[StepResult]) -> list[str]:
    parts = []
    for device in dict.fromkeys(step.device for step in steps):
        parts.append(f"### Whole steps, {DEVICE_NAMES[device]}")
        for measure, (title, scale) in MEASURES.items():
            rows = [
                step_cells(step, measure, scale) | (_target_cell(step.outcomes()) if measure == "wall" else {})
                for step in steps
                if step.device == device and (measure == "wall" or step.figures.get(measure))
            ]
            parts += [f"{title}:", _table(rows, last=[*CONTENDERS, "won", "targets"])] if rows else []
    for step in steps:
        for name, profile in step.profiles.items():
            parts += [f"### Profile of {step.case}, {name}", _table(profile_rows(profile))]
    return parts


def _target_cell(outcomes: Sequence[tuple[str, bool | None]]) -> dict[str, str]:
    missed = [text for text, met in outcomes if met is False]
    measured = sum(met is not None for _, met in outcomes)
    misses = f"; MISSED {', '.join(missed)}" if missed else ""
    return {"targets": f"{measured - len(missed)}/{measured} met{misses}"}


def _outcomes(result: Result) -> list[tuple[str, bool | None]]:
    """Each target of a row: what to say if it was missed, and whether it was met."""
    memory = [("saved", result.saved_bytes, result.saved_limit), ("peak", result.peak_bytes, result.peak_limit)]
    return [
        *((_describe(verdict), verdict.met) for verdict in result.verdicts),
        *(
            (f"{name} > {_size(limit)}", sizes["ours"] <= limit if "ours" in sizes else None)
            for name, sizes, limit in memory
            if limit is not None
        ),
    ]


def _describe(verdict: Verdict) -> str:
    miss = ", not ahead" if verdict.strict else f" > {verdict.limit:.3g}"
    return f"{verdict.direction} {verdict.ratio or 0:.3g}x {verdict.against}{miss}"


def _size(count: int) -> str:
    return f"{count} B" if count < 10**5 else f"{count / 1e6:.1f} MB"


def _table(rows: Sequence[dict[str, str]], last: Sequence[str] = ("saved", "peak", "targets")) -> str:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if name not in last] + [name for name in last if name in names]
    widths = {name: max(len(name), *(len(row.get(name, "")) for row in rows)) for name in columns}
    widths[columns[-1]] = len(columns[-1])  # One long miss should not widen every line.
    lines = [{name: name for name in columns}, {name: "-" * widths[name] for name in columns}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(name, "").ljust(widths[name]) for name in columns) + " |" for line in lines
    )
