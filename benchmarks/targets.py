"""Speed targets, and whether a set of times meets them."""

from collections.abc import Mapping
from dataclasses import dataclass

Times = Mapping[str, Mapping[str, float]]
"""Seconds a call, by contender and then by direction."""

DIRECTIONS = ("forward", "backward")
TOTAL = "total"
AT_THE_FLOOR = 1.03


@dataclass(frozen=True)
class Target:
    """Our time is at most `limit` times that of the contender `against`."""

    against: str
    direction: str
    limit: float
    floor_suffices: bool = False


@dataclass(frozen=True)
class Verdict:
    """A target's outcome. `ratio` and `met` are None if a time that it needs was not measured."""

    against: str
    direction: str
    limit: float
    ratio: float | None
    met: bool | None


def within(against: str, forward: float | None, backward: float | None = None) -> list[Target]:
    """A limit on our time as a multiple of another contender's, for each direction that has one."""
    limits = zip(DIRECTIONS, (forward, backward), strict=True)
    return [Target(against, direction, limit) for direction, limit in limits if limit is not None]


def ahead_of(*peers: str, directions: tuple[str, ...] = DIRECTIONS) -> list[Target]:
    """We are no slower than each peer, or so near the floor that the difference is noise."""
    return [Target(peer, direction, 1.0, floor_suffices=True) for peer in peers for direction in directions]


def ratio(times: Times, contender: str, against: str, direction: str) -> float | None:
    """One contender's time over another's, or None if either is missing."""
    parts = DIRECTIONS if direction == TOTAL else (direction,)
    if any(part not in times.get(name, {}) for name in (contender, against) for part in parts):
        return None
    return sum(times[contender][part] for part in parts) / sum(times[against][part] for part in parts)


def judge(target: Target, times: Times) -> Verdict:
    """Compares our time with the target."""
    measured = ratio(times, "ours", target.against, target.direction)
    over_floor = ratio(times, "ours", "floor", target.direction)
    at_the_floor = target.floor_suffices and over_floor is not None and over_floor <= AT_THE_FLOOR
    met = None if measured is None else measured <= target.limit or at_the_floor
    return Verdict(target.against, target.direction, target.limit, measured, met)
