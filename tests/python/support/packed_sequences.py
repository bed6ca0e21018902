"""Batches of packed sequences, and attention on each sequence alone in stock PyTorch."""

import itertools
from dataclasses import dataclass

import torch

from agreement import COMPUTE_ULPS, assert_rows_round_from, is_flash_attention
from leanops._plans import Sequences
from op_table import KEY, reference_mask


@dataclass(frozen=True)
class Side:
    """The queries of a batch, or its keys."""

    lengths: tuple[int, ...]
    padded_length: int
    starts: tuple[int, ...] | None = None

    @property
    def tokens(self):
        return sum(self.lengths)

    def offsets(self, device):
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)

    def positions(self):
        """A slice of the padded length for each sequence."""
        starts = self.starts or [0] * len(self.lengths)
        return [slice(start, start + length) for start, length in zip(starts, self.lengths, strict=True)]

    def is_real(self, device):
        """[sequences, padded length]."""
        places = torch.arange(self.padded_length, device=device)
        return torch.stack([(places >= each.start) & (places < each.stop) for each in self.positions()])

    def packed(self, padded):
        """From [sequences, heads, length, E] to [1, heads, tokens, E]."""
        return padded.transpose(1, 2)[self.is_real(padded.device)].transpose(0, 1)[None]


def sequences_of(queries, keys, device):
    starts = [side.starts and torch.tensor(side.starts, dtype=torch.int32, device=device) for side in (queries, keys)]
    return Sequences(queries.offsets(device), keys.offsets(device), *starts, queries.padded_length, keys.padded_length)


def attend_to_each(
    queries, keys, query, key, value, bias=None, *, seen=None, fill=None, band=None, p=0.0, stored=None, **window
):
    """Operands are [1, heads, tokens, E]. `band` is (left, right), and it and the masks are in padded coordinates.

    `stored` is our output. The flash kernels take the mean of the weights' gradient from it, as it was rounded.
    """
    heads, device = query.size(1), query.device
    shape = len(queries.lengths), heads, queries.padded_length, keys.padded_length
    key, value = (each.repeat_interleave(heads // each.size(1), 1) for each in (key, value))
    kept = reference_mask(shape, p, torch.tensor(KEY), **window).to(device) if p else None
    ahead = torch.arange(shape[3], device=device) - torch.arange(shape[2], device=device)[:, None]
    parts = query[0].split(queries.lengths, 1), key[0].split(keys.lengths, 1), value[0].split(keys.lengths, 1)
    is_flash, outputs = stored is not None and is_flash_attention(stored, stored), []
    for b, (q, k, v, rows, columns) in enumerate(zip(*parts, queries.positions(), keys.positions(), strict=True)):
        own = b, slice(None), rows, columns
        scores = q @ k.mT * q.size(-1) ** -0.5
        if bias is not None:
            scores = scores + bias.expand(shape)[own]
        if seen is not None:
            scores = scores.where(seen.expand(shape)[own], -torch.inf if fill is None else fill)
        if band is not None:
            scores = scores.where(((ahead >= -band[0]) & (ahead <= band[1]))[rows, columns], -torch.inf)
        sees = (scores != -torch.inf).any(-1, keepdim=True)
        scores = scores.where(sees, 0)
        weights = (scores - scores.logsumexp(-1, keepdim=True).detach()).exp() if is_flash else scores.softmax(-1)
        output = (weights if kept is None else weights * kept[own] / (1 - p)) @ v
        if is_flash:
            output = output - (weights.sum(-1, keepdim=True) - 1) * stored[0].detach().split(queries.lengths, 1)[b]
        outputs.append(output * sees)
    return torch.cat(outputs, 1)[None]


def assert_near(actual, expected):
    """Each is an output, and then gradients."""
    dtype = actual[0].dtype
    for position, (result, exact) in enumerate(zip(actual, expected, strict=True)):
        # A query that sees few keys has a small gradient. Flash kernels get it as the difference of two rounded sums.
        terms = max(actual[0].numel() / max(exact.numel(), 1), 4)
        roundings = 6 if dtype.itemsize == 2 else 2 * COMPUTE_ULPS
        assert_rows_round_from(result, exact, f"result {position}", dtype=dtype, roundings=roundings, terms=terms)
