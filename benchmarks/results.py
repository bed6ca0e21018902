"""A run's figures, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.model_results import StepResult
from benchmarks.targets import Verdict

FORMAT = 2
STEP_READERS = {1: StepResult.from_format_1, FORMAT: StepResult.from_json}


@dataclass(frozen=True)
class Result:
    """The figures of one case at one setting. Times are seconds a call, by contender and direction."""

    case: str
    section: str
    device: str
    dtype: str
    shape: str
    threads: int
    moved_bytes: dict[str, int]
    times: dict[str, dict[str, float]]
    saved_bytes: dict[str, int]
    saved_limit: int
    unavailable: dict[str, str]
    verdicts: list[Verdict]
    peak_bytes: dict[str, int] = field(default_factory=dict)
    peak_limit: int | None = None


@dataclass
class Run:
    """Results in the order of their tables. `complete` is false if the run was cut short."""

    machine: dict[str, str]
    results: list[Result]
    complete: bool = False
    steps: list[StepResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a killed run leaves a whole one."""
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"format": FORMAT, **asdict(self)}) + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Reads what `save` wrote, in any format so far."""
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("format") not in list(STEP_READERS):
            raise ValueError(f"not a file of benchmark results in a format up to {FORMAT}")
        results = [
            Result(**{**result, "verdicts": [Verdict(**verdict) for verdict in result["verdicts"]]})
            for result in data["results"]
        ]
        steps = [STEP_READERS[data["format"]](step) for step in data.get("steps", [])]
        return cls(data["machine"], results, data["complete"], steps)
