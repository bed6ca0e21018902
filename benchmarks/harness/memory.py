"""How much memory tensors take, on each device."""

import gc
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn


def cpu_bytes(call: Callable[[], object]) -> tuple[int, int]:
    """The most that the CPU tensors made by a call hold at once, and what they hold after it."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
        gc.collect()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    held = list(itertools.accumulate((event.nbytes() for event in changes), initial=0))
    return max(held), held[-1]


def gpu_bytes() -> tuple[int, int]:
    """The peak since torch last reset it, and what is held now. Both count all of the CUDA graphs' pools."""
    gc.collect()
    # A replay allocates nothing, so torch counts its tensors as free although only the graph can use that memory.
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    uncounted = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return torch.cuda.max_memory_allocated() + uncounted, torch.cuda.memory_allocated() + uncounted


def extra_gpu_bytes(call: Callable[[], object]) -> int:
    """The most that the GPU tensors made by a call ask for at once, without the allocator's rounding."""
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"]) - before


def saved_bytes(model: nn.Module, forward: Callable[[], object]) -> int:
    """The memory that one forward pass holds for backward, parameters apart."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: Tensor()):
        forward()
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)
