"""The hand-tuned peer: a batch as one row with no padding, and torch's flash kernel on cumulative lengths."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.models.batches import IGNORED, Batch, bucket
from benchmarks.models.networks import CAUSAL, ENCODER


def flattened(batch: Batch, *, in_buckets: bool) -> Batch:
    """The real tokens in one row. For CUDA graphs, a fixed number of filler texts bring their count to a bucket's."""
    mask = batch["attention_mask"].bool()
    real, fillers = int(mask.sum()), (len(mask) // 8 + 1) * in_buckets
    extra = bucket(real + fillers) - real if in_buckets else 0
    # With that many fillers, none is longer than a text may be.
    lengths = mask.sum(1).tolist() + [(extra + index) // fillers for index in range(fillers)]
    flat = {
        "input_ids": F.pad(batch["input_ids"][mask], (0, extra))[None],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "offsets": torch.tensor([0, *lengths]).cumsum(0).int(),
    }
    if (labels := batch.get("labels")) is not None:
        flat["labels"] = labels if labels.dim() == 1 else F.pad(labels[mask], (0, extra), value=IGNORED)[None]
    return flat


class Unpadded(nn.Module):
    """Computes from a `flattened` batch of `texts` texts what the model computes from the padded one."""

    def __init__(self, model: Any, head: str, texts: int, longest: int) -> None:
        from transformers import AttentionInterface

        super().__init__()
        self.model, self.head, self.texts, self.longest = (
            model.encoder if head == ENCODER else model,
            head,
            texts,
            longest,
        )
        AttentionInterface.register("varlen", _varlen_attention)
        self.model.set_attn_implementation("varlen")

    def forward(self, input_ids: Tensor, position_ids: Tensor, offsets: Tensor, labels: Tensor | None = None) -> Any:
        """The loss, or an encoder's embeddings."""
        model = self.model
        inputs = {
            "input_ids": input_ids,
            "position_ids": position_ids,
            "cu_seq_lens_q": offsets,
            "max_length_q": self.longest,
        }
        if self.head == CAUSAL:
            # A text's first token has no label, so no text predicts the next one.
            return {"loss": model(**inputs, labels=labels).loss}
        hidden = model.base_model(**inputs)[0][0]
        if self.head == ENCODER:
            owners = (position_ids[0] == 0).cumsum(0) - 1
            sums = hidden.new_zeros(len(offsets) - 1, hidden.size(1)).index_add(0, owners, hidden)
            return (sums / offsets.diff()[:, None])[: self.texts]
        first = hidden.index_select(0, offsets[: self.texts])
        bert = model.config.model_type == "bert"
        pooled = model.dropout(model.bert.pooler(first[:, None])) if bert else model.drop(model.head(first))
        assert labels is not None
        return {"loss": F.cross_entropy(model.classifier(pooled), labels)}


def _varlen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, dropout: float, scaling: float, **extras: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, E], and returns [1, tokens, heads, E]. torch's public `varlen_attn` has no dropout."""
    offsets, longest, window = extras["cu_seq_lens_q"], extras["max_length_q"], extras.get("sliding_window")
    if query.device.type == "cpu":  # There is no such kernel here. A dense mask lets the rest be checked.
        positions = torch.arange(query.size(2))
        owners, ahead = (positions[:, None] >= offsets).sum(1), positions - positions[:, None]
        mask = (
            (owners[:, None] == owners)
            & (ahead.abs() < (window or longest))
            & (ahead <= 0 if module.is_causal else True)
        )
        output = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None
    operands = [x[0].transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value)]
    reach = {"window_size_left": window - 1, "window_size_right": window - 1} if window else {}
    output = torch.ops.aten._flash_attention_forward(
        *operands, offsets, offsets, longest, longest, dropout, module.is_causal, False, scale=scaling, **reach
    )[0]
    return output[None], None
