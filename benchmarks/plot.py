"""A run as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Result, Run
from benchmarks.tables import DEVICE_NAMES

BARS = {
    "ours": ("leanops", "#0072b2"),
    "floor": ("floor (a copy)", "#999999"),
    "compile": ("torch.compile", "#e69f00"),
    "script": ("TorchScript", "#009e73"),
    "eager": ("eager", "#cc79a7"),
    "liger": ("Liger", "#56b4e9"),
}


def plot(run: Run, path: Path) -> None:
    """A panel for each device, with the cases at the first setting that the run measured there."""
    panels: dict[str, list[Result]] = {}
    for result in run.results:
        panel = panels.setdefault(result.device, [])
        if not panel or (_setting(result) == _setting(panel[0]) and result.section in ("Base ops", "Fused ops")):
            panel.append(result)
    figure = Figure(figsize=(12, 4 * max(len(panels), 1)), layout="constrained")
    for index, (device, results) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, index)
        axes.set_title(f"{run.machine[DEVICE_NAMES[device]]}: {_setting(results[0])}")
        _draw(axes, results)
    figure.savefig(path, dpi=110)


def _setting(result: Result) -> str:
    return f"{result.dtype}, {result.shape}" + (f", threads: {result.threads}" if result.device == "cpu" else "")


def _draw(axes: Axes, results: Sequence[Result]) -> None:
    names = [name for name in BARS if any(name in result.times for result in results)]
    for slot, name in enumerate(names):
        width = 0.8 / len(names)
        heights = [1e6 * sum(result.times.get(name, {}).values()) for result in results]
        label, color = BARS[name]
        axes.bar(
            [i - 0.4 + (slot + 0.5) * width for i in range(len(results))], heights, width, label=label, color=color
        )
    axes.set_xticks(range(len(results)), [result.case for result in results], rotation=20, ha="right")
    axes.set_ylabel("forward + backward, µs (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    if names:
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
