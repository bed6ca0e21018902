"""Seeded random batches: at one length, or at lengths that vary as in a real data set."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models.networks import CAUSAL, CLASSIFIER, IMAGE_CLASSIFIER, LAYERS, MASKED, SEQ2SEQ

Batch = dict[str, Tensor]

IGNORED = -100
PROMPT_SHARE = 0.4
MASKED_SHARE = 0.15
SOURCE_TOKENS_A_TARGET_TOKEN = 4
SPECIAL_TOKENS = 5


@dataclass(frozen=True)
class Lengths:
    """A log-normal distribution with this mean and standard deviation, cut off at `most`."""

    mean: float
    sd: float
    most: int

    def draw(self, batches: int, size: int) -> Tensor:
        """Evenly spaced quantiles in a seeded order, so that even a few batches have the distribution's statistics."""
        order = torch.randperm(batches * size, generator=torch.Generator().manual_seed(self.most))
        normal: Tensor = torch.special.ndtri((order.double() + 0.5) / len(order))
        variance = math.log1p((self.sd / self.mean) ** 2)
        lengths = self.mean * (math.sqrt(variance) * normal - variance / 2).exp()
        return lengths.round().clamp(2, self.most).long().view(batches, size)


def ragged_batch(head: str, config: Any, lengths: Tensor) -> Batch:
    """Texts of these lengths, padded to the longest, rounded up to 8. A language model's prompts have no labels."""
    positions = torch.arange(8 * math.ceil(int(lengths.max()) / 8))
    mask = positions < lengths[:, None]
    batch = _texts(head, config, mask, torch.Generator().manual_seed(int(lengths.sum())))
    if head == CAUSAL:
        batch["labels"] = batch["labels"].masked_fill(~mask | (positions < PROMPT_SHARE * lengths[:, None]), IGNORED)
    return batch


def even_batch(head: str, config: Any, size: int, length: int, *, padded: bool) -> Batch:
    """Texts of one length, or with the padding of `padding_mask`. For images, the length is their side."""
    random = torch.Generator().manual_seed(length)
    if head == LAYERS:
        x, labels = torch.randn(2, size, length, config.hidden_size, generator=random)
        return {"x": x, "labels": labels}
    if head == IMAGE_CLASSIFIER:
        images = torch.randn(size, config.num_channels, length, length, generator=random)
        return {"pixel_values": images, "labels": torch.randint(config.num_labels, (size,), generator=random)}
    return _texts(head, config, padding_mask(size, length) if padded else torch.ones(size, length).bool(), random)


def padding_mask(size: int, length: int) -> Tensor:
    """True at the tokens of sequences from half of `length` to all of it, the first being whole. Always the same."""
    lengths = torch.randint(length // 2, length + 1, (size, 1), generator=torch.Generator().manual_seed(0))
    lengths[0] = length
    return torch.arange(length) < lengths


def bucket(length: int) -> int:
    """Rounds up to one of eight sizes between two powers of two, so that few CUDA graphs serve with little waste."""
    step = max(8, 1 << max(length.bit_length() - 4, 0))
    return step * math.ceil(length / step)


def bucketed(batch: Batch) -> Batch:
    """The same texts, padded to their length's bucket."""
    length = batch["input_ids"].size(1)
    return {
        name: F.pad(x, (0, bucket(length) - length), value=IGNORED * (name == "labels")) if x.dim() == 2 else x
        for name, x in batch.items()
    }


def _texts(head: str, config: Any, mask: Tensor, random: torch.Generator) -> Batch:
    classes = torch.randint(config.num_labels, (len(mask),), generator=random)
    tokens = torch.randint(SPECIAL_TOKENS, config.vocab_size, mask.shape, generator=random)
    targets = tokens[:, : mask.size(1) // SOURCE_TOKENS_A_TARGET_TOKEN].contiguous()
    is_masked = mask & (torch.rand(mask.shape, generator=random) < MASKED_SHARE)
    labels = {CLASSIFIER: classes, CAUSAL: tokens, SEQ2SEQ: targets, MASKED: tokens.where(is_masked, IGNORED)}
    batch = {"input_ids": tokens.masked_fill(~mask, config.pad_token_id or 0), "attention_mask": mask.long()}
    return batch | ({"labels": labels[head]} if head in labels else {})
