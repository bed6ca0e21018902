"""Checks that ranks which share a mask also share its key: at first use, and then at widening intervals."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from leanops._torch import key_check

# A prime, so that the checks do not keep meeting the same layer.
_LONGEST_INTERVAL = 4093

_CAUSES = """
- The seeds differ. Call torch.manual_seed with one seed on every rank, and resume all from one generator state.
- Some ranks draw more than others, as in sampling, augmentation or evaluation on one rank. Give such draws a \
torch.Generator of their own, or wrap them in torch.random.fork_rng.
- One of torch's random ops, such as a dropout that leanops.convert has left, draws more for a larger tensor, and the \
ranks' shapes differ. Pad all ranks to one shape, or use leanops's op in its place.
- The ranks make different calls that drop: some skip a layer or a step, or have an empty batch.
- A key or generator that you pass differs by rank."""


class Agreement:
    """The checks among one set of ranks: those of a process group, or of a mesh, given by its groups."""

    def __init__(self, groups: Sequence["dist.ProcessGroup"], device: torch.device | str) -> None:
        # Weak, so that destroy_process_group still frees them.
        self._groups = [weakref.ref(group) for group in groups]
        self._device = device
        self._interval = 1
        self._uses_to_skip = 0

    def is_among(self, groups: Sequence["dist.ProcessGroup"]) -> bool:
        """Whether these are its groups, and not later ones that got their names."""
        return [group() for group in self._groups] == groups

    def is_due(self) -> bool:
        """Counts one use, and says whether to check it."""
        # Backward only repeats keys, and a check waits for the device, which capture forbids.
        if key_check.backward_pass_id() != -1 or _is_capturing():
            return False
        self._uses_to_skip -= 1
        return self._uses_to_skip < 0

    def check_if_due(self, owner: str, key: Tensor) -> None:
        """Counts one use of a key, and checks it if that is due."""
        if not key.is_meta and self.is_due():
            self.check(owner, key)

    def check(self, owner: str, key: Tensor) -> None:
        """Raises ValueError on every rank unless all have this key. After a refusal, the next use is due again."""
        words = key.view(torch.int64).flatten().to(self._device)
        # The largest complement is the complement of the smallest, so one reduction finds both extremes.
        extremes = torch.stack([words, ~words])
        for group in self._groups:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group())
        if not torch.equal(extremes[0], ~extremes[1]):
            self._interval = 1
            raise ValueError(
                f"leanops.{owner}: key must be the same on all ranks that share a mask, but got {words.tolist()} on "
                f"rank {dist.get_rank()} and another elsewhere. The likely causes:{_CAUSES}"
            )
        self._uses_to_skip = self._interval - 1
        self._interval = min(2 * self._interval, _LONGEST_INTERVAL)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
