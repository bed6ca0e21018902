"""Applies the check of keys to the ranks of a DDP or FSDP2 model. A pickled DDP model names this module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from leanops._convert.state import mask_settings_of, state_of
from leanops._ops.new_key import new_key
from leanops._torch import key_check
from leanops.distributed._agreement import Agreement


class GeneratorCheck:
    """A forward pre-hook that compares the keys that the ranks would draw next for the `keyed` modules."""

    keyed: Sequence[Any] = ()

    def __init__(self, groups: list["torch.distributed.ProcessGroup"], device: torch.device) -> None:
        self._agreement, self._device = Agreement(groups, device), device

    def __getstate__(self) -> dict[str, Any]:
        # No process group can be copied. A copy takes its own wrapper's, which must be DDP, as FSDP2 refuses copies.
        return {"keyed": self.keyed}

    # Dynamo does not trace either wrapper's own steps, so this adds no graph break.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, wrapper: Any, inputs: object) -> None:
        dropping = [
            settings
            for module in self.keyed
            if (settings := _settings_if_dropping(module)) and settings._shard_count > 1
        ]
        if not dropping or _may_be_out_of_step(wrapper):
            return
        if not hasattr(self, "_agreement"):
            self._agreement, self._device = Agreement([wrapper.process_group], wrapper.device), wrapper.device
        if not self._agreement.is_due():
            return
        sources = dict.fromkeys("cpu" if settings.portable else self._device for settings in dropping)
        on_cpu = self._device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self._device], device_type=self._device.type):
            keys = torch.cat([new_key(source).cpu() for source in sources])
        self._agreement.check("distributed.shard_batch", keys)


def _settings_if_dropping(module: Any) -> Any:
    """What holds the module's part of the batch, if the module drops at present. A restored one has none."""
    settings = mask_settings_of(module)
    if (state := state_of(module)) is not None and state.conditions:
        return settings if state.may_drop(module) else None
    rate = "p" if hasattr(module, "p") else "dropout"  # As `nn.MultiheadAttention` calls it.
    return settings if settings is not None and module.training and getattr(module, rate) > 0 else None


def _may_be_out_of_step(wrapper: Any) -> bool:
    """From the first `join()` on. A rank that has run out of batches answers no check, and falls behind for good."""
    return isinstance(wrapper, DistributedDataParallel) and key_check.has_joined(wrapper)
