"""Results as Markdown, padded so that it also reads well in a terminal."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from benchmarks.harness.results import Result, RowResults

TABLES = {
    ("forward", "backward"): ("Time in µs, forward + backward", 1e6),
    ("wall",): ("A step by the wall clock, ms", 1e3),
    ("tokens a second",): ("Real tokens a second, thousands", 1e-3),
    ("peak",): ("Peak memory, GiB", 2**-30),
    ("first held", "last held"): ("Memory held after the first step -> after the last, GiB", 2**-30),
    ("first step",): ("Time to the first step, s", 1),
    ("kernels",): ("Kernel time, ms", 1e3),
    ("wall over kernels",): ("The wall clock over the kernel time", 1),
    ("saved",): ("Saved for backward, MiB", 2**-20),
    ("nodes",): ("Autograd nodes in a layer", 1),
}
"""The measures in each table's cells, its title, and the factor from seconds or bytes to the title's unit."""
ONE_LINE_PEERS = ("eager", "liger", "compile")
"""What their names start with."""
LAST_COLUMNS = ("ours / floor", "over eager", "over the best one-line peer", "saved bytes", "peak bytes", "targets")


def markdown(rows: Sequence[RowResults]) -> str:
    """The tables of each section, then profiles, failures, the changes that peers need, and the count of targets."""
    sections = defaultdict(list)
    for row in rows:
        sections[row.label.section, row.label.machine].append(row)
    parts = []
    for (section, machine), members in sections.items():
        parts.append(f"### {section}: {machine}")
        shown = [measures for measures in TABLES if any(row.figures(measures[0]) for row in members)]
        for measures in shown:
            first = measures == shown[0]
            cells = [_cells(row, measures, first) for row in members if first or row.figures(measures[0])]
            parts += [f"{TABLES[measures][0]}:", _table(cells)]
    notes = defaultdict(list)
    for result in (result for row in rows for result in row.results.values()):
        name, case = result.contender, result.label.case
        if result.profile:
            parts += [f"### Profile of {case}, {name}", _profile(result)]
        if result.grows:
            notes[f"FAILED: the memory of `{name}` grows by {result.figures['growth']:.0f} bytes a step"].append(case)
        if result.failure:
            notes[f"`{name}` has no figures: `{result.failure}`"].append(case)
        if result.changes:
            notes[f"*: `{name}` needs the user's code changed: {'; '.join(result.changes)}"].append(case)
    parts.append("\n".join(f"- {note} ({', '.join(dict.fromkeys(cases))})" for note, cases in notes.items()))
    outcomes = Counter(row.met(target) for row in rows for target in row.targets)
    parts.append(f"Targets: {outcomes[True]} met, {outcomes[False]} missed, {outcomes[None]} not measured.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _cells(row: RowResults, measures: tuple[str, ...], first: bool) -> dict[str, str]:
    """A section's first table also says what was run, and how it compares."""
    label, scale, between = row.label, TABLES[measures][1], " + " if "forward" in measures else " -> "
    cells = {"case": label.case}
    if first:
        cells |= {"dtype": label.dtype, "shape": label.shape}
        cells |= {"threads": str(label.threads)} if label.device == "cpu" else {}
    for name, result in row.results.items():
        figures = [_number(result.figures[measure] * scale) for measure in measures if measure in result.figures]
        if result.failure and first:
            cells[name] = "timed out" if result.has_timed_out else "cannot run"
        elif figures:
            cells[name] = between.join(figures) + " *" * (first and bool(result.changes))
    return cells | _verdicts(row) if first else cells


def _verdicts(row: RowResults) -> dict[str, str]:
    cells, wall = {}, row.figures("wall")
    floors = [times for times in map(row.figures, ("forward", "backward")) if {"ours", "floor"} <= times.keys()]
    if floors:
        cells["ours / floor"] = ", ".join(f"{times['ours'] / times['floor']:.2f}" for times in floors)
    if {"ours", "eager"} <= wall.keys():
        cells["over eager"] = f"{wall['eager'] / wall['ours']:.2f}x"
        best = min((name for name in wall if name.startswith(ONE_LINE_PEERS)), key=wall.__getitem__)
        cells["over the best one-line peer"] = f"{wall[best] / wall['ours']:.2f}x {best}"
    for measure in ("saved bytes", "peak bytes"):
        if sizes := row.figures(measure).values():
            cells[measure] = " vs ".join(f"{size:.0f} B" if size < 1e5 else f"{size / 1e6:.1f} MB" for size in sizes)
    outcomes = [row.met(target) for target in row.targets]
    verdicts = [f"{outcomes.count(True)}/{len(outcomes) - outcomes.count(None)} met"] if outcomes else []
    verdicts += [f"MISSED {target}" for target, met in zip(row.targets, outcomes, strict=True) if met is False]
    verdicts += [f"FAILED: {name} grows" for name, result in row.results.items() if result.grows]
    return cells | {"targets": "; ".join(verdicts)}


def _profile(result: Result) -> str:
    total = ("total", sum(line[1] for line in result.profile), sum(line[2] for line in result.profile))
    noise = re.compile(r"void |at::native::|\(anonymous namespace\)::")
    return _table(
        [
            {"ms": f"{seconds * 1e3:.3f}", "calls": f"{calls:.0f}", "kernel": noise.sub("", name)[:150]}
            for name, calls, seconds in (*result.profile, total)
        ]
    )


def _number(figure: float) -> str:
    return f"{figure:.{0 if figure >= 100 or float(figure).is_integer() else 1 if figure >= 10 else 2}f}"


def _table(rows: Sequence[dict[str, str]]) -> str:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if name not in LAST_COLUMNS] + [name for name in LAST_COLUMNS if name in names]
    widths = {name: max(len(name), *(len(row.get(name, "")) for row in rows)) for name in columns}
    widths[columns[-1]] = len(columns[-1])  # One long miss should not widen every line.
    lines = [{name: name for name in columns}, {name: "-" * widths[name] for name in columns}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(name, "").ljust(widths[name]) for name in columns) + " |" for line in lines
    )
