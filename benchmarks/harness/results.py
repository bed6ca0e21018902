"""Figures, the targets that they are held to, and the file of JSON lines that keeps them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Label:
    """What tells one row from another. Figures from two machines are never compared."""

    section: str
    case: str
    device: str
    dtype: str
    shape: str
    threads: int
    machine: str = ""


@dataclass(frozen=True)
class Target:
    """Our figure is at most `limit` times the least of those `against`, or with none at most `limit`."""

    against: Sequence[str]
    measure: str
    limit: float
    strict: bool = False
    """Whether a tie is a miss."""
    ours: str = "ours"

    def __str__(self) -> str:
        bound = f"{self.limit:.3g}x {self.against[0]}" if self.against else f"{self.limit:g}"
        subject = self.measure if self.ours == "ours" else f"{self.ours} {self.measure}".removesuffix(" wall")
        return f"{subject} {'<' if self.strict else '<='} {bound}"


@dataclass
class Result:
    """One contender in one row: its seconds, bytes and counts by measure, or why it has none."""

    label: Label
    contender: str
    targets: Sequence[Target] = ()
    figures: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    changes: Sequence[str] = ()
    """What a user would have to change in a training script, besides the one line that installs the contender."""
    profile: Sequence[tuple[str, float, float]] = ()
    """Kernels, or on the CPU ops: name, calls a step and seconds a step."""

    @property
    def grows(self) -> bool:
        """Whether its memory grows from step to step, which fails its row."""
        return self.figures.get("growth", 0) > 0

    @property
    def has_timed_out(self) -> bool:
        """Whether it failed only for lack of time."""
        return self.failure.startswith("did not finish")

    def append_to(self, path: Path) -> None:
        """Adds a line to the file."""
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(self)) + "\n")


@dataclass
class RowResults:
    """The latest result of each contender in one row."""

    label: Label
    targets: Sequence[Target]
    results: dict[str, Result] = field(default_factory=dict)

    def figures(self, measure: str) -> dict[str, float]:
        """The contenders that have this figure, with its value."""
        return {name: result.figures[measure] for name, result in self.results.items() if measure in result.figures}

    def met(self, target: Target) -> bool | None:
        """Whether the target is met, or None if a figure is missing that could decide it."""
        figures = self.figures(target.measure)
        peers = [figures[name] for name in target.against if name in figures]
        if target.ours not in figures or (target.against and not peers):
            return None
        ours, bound = figures[target.ours], target.limit * min(peers, default=1)
        if ours > bound or (target.strict and ours == bound):
            return False
        # A peer that cannot run is no rival, but one that has timed out may be.
        settled = {name for name, result in self.results.items() if not result.has_timed_out}
        return True if settled >= set(target.against) else None


def by_row(results: Iterable[Result]) -> list[RowResults]:
    """Groups results by their label. A contender's later result replaces its earlier one."""
    rows: dict[Label, RowResults] = {}
    for result in results:
        rows.setdefault(result.label, RowResults(result.label, result.targets)).results[result.contender] = result
    return list(rows.values())


def load(path: Path) -> list[Result]:
    """The results in a file, in the order in which they were appended. A missing file has none."""
    results = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines() if path.exists() else [], 1):
        try:
            fields = json.loads(line)
            fields |= {"label": Label(**fields["label"]), "targets": [Target(**each) for each in fields["targets"]]}
            results.append(Result(**fields))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"line {number} of {path} is not a benchmark result") from error
    return results
