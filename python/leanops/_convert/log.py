"""What blocks tell the log and `explain` as they run."""

import logging
import threading
from typing import Any, NamedTuple

from torch.nn import Module

from leanops._convert.dropout import unconverted_rng


class Summary(NamedTuple):
    """What a block runs, in words, with a line for each call."""

    fused: tuple[str, ...]
    stock: tuple[str, ...]
    padding: tuple[str, ...] = ()


Outcomes = dict[Module, list[Any]]
"""For each call of a block, the summary of its graph, or why the stock code ran."""


class _Listener(threading.local):
    outcomes: Outcomes | None = None
    """None unless `explain` is running."""
    is_in_graph = False

    def note(self, block: Module, outcome: Summary | str) -> None:
        if self.outcomes is not None:
            self.outcomes[block].append(outcome)


listener = _Listener()


class Reporter:
    """Speaks for all of a model's blocks of one class, and says each thing once."""

    def __init__(self, where: str, is_quiet: bool) -> None:
        self.where, self.is_quiet = where, is_quiet
        self._told: set[str] = set()

    def fused(self, block: Module, summary: Summary) -> None:
        """Tells that the block runs with these ops."""
        self._tell(logging.INFO, f"fused {type(block).__name__}: {'; '.join(dict.fromkeys(summary.fused))}")

    def left(self, block: Module, reason: str) -> None:
        """Tells that the block runs its stock code, which the user may not expect."""
        level = logging.INFO if self.is_quiet else logging.WARNING
        self._tell(level, f"did not fuse {type(block).__name__} as a whole, because {reason}")

    def _tell(self, level: int, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            unconverted_rng.logger.log(level, "leanops.convert: %s (%s)", message, self.where)
