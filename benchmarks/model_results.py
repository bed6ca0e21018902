"""The figures of a model's step, and whether they meet its targets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepResult:
    """One model at one setting. The dictionaries are by contender.

    Targets apply to `seconds`. Where that is the sum of the GPU's kernels, `wall_seconds` holds the host's clock.
    """

    case: str
    device: str
    dtype: str
    shape: str
    threads: int
    seconds: dict[str, float]
    wall_seconds: dict[str, float]
    first_step_seconds: dict[str, float]
    saved_bytes: dict[str, int]
    speedup_targets: dict[str, float]
    saving_target: float | None
    unavailable: dict[str, str]
    profiles: dict[str, list[tuple[str, float, float]]]

    def speedup(self, peer: str) -> float | None:
        """How many times faster than the peer we are, if both were timed."""
        return self.seconds[peer] / self.seconds["ours"] if {"ours", peer} <= self.seconds.keys() else None

    def saving(self) -> float | None:
        """The fraction of what eager saves for backward that we do without, if both were counted."""
        saved = self.saved_bytes
        return 1 - saved["ours"] / saved["eager"] if {"ours", "eager"} <= saved.keys() else None

    def outcomes(self) -> list[tuple[str, bool | None]]:
        """Each target: what to say if it was missed, and whether it was met, or None if it was not measured."""
        targets = [(f"{least:g}x {peer}", self.speedup(peer), least) for peer, least in self.speedup_targets.items()]
        if self.saving_target is not None:
            targets.append((f"{self.saving_target:.0%} less saved", self.saving(), self.saving_target))
        return [(text, None if measured is None else measured >= least) for text, measured, least in targets]
