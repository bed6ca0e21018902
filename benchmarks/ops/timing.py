"""The clocks: the GPU's time for a call's kernels, and the host's time for the whole call."""

import collections
import math
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]
"""The same call on each set of inputs."""

L2_MULTIPLE = 4
MOST_SETS = 24
"""Tensors too small to outsize the cache then are in it in a real step too: the last kernel wrote them."""
SAMPLE_BYTES = 1.5e9
CYCLES_PER_SECOND = 2e9
MAX_HEAD_START = 0.02
ATTEMPTS = 6
WALL_SAMPLE_SECONDS = 2e-3


def sets_to_outsize_l2(moved_bytes: int) -> int:
    """How many sets of tensors to rotate among, so that each has left the L2 cache before its next turn."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(2, math.ceil(L2_MULTIPLE * l2_bytes / moved_bytes)), MOST_SETS)


class KernelTimer:
    """Queues a batch of calls behind a spinning kernel, so that the GPU runs them with no wait for the host."""

    def __init__(self, calls: Calls, moved_bytes: int) -> None:
        count = min(max(SAMPLE_BYTES / moved_bytes, 4), 24)
        self._sets = len(calls)
        self._batch = list(calls) * math.ceil(count / len(calls))
        self._head_start = 60e-6 * len(self._batch)

    def sample(self) -> float:
        """Seconds a call. The first call of a batch only brings the cache to its steady state."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for attempt in range(ATTEMPTS):
            # Outputs that stay alive make the allocator rotate them as well.
            outputs: collections.deque[object] = collections.deque(maxlen=self._sets)
            began = time.perf_counter()
            torch.cuda._sleep(int(self._head_start * 2**attempt * CYCLES_PER_SECOND))
            outputs.append(self._batch[0]())
            start.record()
            for call in self._batch[1:]:
                outputs.append(call())
            end.record()
            ran_dry = start.query()
            self._head_start = min(1.2 * (time.perf_counter() - began), MAX_HEAD_START)
            end.synchronize()
            if not ran_dry:
                return float(start.elapsed_time(end)) / 1e3 / (len(self._batch) - 1)
        raise RuntimeError("the host cannot stay ahead of the GPU; does the call synchronize?")


class WallTimer:
    """Times a loop of calls on the host's clock, until the device has finished them."""

    def __init__(self, calls: Calls, device: str) -> None:
        self._call = calls[0]
        self._wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
        self._count = math.ceil(WALL_SAMPLE_SECONDS / self._loop(1))

    def sample(self) -> float:
        """Seconds a call."""
        return self._loop(self._count)

    def _loop(self, count: int) -> float:
        self._call()  # The contender before this one left the caches in its own state.
        self._wait()
        began = time.perf_counter()
        for _ in range(count):
            self._call()
        self._wait()
        return (time.perf_counter() - began) / count


class SlowCallTimer:
    """Times one CPU call, of a length at which the state of the caches makes no difference."""

    def __init__(self, calls: Calls) -> None:
        self._call = calls[0]

    def sample(self) -> float:
        """Seconds a call."""
        began = time.perf_counter()
        self._call()
        return time.perf_counter() - began
