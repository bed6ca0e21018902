"""Keeps a compiled graph, which holds one rank's offsets as constants, from reaching another rank."""

from typing import Any

import torch
import torch.distributed.config
from torch.distributed.device_mesh import DeviceMesh

# Newer releases of torch have moved the option.
ONE_RANK_CONFIG: Any = (
    torch.compiler.config if hasattr(torch.compiler.config, "compile_on_one_rank") else torch.distributed.config
)


def tie_graph_to_rank(op: str, mesh: DeviceMesh) -> None:
    """Adds this rank's place to torch's cache keys, which would else be alike for equal shards.

    Dynamo runs the rules on fake tensors before it looks in the cache, so the tag is in time for the current graph.
    """
    config = torch.compiler.config
    if ONE_RANK_CONFIG.compile_on_one_rank:
        raise ValueError(f"leanops.{op}: compile_on_one_rank must be off, as each rank's graph holds its own offsets")
    tag = f"[leanops: rank {torch.distributed.get_rank()} at {mesh.get_coordinate()} of {mesh.shape}]"
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag
