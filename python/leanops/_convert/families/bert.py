"""BERT: post-norm, with each bias, dropout, residual and norm in one module."""

from typing import Any

from torch import Tensor
from transformers.models.bert import modeling_bert as stock

from leanops._convert import steps
from leanops._convert.fingerprint import if_known
from leanops._convert.fused import Fused
from leanops._convert.huggingface import Attention, attention_rule, cache_keyword, heads_of, rate_of
from leanops._convert.rules import Rule
from leanops._convert.steps import Branch

CACHE = cache_keyword(stock.BertLayer)


class _Attention(Attention):
    _parts = "query key value"

    def _rate(self) -> float:
        return rate_of(self.dropout)


class SelfAttention(_Attention):
    def _sdpa_branch(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, past_key_values: Any = None, **kwargs: Any
    ) -> Branch:
        heads = heads_of(hidden_states, self.attention_head_size, self.query, self.key, self.value)
        return Branch(self._context(self._remember(past_key_values, heads), attention_mask, **kwargs))


class CrossAttention(_Attention):
    def _sdpa_branch(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Branch:
        width = self.attention_head_size
        heads = heads_of(hidden_states, width, self.query)
        heads += self._recall(past_key_values, lambda: heads_of(encoder_hidden_states, width, self.key, self.value))
        return Branch(self._context(heads, attention_mask, **kwargs))


class Intermediate(Fused):
    _fuses = "bias + activation"
    _parts = "dense intermediate_act_fn"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        return steps.activate(self.dense, hidden_states, self.intermediate_act_fn)


class Output(Fused):
    _fuses = "bias + dropout + residual + norm"
    _parts = "dense dropout LayerNorm"

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states, input_tensor)
        return steps.add_norm(steps.linear(self.dense, hidden_states, self.dropout), input_tensor, self.LayerNorm)[0]


class Layer(Fused):
    """The stock layer inspects a signature on every call in case it must chunk, which is a tenth of a small step."""

    _fuses = "the calls to its sublayers"

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        kwargs.setdefault(CACHE, past_key_values)
        if self.chunk_size_feed_forward > 0 or encoder_hidden_states is not None or self._is_patched():
            kwargs |= {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
            return super().forward(hidden_states, attention_mask, **kwargs)
        return self.feed_forward_chunk(self.attention(hidden_states, attention_mask, **kwargs)[0])


def rules_for(*classes: type[Fused]) -> dict[type, Rule]:
    """The rules of a family whose code is a copy of BERT's. Each class is a mixin above, then a stock class."""
    rules: dict[type, Rule] = {}
    for cls in classes:
        mixin, stock_class = cls.__bases__
        rules[stock_class] = attention_rule(cls) if issubclass(mixin, Attention) else if_known(cls)
    return rules


class BertSelfAttention(SelfAttention, stock.BertSelfAttention): ...


class BertCrossAttention(CrossAttention, stock.BertCrossAttention): ...


class BertSelfOutput(Output, stock.BertSelfOutput): ...


class BertIntermediate(Intermediate, stock.BertIntermediate): ...


class BertOutput(Output, stock.BertOutput): ...


class BertLayer(Layer, stock.BertLayer): ...


RULES = rules_for(BertSelfAttention, BertCrossAttention, BertSelfOutput, BertIntermediate, BertOutput, BertLayer)
