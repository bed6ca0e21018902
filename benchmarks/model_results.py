"""The figures of a model's step, and whether they meet its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

COMPILE = ("compile", "compile_blocks")
LIGER = ("liger", "liger_logits")

MEASURES = {
    "wall": ("Wall clock, ms, with our speed-up", 1e3),
    "peak": ("Peak memory, GiB", 2**-30),
    "first step": ("Time to the first step, s", 1),
    "kernels": ("Kernel time, ms", 1e3),
    "saved": ("Saved for backward, MiB", 2**-20),
    "nodes": ("Autograd nodes in a layer", 1),
}
"""Each one's title, and the factor from seconds or bytes to the title's unit."""

Profile = list[tuple[str, float, float]]
"""Kernels, or on the CPU ops: name, calls a step and seconds a step."""


@dataclass(frozen=True)
class StepTarget:
    """Our figure is at most `limit` times the least among the forms of a peer, or with no peer at most `limit`."""

    measure: str
    against: Sequence[str]
    limit: float
    ours: str = "ours"

    def __str__(self) -> str:
        if not self.against:
            return f"at most {self.limit:g} {self.measure}"
        if self.measure in ("wall", "kernels") and self.limit <= 1:
            return f"{1 / self.limit:.3g}x as fast as {self.against[0]}"
        subject = self.measure if self.ours == "ours" else self.ours
        return f"{subject} within {self.limit:.3g}x {self.against[0]}"


@dataclass(frozen=True)
class StepResult:
    """One model at one setting. `figures` holds seconds, bytes or counts, by measure and then by contender."""

    case: str
    device: str
    dtype: str
    shape: str
    threads: int
    figures: dict[str, dict[str, float]]
    targets: list[StepTarget]
    unavailable: dict[str, str] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)

    def fastest(self, forms: Sequence[str]) -> str | None:
        """Which of a peer's forms won, if any was timed."""
        wall = self.figures.get("wall", {})
        return min((name for name in forms if name in wall), key=wall.__getitem__, default=None)

    def met(self, target: StepTarget) -> bool | None:
        """None if a figure is missing that could decide it."""
        figures = self.figures.get(target.measure, {})
        peers = [figures[name] for name in target.against if name in figures]
        if target.ours not in figures or (target.against and not peers):
            return None
        if figures[target.ours] > target.limit * min(peers, default=1):
            return False
        return True if len(peers) == len(target.against) else None

    def outcomes(self) -> list[tuple[str, bool | None]]:
        """Each target: what to say if it was missed, and whether it was met."""
        return [(str(target), self.met(target)) for target in self.targets]

    @classmethod
    def from_json(cls, step: dict[str, Any]) -> "StepResult":
        """The inverse of `asdict`."""
        return cls(**{**step, "targets": [StepTarget(**target) for target in step["targets"]]})

    @classmethod
    def from_format_1(cls, step: dict[str, Any]) -> "StepResult":
        """Where that format has `wall_seconds`, its `seconds` and speed targets are of kernel time."""
        clock = "kernels" if step["wall_seconds"] else "wall"
        figures = {"wall": step["wall_seconds"], "first step": step["first_step_seconds"], "saved": step["saved_bytes"]}
        figures[clock] = step["seconds"]
        targets = [StepTarget(clock, [peer], 1 / speedup) for peer, speedup in step["speedup_targets"].items()]
        if step["saving_target"] is not None:
            targets.append(StepTarget("saved", ["eager"], 1 - step["saving_target"]))
        kept = {name: step[name] for name in ("case", "device", "dtype", "shape", "threads", "unavailable", "profiles")}
        return cls(figures=figures, targets=targets, **kept)
