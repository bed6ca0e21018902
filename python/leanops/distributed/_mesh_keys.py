"""Applies the check of keys to the ranks of a device mesh, in eager calls and inside compiled graphs."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.node import has_side_effect

from leanops._torch import dtensor
from leanops.distributed._agreement import Agreement

# By the names of the mesh's groups, since a graph can hold a string but not an object.
_agreements: dict[str, Agreement] = {}


def agreement_of(mesh: DeviceMesh) -> Agreement:
    """The checks among the mesh's ranks."""
    return _agreements[_registered_name(mesh)]


def agreed_key(owner: str, key: Tensor, mesh: DeviceMesh, traced_input: Tensor | None) -> Tensor:
    """Returns the key, having checked it if that is due. In a trace, give the local input of the op that uses it."""
    if traced_input is not None:
        checked: Tensor = _checked_key(key, traced_input, owner, _registered_name(mesh))
        return checked
    agreement_of(mesh).check_if_due(owner, key)
    return key


def _registered_name(mesh: DeviceMesh) -> str:
    # Not get_all_groups, which the stand-in for a mesh in newer torch's traces lacks.
    names = dtensor.group_names_of(mesh)
    groups, name = [dtensor.group_named(each) for each in names], " ".join(names)
    if name not in _agreements or not _agreements[name].is_among(groups):
        _agreements[name] = Agreement(groups, mesh.device_type)
    return name


def _kernel(key: Tensor, after: Tensor, owner: str, name: str) -> Tensor:
    _agreements[name].check_if_due(owner, key)
    return key.clone()


_library = torch.library.Library("leanops_distributed", "DEF")
# `after` is not read. It holds the check at its op's place among the graph's collectives, on every rank alike.
_library.define("checked_key(Tensor key, Tensor after, str owner, str name) -> Tensor")
_library.impl("checked_key", _kernel, "CompositeExplicitAutograd")
_library.impl("checked_key", lambda key, *_: torch.empty_like(key), "Meta")
# A rank whose shard is empty has no use for the key, but must still draw it and join the check.
_checked_key = has_side_effect(torch.ops.leanops_distributed.checked_key.default)
