"""The rows of the tables of whole steps."""

from benchmarks.model_results import StepResult

KERNEL_NAME_LENGTH = 150


def step_cells(result: StepResult) -> dict[str, str]:
    """A row of a device's table, but for its targets."""
    cells = {"case": result.case, "dtype": result.dtype, "shape": result.shape}
    if result.device == "cpu":
        cells["threads"] = str(result.threads)
    else:
        cells["clock"] = "kernels" if result.wall_seconds else "wall"
    for name, seconds in result.seconds.items():
        speedup = "" if name == "ours" or not result.speedup(name) else f" ({result.speedup(name):.2f}x)"
        cells[name] = f"{seconds * 1e3:.2f}{speedup}"
    cells |= dict.fromkeys(result.unavailable, "unavailable")
    if result.wall_seconds:
        cells["wall clock"] = " vs ".join(f"{seconds * 1e3:.1f}" for seconds in result.wall_seconds.values())
    cells["first step, s"] = " vs ".join(f"{seconds:.2f}" for seconds in result.first_step_seconds.values())
    saving = result.saving()
    cells["saved"] = " vs ".join(f"{size / 2**20:.0f} MiB" for size in result.saved_bytes.values())
    cells["saved"] += "" if saving is None else f" ({saving:.1%} less)"
    return cells


def profile_rows(profile: list[tuple[str, float, float]]) -> list[dict[str, str]]:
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
