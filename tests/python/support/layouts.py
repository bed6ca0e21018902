"""Ways to lay a tensor out in memory. Whatever lies between its elements is NaN, so a stray read shows."""

import math

import torch


def laid_out(tensor, order=None, *, step=1, padding=(), offset=0):
    """A copy whose dimensions nest in `order`, outermost first.

    The last dimension skips by `step`, the innermost ones are followed by `padding` unused entries each, and the
    first element lies `offset` into its buffer.
    """
    order = range(tensor.dim()) if order is None else order
    strides, extent = [0] * tensor.dim(), 1
    for depth, dim in enumerate(reversed(order)):
        strides[dim] = extent * (step if dim == tensor.dim() - 1 else 1)
        extent = strides[dim] * (tensor.shape[dim] + (padding[depth] if depth < len(padding) else 0))
    buffer = torch.full((offset + extent,), math.nan, dtype=tensor.dtype, device=tensor.device)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor.detach())


def last_two_swapped(tensor):
    dims = list(range(tensor.dim()))
    return dims[:-2] + dims[-2:][::-1]


def channels_last(tensor):
    dims = list(range(tensor.dim()))
    return dims[:1] + dims[2:] + dims[1:2]


DENSE = {
    "offset_by_one": lambda tensor: laid_out(tensor, offset=1),
    "transposed": lambda tensor: laid_out(tensor, last_two_swapped(tensor)),
    "channels_last": lambda tensor: laid_out(tensor, channels_last(tensor)),
    "reversed": lambda tensor: laid_out(tensor, range(tensor.dim())[::-1]),
    "outer_swapped": lambda tensor: laid_out(tensor, [*range(tensor.dim() - 1)[::-1], tensor.dim() - 1]),
}
GAPPED = {
    "aligned_columns": lambda tensor: laid_out(tensor, padding=[16], offset=8),
    "odd_columns": lambda tensor: laid_out(tensor, padding=[3], offset=2),
    "every_second_column": lambda tensor: laid_out(tensor, step=2),
    "channels_last_every_second_column": lambda tensor: laid_out(tensor, channels_last(tensor), step=2),
    "padded_all_round": lambda tensor: laid_out(tensor, padding=[8] + [1] * tensor.dim()),
}
# These repeat some of the values.
OVERLAPPING = {
    "one_sample_repeated": lambda tensor: tensor[:1].expand_as(tensor),
    "one_column_repeated": lambda tensor: tensor[..., :1].expand_as(tensor),
    "one_number_repeated": lambda tensor: tensor.flatten()[0].expand_as(tensor),
}
LAYOUTS = DENSE | GAPPED | OVERLAPPING
