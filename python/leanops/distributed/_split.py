"""How one call on DTensors is divided among the ranks of their mesh."""

from collections.abc import Collection, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor

from leanops.distributed._compile_cache import tie_graph_to_rank
from leanops.distributed._mesh_keys import agreed_key

Placements = tuple[Placement, ...]
# For each dimension of a tensor, the dimension of the work that it runs along, if any. None is the work's own shape.
Along = Sequence[int | None] | None


class Split:
    """For each dimension of the mesh, the dimension of the work that it divides, if any.

    The work has the shape of the first leader. Each mesh dimension follows the first leader that it shards in
    contiguous blocks. Without one it replicates, which also settles partial sums and strided shards.

    Args:
        op: The public op's name, for errors.
        leaders: The operands, by name, whose shards the split may follow. None stands for an absent one.
        whole: Dimensions that the op cannot divide.
    """

    def __init__(self, op: str, leaders: dict[str, Tensor | None], whole: Collection[int] = ()) -> None:
        self._op = op
        sharded = [tensor for tensor in leaders.values() if isinstance(tensor, DTensor)]
        if not sharded:
            raise self._mixed(next(name for name, tensor in leaders.items() if tensor is not None))
        self.mesh = sharded[0].device_mesh
        self.shape: Sequence[int] = sharded[0].shape
        self._coordinate = self.mesh.get_coordinate()
        self._traced_input = sharded[0]._local_tensor if is_fake(sharded[0]._local_tensor) else None
        if self._traced_input is not None:
            tie_graph_to_rank(op, self.mesh)
        offers = [self._spec(name, tensor).placements for name, tensor in leaders.items() if tensor is not None]
        self.dims = [
            next((each.dim for each in choices if type(each) is Shard and each.dim not in whole), None)
            for choices in zip(*offers, strict=True)
        ]

    def placements(self, along: Along = None, *, summed: bool = False) -> Placements:
        """Those of a tensor that is repeated, or else `summed`, over the dimensions that it does not run along."""
        along = range(len(self.shape)) if along is None else along
        rest = Partial() if summed else Replicate()
        return tuple(
            Replicate() if dim is None else Shard(along.index(dim)) if dim in along else rest for dim in self.dims
        )

    @overload
    def local(self, name: str, tensor: Tensor, along: Along = None) -> Tensor: ...
    @overload
    def local(self, name: str, tensor: None, along: Along = None) -> None: ...
    def local(self, name: str, tensor: Tensor | None, along: Along = None) -> Tensor | None:
        """This rank's part of an operand, which is redistributed if it is placed otherwise."""
        if tensor is None:
            return None
        spec = self._spec(name, tensor)
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if self._coordinate is None:
            return local.new_empty([0] * tensor.dim())
        placements = self.placements(along)
        if _is_placed(spec, placements):
            return local
        return redistribute_local_tensor(local, spec, DTensorSpec(self.mesh, placements, spec.tensor_meta)).contiguous()

    def holds(self, tensor: DTensor) -> bool:
        """Whether a tensor of the work's shape is already divided this way."""
        return _is_placed(tensor._spec, self.placements())

    def joined(self, local: Tensor, like: Tensor, along: Along = None, *, row_major: bool = False) -> DTensor:
        """The DTensor of these results, which the kernel laid out like its part of `like`, or else `row_major`.

        Over the dimensions of the work that it does not run `along`, it is a sum.
        """
        stride = like.stride()
        if not like.is_contiguous():
            stayed = isinstance(like, DTensor) and _is_placed(like._spec, self.placements(along))
            layout = torch.preserve_format if stayed and not row_major else torch.contiguous_format
            model = torch.empty_strided(like.shape, stride, device="meta")
            stride = torch.empty_like(model, memory_format=layout).stride()
        return self.wrapped(local, self.placements(along, summed=True), like.shape, stride)

    def sums(self, local: Tensor, dim: int) -> DTensor:
        """The DTensor of these sums over every dimension but `dim`."""
        return self.wrapped(local, self.placements([dim], summed=True), [self.shape[dim]], [1])

    def wrapped(self, local: Tensor, placements: Placements, shape: Sequence[int], stride: Sequence[int]) -> DTensor:
        """A DTensor on the mesh."""
        spec = DTensorSpec(self.mesh, placements, TensorMeta(torch.Size(shape), tuple(stride), local.dtype))
        return DTensor(local.new_empty(0) if self._coordinate is None else local, spec, requires_grad=False)

    def mask(
        self, key: Tensor | None, p: float, index_map: Sequence[int], shape: Sequence[int] | None = None
    ) -> tuple[Tensor | None, float, Sequence[int]]:
        """The mask arguments that give this rank its window of a mask of `shape`, by default the work's."""
        if key is None or self._coordinate is None:
            return None if key is None else self.plain_key(key), p, index_map
        lengths = list(self.shape if shape is None else shape)
        *strides, offset = index_map or [*row_major_strides(lengths), 0]
        for mesh_dim, dim in enumerate(self.dims):
            if dim is not None:
                # As torch.chunk divides, and again within a part if two mesh dimensions share `dim`.
                parts = self.mesh.size(mesh_dim)
                chunk = (lengths[dim] + parts - 1) // parts
                start = chunk * self._coordinate[mesh_dim]
                lengths[dim] = torch.sym_max(0, torch.sym_min(chunk, lengths[dim] - start))
                offset = offset + start * strides[dim]
        return agreed_key(self._op, self.plain_key(key), self.mesh, self._traced_input), p, [*strides, offset]

    def plain_key(self, key: Tensor) -> Tensor:
        """The whole key, which unlike other operands need not be a DTensor."""
        if not isinstance(key, DTensor):
            return key
        return key._local_tensor.new_zeros(2) if self._coordinate is None else self.local("key", key, [None])

    def _spec(self, name: str, tensor: Any) -> DTensorSpec:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"leanops.{self._op}: {name} must be on {self.mesh}, but got {tensor.device_mesh}")
            return tensor._spec
        if not DTensor._op_dispatcher._allow_implicit_replication:
            raise self._mixed(name)
        meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
        return DTensorSpec(self.mesh, (Replicate(),) * self.mesh.ndim, meta)

    def _mixed(self, name: str) -> TypeError:
        return TypeError(
            f"leanops.{self._op}: {name} must be a DTensor, as another argument is, but got a plain tensor; "
            "see distribute_tensor and distribute_module in torch.distributed.tensor"
        )


def row_major_strides(shape: Sequence[int]) -> list[int]:
    """The strides of a contiguous tensor."""
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    return strides


def _is_placed(spec: DTensorSpec, placements: Placements) -> bool:
    # Two mesh dimensions that shard one dimension could do so in either order.
    in_order = len(placements) == 1 or spec.shard_order == DTensorSpec.compute_default_shard_order(placements)
    return spec.placements == placements and in_order
