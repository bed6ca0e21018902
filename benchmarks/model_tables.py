"""The rows of the tables of whole steps."""

from benchmarks.model_results import COMPILE, LIGER, Profile, StepResult

KERNEL_NAME_LENGTH = 150


def step_cells(result: StepResult, measure: str, scale: float) -> dict[str, str]:
    """A row of one measure's table. The wall clock's also says what was run, and which form of a peer won."""
    figures = result.figures.get(measure, {})
    if measure == "nodes":
        return {"case": result.case, **{name: f"{count:.0f}" for name, count in figures.items()}}
    cells = {name: f"{figure * scale:.{1 if figure * scale >= 10 else 2}f}" for name, figure in figures.items()}
    if measure != "wall":
        return {"case": result.case, **cells}
    for name in figures.keys() - {"ours"} if "ours" in figures else ():
        cells[name] += f" ({figures[name] / figures['ours']:.2f}x)"
    setting = {"case": result.case, "dtype": result.dtype, "shape": result.shape}
    if result.device == "cpu":
        setting["threads"] = str(result.threads)
    winners = ", ".join(filter(None, map(result.fastest, (COMPILE, LIGER))))
    return setting | dict.fromkeys(result.unavailable, "unavailable") | cells | ({"won": winners} if winners else {})


def profile_rows(profile: Profile) -> list[dict[str, str]]:
    """A row for each kernel, and their total."""
    total = ("total", sum(calls for _, calls, _ in profile), sum(seconds for _, _, seconds in profile))
    return [
        {"ms": f"{seconds * 1e3:.3f}", "calls": f"{calls:.0f}", "kernel": _shortened(name)}
        for name, calls, seconds in (*profile, total)
    ]


def _shortened(kernel: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        kernel = kernel.replace(noise, "")
    return kernel[:KERNEL_NAME_LENGTH]
