"""How one call on DTensors is divided among the ranks of their mesh."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from leanops._torch import dtensor
from leanops.distributed._compile_cache import tie_graph_to_rank
from leanops.distributed._mesh_keys import agreed_key

Placements = tuple[Placement, ...]
# For each dimension of a tensor, the dimension of the work that it runs along, if any. None is the work's own shape.
Along = Sequence[int | None] | None


class Split:
    """For each dimension of the mesh, the dimension of the work that it divides, if any.

    The work has the shape of the first reference operand. Each mesh dimension follows the first one that it shards in
    contiguous blocks. Without one it replicates, which also settles partial sums and strided shards.

    Args:
        op: The public op's name, for errors.
        references: The operands, by name, whose shards the split may follow.
        whole: Dimensions that the op cannot divide.
    """

    def __init__(self, op: str, references: dict[str, Tensor], whole: Collection[int] = ()) -> None:
        self._op = op
        sharded = [tensor for tensor in references.values() if isinstance(tensor, DTensor)]
        if not sharded:
            raise self._mixed(next(iter(references)))
        self.mesh = sharded[0].device_mesh
        self.shape: Sequence[int] = sharded[0].shape
        self._coordinate = self.mesh.get_coordinate()
        local = dtensor.local_of(sharded[0])
        self._traced_input = local if dtensor.is_fake(local) else None
        if self._traced_input is not None:
            tie_graph_to_rank(op, self.mesh)
        offers = [self._spec_of(name, tensor).placements for name, tensor in references.items()]
        self.dims = [
            next((each.dim for each in choices if type(each) is Shard and each.dim not in whole), None)
            for choices in zip(*offers, strict=True)
        ]

    def parts(self, dim: int) -> int:
        """How many parts a dimension of the work is divided into."""
        return math.prod(self.mesh.size(mesh_dim) for mesh_dim, each in enumerate(self.dims) if each == dim)

    def placements(self, along: Along = None, *, summed: bool = False) -> Placements:
        """Those of a tensor that is repeated, or else `summed`, over the dimensions that it does not run along."""
        along = range(len(self.shape)) if along is None else along
        rest = Partial() if summed else Replicate()
        return tuple(
            Replicate() if dim is None else Shard(along.index(dim)) if dim in along else rest for dim in self.dims
        )

    def local(self, name: str, tensor: Tensor, along: Along = None) -> Tensor:
        """This rank's part of an operand, which is redistributed if it is placed otherwise."""
        spec = self._spec_of(name, tensor)
        local: Tensor = dtensor.local_of(tensor) if isinstance(tensor, DTensor) else tensor
        if self._coordinate is None:
            return local.new_empty([0] * tensor.dim())
        placements = self.placements(along)
        if _is_placed(spec, placements):
            return local
        moved: Tensor = dtensor.redistribute(local, spec, dtensor.Spec(self.mesh, placements, spec.tensor_meta))
        return moved.contiguous()

    def holds(self, tensor: DTensor) -> bool:
        """Whether a tensor of the work's shape is already divided this way."""
        return _is_placed(dtensor.spec_of(tensor), self.placements())

    def joined(self, local: Tensor, like: Tensor, along: Along = None, *, row_major: bool = False) -> DTensor:
        """The DTensor of these results, which the kernel laid out like its part of `like`, or else `row_major`.

        Over the dimensions of the work that it does not run `along`, it is a sum.
        """
        stride = like.stride()
        if not like.is_contiguous():
            stayed = isinstance(like, DTensor) and _is_placed(dtensor.spec_of(like), self.placements(along))
            layout = torch.preserve_format if stayed and not row_major else torch.contiguous_format
            model = torch.empty_strided(like.shape, stride, device="meta")
            stride = torch.empty_like(model, memory_format=layout).stride()
        return self.wrapped(local, self.placements(along, summed=True), like.shape, stride)

    def sums(self, local: Tensor, dim: int) -> DTensor:
        """The DTensor of these sums over every dimension but `dim`."""
        return self.wrapped(local, self.placements([dim], summed=True), [self.shape[dim]], [1])

    def wrapped(self, local: Tensor, placements: Placements, shape: Sequence[int], stride: Sequence[int]) -> DTensor:
        """A DTensor on the mesh."""
        spec = dtensor.Spec(self.mesh, placements, dtensor.TensorMeta(torch.Size(shape), tuple(stride), local.dtype))
        return DTensor(local.new_empty(0) if self._coordinate is None else local, spec, requires_grad=False)

    def index_map(self, index_map: Sequence[int], shape: Sequence[int]) -> Sequence[int]:
        """The map that gives this rank its window of a mask of `shape`."""
        if self._coordinate is None:
            return index_map
        lengths = list(shape)
        *strides, offset = index_map or [*row_major_strides(lengths), 0]
        for mesh_dim, dim in enumerate(self.dims):
            if dim is not None:
                # As torch.chunk divides, and again within a part if two mesh dimensions share `dim`.
                parts = self.mesh.size(mesh_dim)
                chunk = (lengths[dim] + parts - 1) // parts
                start = chunk * self._coordinate[mesh_dim]
                lengths[dim] = torch.sym_max(0, torch.sym_min(chunk, lengths[dim] - start))
                offset = offset + start * strides[dim]
        return [*strides, offset]

    def agreed_key(self, key: Tensor) -> Tensor:
        """`whole_key`, checked against the other ranks' if that is due."""
        key = self.whole_key(key)
        return key if self._coordinate is None else agreed_key(self._op, key, self.mesh, self._traced_input)

    def whole_key(self, key: Tensor) -> Tensor:
        """The whole key, which unlike other operands need not be a DTensor."""
        if not isinstance(key, DTensor):
            return key
        local = self.local("key", key, [None])
        return local.new_zeros(2) if self._coordinate is None else local

    def _spec_of(self, name: str, tensor: Any) -> Any:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"leanops.{self._op}: {name} must be on {self.mesh}, but got {tensor.device_mesh}")
            return dtensor.spec_of(tensor)
        if not dtensor.replicates_implicitly(DTensor):
            raise self._mixed(name)
        meta = dtensor.TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
        return dtensor.Spec(self.mesh, (Replicate(),) * self.mesh.ndim, meta)

    def _mixed(self, name: str) -> TypeError:
        return TypeError(
            f"leanops.{self._op}: {name} must be a DTensor, as another argument is, but got an ordinary tensor; "
            "see distribute_tensor and distribute_module in torch.distributed.tensor"
        )


def row_major_strides(shape: Sequence[int]) -> list[int]:
    """The strides of a contiguous tensor."""
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    return strides


def _is_placed(spec: Any, placements: Placements) -> bool:
    # Two mesh dimensions that shard one dimension could do so in either order.
    in_order = len(placements) == 1 or dtensor.shard_order_of(spec) == dtensor.default_shard_order(placements)
    return bool(spec.placements == placements and in_order)
