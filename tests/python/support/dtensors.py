"""Meshes and DTensors for tests that run `on_ranks`."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

R = Replicate()


@functools.cache
def mesh_of(dims, device="cpu"):
    """The four ranks in a line, or in a square of "dp" by "tp". All use gloo, which lets them share one GPU."""
    if dims == 1:
        return DeviceMesh.from_group(dist.group.WORLD, device)
    if device == "cpu":
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    square = mesh_of(2)
    return DeviceMesh.from_group(square.get_all_groups(), device, square.mesh, mesh_dim_names=("dp", "tp"))


def spread(tensor, placements=None, mesh=None):
    """A leaf DTensor of a tensor that every rank has. Its partial sums differ from rank to rank."""
    mesh = mesh or mesh_of(len(placements), tensor.device.type)
    placements = placements or [R] * mesh.ndim
    whole = [R if placement == Partial() else placement for placement in placements]
    local = distribute_tensor(tensor.detach().clone(), mesh, whole, src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if placement == Partial():
            local = local * (mesh.get_local_rank(dim) + 1) / sum(range(mesh.size(dim) + 1))
    result = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return result.requires_grad_(tensor.requires_grad)


def whole(tensor):
    """All of a DTensor, on the CPU."""
    if tensor.device.type != "cpu":
        mesh, local = mesh_of(tensor.device_mesh.ndim), tensor.to_local().cpu()
        tensor = DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return tensor.detach().full_tensor()


def spread_inputs(inputs, placements):
    """Places the inputs that have the first one's rank, and replicates the parameters."""
    return [spread(each, placements if each.dim() == inputs[0].dim() else [R] * len(placements)) for each in inputs]


def check_against_reference(row, inputs, sharded, *, call=None, upstream=None):
    """Holds the row's outputs and gradients on `sharded` to float64 PyTorch's on `inputs`. Returns both kinds.

    Upstream gradients are placed as the outputs are, or by `upstream`.
    """
    if call is None:
        # The second call of a kind takes a shortcut, which must not hold on to the first one's tensors.
        _check_once(
            row.keyed(torch.tensor([1, 2])),
            inputs,
            [each.detach().clone().requires_grad_() for each in sharded],
            None,
            upstream,
        )
    return _check_once(row, inputs, sharded, call, upstream)


def _check_once(row, inputs, sharded, call, upstream):
    outputs, expected = (call or row)(*sharded), row.reference(*inputs)
    generator = torch.Generator().manual_seed(2)
    grads = [torch.randn(each.shape, generator=generator, dtype=each.dtype).to(each.device) for each in expected]
    placed = [
        spread(grad.to(output.dtype), upstream or output.placements, output.device_mesh)
        for grad, output in zip(grads, outputs, strict=True)
    ]
    gradients = torch.autograd.grad(outputs, sharded, placed)
    expected += torch.autograd.grad(expected, inputs, grads)
    for actual, wanted in zip((*outputs, *gradients), expected, strict=True):
        torch.testing.assert_close(whole(actual), wanted.to("cpu", actual.dtype), rtol=1e-4, atol=1e-4)
    return outputs, gradients
