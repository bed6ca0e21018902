"""Applies the check of keys to the ranks of a DDP or FSDP2 model, whose wrapper says which ranks run together."""

import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from leanops._functions import new_key
from leanops.distributed._agreement import Agreement

_watched: WeakSet[Module] = WeakSet()


def watch_generators(model: Module, keyed: Sequence[Module]) -> None:
    """Has the outermost wrapper in `model`, if any, check the generators that the `keyed` modules draw from."""
    for wrapper in model.modules():
        if ranks := _ranks_of(wrapper):
            if wrapper not in _watched:
                # Dynamo does not trace either wrapper's own steps, so this adds no graph break.
                wrapper.register_forward_pre_hook(torch.compiler.disable(_Check(*ranks, keyed).__call__))
                _watched.add(wrapper)
            return


def _ranks_of(module: Any) -> tuple[list["torch.distributed.ProcessGroup"], torch.device] | None:
    """The groups that a wrapper spans, and the device that they communicate on."""
    if isinstance(module, DistributedDataParallel):
        return [module.process_group], module.device
    # Slow to import, and no model can have used it before that.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FSDPModule):
        for parameter in module.parameters():
            if mesh := getattr(parameter, "device_mesh", None):
                return mesh.get_all_groups(), torch.device(mesh.device_type)
    return None


class _Check:
    """A forward pre-hook that compares the keys that the ranks would draw next."""

    def __init__(
        self, groups: list["torch.distributed.ProcessGroup"], device: torch.device, keyed: Sequence[Any]
    ) -> None:
        self._agreement = Agreement(groups, device)
        self._device, self._keyed = device, keyed

    def __call__(self, wrapper: Module, inputs: object) -> None:
        dropping = [module for module in self._keyed if module.training and module.p > 0 and module._shard_count > 1]
        if not dropping or not self._agreement.is_due():
            return
        sources = dict.fromkeys("cpu" if module.portable else self._device for module in dropping)
        on_cpu = self._device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self._device], device_type=self._device.type):
            keys = torch.cat([new_key(source).cpu() for source in sources])
        self._agreement.check("distributed.shard_batch", keys)
