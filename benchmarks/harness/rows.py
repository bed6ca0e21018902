"""What the runner needs to know of a row of the report, and of a contender in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from benchmarks.harness.results import Label, Result, Target


class Contender(Protocol):
    """One way to compute a row. It is made in a process of its own, and compiles whatever it needs when made."""

    def park(self) -> None:
        """Gives up what memory it can until `warm_up`."""

    def warm_up(self) -> None:
        """Runs untimed until nothing is left to load, plan or record."""

    def turn(self) -> None:
        """Takes one timed sample, while nothing else runs."""

    def finish(self, result: Result) -> Result:
        """Fills in the result, and returns it."""


@dataclass(frozen=True)
class Row:
    """A case at one setting, and who competes in it."""

    label: Label
    make: Callable[[str], Contender]
    """Makes the contender of that name. It must pickle."""
    contenders: Sequence[str]
    targets: Sequence[Target] = ()
    compiled: Sequence[str] = ()
    """The contenders that take long to make, the longest first."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """The contenders that cannot run this row, and why."""
    rounds: tuple[int, int] = (3, 9)
    """The least and the most. Between them, rounds go on for a few seconds."""
    gib: float = 1
    """Roughly what one contender takes of a GPU."""
    patches: bool = True
    """Whether a contender may patch libraries, as a model's do. If not, its process goes on to serve another row."""
