"""Finds the DDP or FSDP2 wrapper in a model, which says which ranks run together."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel


def watch_generators(model: Module, keyed: Sequence[Module]) -> None:
    """Has the outermost wrapper in `model`, if any, check the generators that the `keyed` modules draw from."""
    for wrapper in model.modules():
        if ranks := _ranks_of(wrapper):
            # It imports Dynamo, which is slow, and which the wrapper has paid for.
            from leanops.distributed._generator_check import GeneratorCheck

            # As an attribute, it tells that a copy of the wrapper has its hook too.
            if not hasattr(wrapper, "_leanops_check"):
                vars(wrapper)["_leanops_check"] = check = GeneratorCheck(*ranks)
                wrapper.register_forward_pre_hook(check)
            vars(wrapper)["_leanops_check"].keyed = keyed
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
