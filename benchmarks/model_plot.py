"""Whole training steps as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.model_results import COMPILE, LIGER, MEASURES, StepResult
from benchmarks.plot import BARS
from benchmarks.tables import DEVICE_NAMES

PANELS = {
    "wall": ("A training step, by the wall clock", "{:.0f} ms"),
    "peak": ("Peak memory", "{:.1f} GiB"),
    "first step": ("Time to the first step", "{:.1f} s"),
}
PEERS = (("ours",), ("eager",), COMPILE, LIGER)
FORM_NOTES = {"compile_blocks": " (each block)", "liger_logits": " (keeping logits)"}
GAP_BETWEEN_MODELS = 0.9


def plot_steps(results: Sequence[StepResult], machine: dict[str, str], path: Path) -> None:
    """Time, memory and start-up of each model, with each peer in its faster form. A model's bars share a scale."""
    groups = [{forms[0]: form for forms in PEERS if (form := result.fastest(forms))} for result in results]
    tops = [sum(len(group) + GAP_BETWEEN_MODELS for group in groups[:index]) for index in range(len(groups) + 1)]
    panels = [measure for measure in PANELS if any(result.figures.get(measure) for result in results)]
    figure = Figure(figsize=(11, 1.1 + 0.16 * tops[-1]), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, measure in zip(all_axes, panels, strict=True):
        title, pattern = PANELS[measure]
        for result, group, top in zip(results, groups, tops, strict=False):
            figures = result.figures[measure]
            for slot, (peer, form) in enumerate(group.items()):
                label, color = BARS[peer]
                width = figures[form] / max(figures[name] for name in group.values())
                legend[label] = axes.barh(top + slot, width, 0.9, color=color)
                note = FORM_NOTES.get(form, "") if measure == "wall" else ""
                text = pattern.format(figures[form] * MEASURES[measure][1]) + note
                axes.bar_label(legend[label], [text], padding=3, fontsize=8)
        axes.set(xlim=(0, 1.55 if measure == "wall" else 1.25), xticks=[])
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(left=False, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    labels = [f"{result.case.removeprefix('model/')}, {result.shape}\n{result.dtype}" for result in results]
    all_axes[0].set_yticks([top + (len(group) - 1) / 2 for top, group in zip(tops, groups, strict=False)], labels)
    all_axes[0].set_ylim(tops[-1] - 1, -1)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    devices = dict.fromkeys(DEVICE_NAMES[result.device] for result in results)
    figure.suptitle("; ".join(machine[device] for device in devices) + " (shorter is better)", fontsize=10)
    figure.savefig(path, dpi=110)
