"""Whole training steps as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.model_results import StepResult
from benchmarks.plot import BARS
from benchmarks.tables import DEVICE_NAMES

PANELS = (
    ("step time (on a GPU, of its kernels)", "seconds", 1e3, "{:.1f} ms"),
    ("saved for backward", "saved_bytes", 2**-20, "{:.0f} MiB"),
    ("time to the first step", "first_step_seconds", 1, "{:.2f} s"),
)


def plot_steps(results: Sequence[StepResult], machine: dict[str, str], path: Path) -> None:
    """Time, memory and start-up of each model. The bars of one model share a scale."""
    figure = Figure(figsize=(11, 1.2 + 0.75 * len(results)), layout="constrained")
    names = [name for name in ("ours", "compile", "eager") if any(name in result.seconds for result in results)]
    height = 0.8 / max(len(names), 1)
    all_axes = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, attribute, scale, form) in zip(all_axes, PANELS, strict=True):
        figures: list[dict[str, float]] = [getattr(result, attribute) for result in results]
        for slot, name in enumerate(names):
            rows = [row for row, values in enumerate(figures) if name in values]
            widths = [figures[row][name] / max(figures[row].values()) for row in rows]
            label, color = BARS[name]
            bars = axes.barh([row - 0.4 + (slot + 0.5) * height for row in rows], widths, height, color=color)
            bars.set_label(label)
            axes.bar_label(bars, [form.format(figures[row][name] * scale) for row in rows], padding=3, fontsize=8)
        axes.set(title=title, xlim=(0, 1.3), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    labels = [
        f"{result.case.split('/')[1]}, {result.shape}\n{DEVICE_NAMES[result.device]}, {result.dtype}"
        for result in results
    ]
    all_axes[0].set_yticks(range(len(results)), labels)
    all_axes[0].invert_yaxis()
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    devices = dict.fromkeys(DEVICE_NAMES[result.device] for result in results)
    figure.suptitle("; ".join(machine[device] for device in devices) + " (shorter is better)", fontsize=10)
    figure.savefig(path, dpi=110)
