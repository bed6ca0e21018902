"""T5: pre-norm by RMS, no biases, and a learned bias on the attention scores."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import create_position_bias_mask
from transformers.models.t5 import modeling_t5 as stock

from leanops._convert import epilogues, plain, steps
from leanops._convert.fingerprint import if_known
from leanops._convert.fused import Fused
from leanops._convert.huggingface import Attention, attention_rule, cache_keyword, heads_of
from leanops._convert.steps import Branch, Sublayer
from leanops._patches import originals

CACHE = cache_keyword(stock.T5Block)
LAYERS = (stock.T5LayerSelfAttention, stock.T5LayerCrossAttention, stock.T5LayerFF)
plain.REPLACED |= {cls: originals(cls, "forward") for cls in LAYERS}


class T5LayerNorm(Fused, stock.T5LayerNorm):
    _fuses = "norm"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        norm = epilogues.Norm("rms", self.weight, None, self.variance_epsilon, False)
        return epilogues.add_norm(hidden_states, None, epilogues.no_drop(), None, norm)[0]


plain.NORMS[T5LayerNorm] = ("rms", "variance_epsilon")


class T5Attention(Attention, stock.T5Attention):
    _parts = _readers = "q k v"

    def _rate(self) -> float:
        return float(self.dropout)

    def _sdpa_forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor, None]:
        seen = 0 if past_key_values is None else past_key_values.get_seq_length(self.layer_idx)
        if isinstance(seen, Tensor):
            seen = seen.clone()  # A static cache counts in place.
        width = self.key_value_proj_dim
        if key_value_states is None:
            heads = self._remember(past_key_values, heads_of(hidden_states, width, self.q, self.k, self.v))
        else:
            query = heads_of(hidden_states, width, self.q)
            heads = [*query, *self._recall(past_key_values, lambda: heads_of(key_value_states, width, self.k, self.v))]
        if position_bias is None:
            position_bias = self._position_bias(heads[0], heads[1].size(2), seen)
        return self.o(self._context(heads, mask, position_bias, **kwargs)), position_bias, None

    def _position_bias(self, query: Tensor, keys: int, seen: Tensor | int) -> Tensor:
        if self.has_relative_attention_bias:
            bias: Tensor = self.compute_bias(query.size(2), keys, device=query.device, past_seen_tokens=seen)
            return bias.contiguous()  # The GPU's fused attention takes no other layout.
        zeros = query.new_zeros(1, self.n_heads, query.size(2), keys)
        return zeros.requires_grad_() if self.gradient_checkpointing and self.training else zeros


class _FeedForward(Sublayer):
    def _output(self, x: Tensor) -> Tensor:
        # In a float16 model `wo` is float32. Autocast would only undo the cast.
        weight = self.wo.weight
        under_autocast = epilogues.autocast_dtype(x) is not None and plain.is_linear(self.wo)
        if isinstance(weight, Tensor) and weight.dtype != torch.int8 and not under_autocast:
            x = x.to(weight.dtype)
        output: Tensor = self.wo(x)
        return output


class T5DenseActDense(_FeedForward, stock.T5DenseActDense):
    _fuses = "activation + dropout"
    _parts = "wi act dropout"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        return self._output(steps.activate(self.wi, hidden_states, self.act, self.dropout))

    def _only_multiplies(self) -> bool:
        return plain.is_linear(self.wi)


class T5DenseGatedActDense(_FeedForward, stock.T5DenseGatedActDense):
    _fuses = "activation"
    _parts = "wi_0 act"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        gate = steps.activate(self.wi_0, hidden_states, self.act)
        return self._output(self.dropout(gate * self.wi_1(hidden_states)))

    def _only_multiplies(self) -> bool:
        return plain.is_linear(self.wi_0) and plain.is_linear(self.wi_1)


class T5Block(Fused, stock.T5Block):
    """Does the work of its two or three layers, so that each residual shares a pass with the next layer's norm."""

    _fuses = "dropout + residual + norm"

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        encoder_decoder_position_bias: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        layers = list(self.layer)
        kwargs.setdefault(CACHE, past_key_values)
        # The stock block clamps float16 between its layers.
        if hidden_states.dtype == torch.float16 or self._is_patched() or not all(_is_plain(layer) for layer in layers):
            encoder = (encoder_hidden_states, encoder_attention_mask, encoder_decoder_position_bias)
            return super().forward(hidden_states, attention_mask, position_bias, *encoder, **kwargs)

        first, last = layers[0], layers[-1]
        normed, total = steps.pre_norm(hidden_states, first.layer_norm, first.SelfAttention)
        x, position_bias, _ = first.SelfAttention(normed, mask=attention_mask, position_bias=position_bias, **kwargs)
        branch, cross_bias = Branch(x, None, first.dropout), None
        if self.is_decoder and encoder_hidden_states is not None:
            cross = layers[1]
            normed, total = steps.add_norm(branch, total, cross.layer_norm, cross.EncDecAttention)
            x, cross_bias, _ = cross.EncDecAttention(
                normed,
                mask=encoder_attention_mask,
                key_value_states=encoder_hidden_states,
                position_bias=encoder_decoder_position_bias,
                **kwargs,
            )
            branch = Branch(x, None, cross.dropout)
        normed, total = steps.add_norm(branch, total, last.layer_norm, last.DenseReluDense)
        return steps.add(Branch(last.DenseReluDense(normed), None, last.dropout), total), position_bias, cross_bias

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        for index, layer in enumerate(self.layer):
            if not _is_plain(layer):
                yield f"layer.{index}", str(plain.obstacle(layer))
                continue
            for name in ("layer_norm", "dropout"):
                if reason := plain.obstacle(getattr(layer, name)):
                    yield f"layer.{index}.{name}", reason


def _is_plain(layer: torch.nn.Module) -> bool:
    return type(layer) in LAYERS and plain.is_unhooked(layer)


RULES = {
    stock.T5LayerNorm: if_known(T5LayerNorm),
    stock.T5Attention: attention_rule(T5Attention, create_position_bias_mask),
    stock.T5DenseActDense: if_known(T5DenseActDense),
    stock.T5DenseGatedActDense: if_known(T5DenseGatedActDense),
    stock.T5Block: if_known(T5Block, *LAYERS),
}
