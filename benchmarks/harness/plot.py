"""Results as a picture."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.results import RowResults

PANELS = {
    "total": ("Forward + backward", "{:.0f} µs", 1e6),
    "wall": ("A step, by the wall clock", "{:.0f} ms", 1e3),
    "peak": ("Peak memory", "{:.1f} GiB", 2**-30),
    "first step": ("Time to the first step", "{:.1f} s", 1),
}
PEERS = [
    ("leanops", "#0072b2", ["ours"]),
    ("with its flags", "#003a5c", ["skip_padding", "both_flags"]),
    ("floor (a copy)", "#999999", ["floor"]),
    ("eager", "#cc79a7", ["eager"]),
    ("TorchScript", "#009e73", ["script"]),
    ("Liger", "#56b4e9", ["liger", "liger_logits"]),
    ("torch.compile", "#e69f00", ["compile", "compile_blocks"]),
    ("with CUDA graphs", "#d55e00", ["compile_graphs", "compile_blocks_graphs"]),
    ("hand-tuned", "#555555", ["hand_tuned"]),
]


def plot(rows: Sequence[RowResults], path: Path) -> None:
    """A panel for each measure, with each peer in its fastest form. The bars of one row share a scale."""
    from matplotlib.figure import Figure  # It takes seconds to load.

    groups = [_fastest_forms(row) for row in rows]
    tops = list(itertools.accumulate((len(group) + 1 for group in groups), initial=0))
    panels = [measure for measure in PANELS if any(row.figures(measure) for row in rows)]
    figure, legend = Figure(figsize=(11, 1.1 + 0.16 * tops[-1]), layout="constrained"), {}
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, measure in zip(all_axes, panels, strict=True):
        title, pattern, scale = PANELS[measure]
        for row, group, top in zip(rows, groups, tops, strict=False):
            figures = row.figures(measure)
            for slot, (form, (label, color)) in enumerate(group.items()):
                legend[label] = axes.barh(top + slot, figures[form] / max(map(figures.__getitem__, group)), color=color)
                axes.bar_label(legend[label], [pattern.format(figures[form] * scale)], padding=3, fontsize=8)
        axes.set(xlim=(0, 1.25), xticks=[], ylim=(tops[-1] - 1, -1))
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(left=False, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    labels = [f"{row.label.case}, {row.label.shape}\n{row.label.dtype}, {row.label.device}" for row in rows]
    all_axes[0].set_yticks([(top + bottom) / 2 - 1 for top, bottom in itertools.pairwise(tops)], labels)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle("\n".join(dict.fromkeys(row.label.machine for row in rows)) + " (shorter is better)", fontsize=10)
    figure.savefig(path, dpi=110)


def _fastest_forms(row: RowResults) -> dict[str, tuple[str, str]]:
    times = row.figures("wall") or row.figures("total")
    timed = [(label, color, times.keys() & forms) for label, color, forms in PEERS]
    return {min(forms, key=times.__getitem__): (label, color) for label, color, forms in timed if forms}
