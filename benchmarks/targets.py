"""Speed targets, and whether a set of times meets them."""

from collections.abc import Mapping
from dataclasses import dataclass

Times = Mapping[str, Mapping[str, float]]
"""Seconds a call, by contender and then by direction."""

DIRECTIONS = ("forward", "backward")
TOTAL = "total"


@dataclass(frozen=True)
class Target:
    """Our time is at most `limit` times that of the contender `against`, or if `strict`, less than that."""

    against: str
    direction: str
    limit: float
    strict: bool = False


@dataclass(frozen=True)
class Verdict:
    """A target's outcome. `ratio` and `met` are None if a time that it needs was not measured."""

    against: str
    direction: str
    limit: float
    ratio: float | None
    met: bool | None
    strict: bool = False


def within(against: str, forward: float | None, backward: float | None = None) -> list[Target]:
    """A limit on our time as a multiple of another contender's, for each direction that has one."""
    limits = zip(DIRECTIONS, (forward, backward), strict=True)
    return [Target(against, direction, limit) for direction, limit in limits if limit is not None]


def ahead_of(*peers: str, directions: tuple[str, ...] = DIRECTIONS) -> list[Target]:
    """We take less time than each peer. A tie is a miss."""
    return [Target(peer, direction, 1.0, strict=True) for peer in peers for direction in directions]


def ratio(times: Times, contender: str, against: str, direction: str) -> float | None:
    """One contender's time over another's, or None if either is missing."""
    parts = DIRECTIONS if direction == TOTAL else (direction,)
    if any(part not in times.get(name, {}) for name in (contender, against) for part in parts):
        return None
    return sum(times[contender][part] for part in parts) / sum(times[against][part] for part in parts)


def judge(target: Target, times: Times) -> Verdict:
    """Compares our time with the target."""
    measured = ratio(times, "ours", target.against, target.direction)
    met = None if measured is None else measured < target.limit if target.strict else measured <= target.limit
    return Verdict(target.against, target.direction, target.limit, measured, met, target.strict)
