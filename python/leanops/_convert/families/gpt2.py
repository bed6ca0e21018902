"""GPT-2: pre-norm, with one transposed projection for query, key and value."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.models.gpt2 import modeling_gpt2 as stock
from transformers.pytorch_utils import Conv1D

from leanops._convert import plain, steps
from leanops._convert.fingerprint import if_known
from leanops._convert.fused import Fused
from leanops._convert.huggingface import Attention, attention_rule, cache_keyword, heads_of, rate_of, split_heads
from leanops._convert.steps import Branch, Sublayer
from leanops._patches import originals

plain.LINEARS[Conv1D] = True
plain.REPLACED[Conv1D] = originals(Conv1D, "forward") + originals(F, "linear")  # `steps.project` calls the latter.
CACHE = cache_keyword(stock.GPT2Block)


class GPT2Attention(Attention, stock.GPT2Attention):
    _parts = "c_attn q_attn c_proj resid_dropout"
    _readers = "c_attn q_attn"

    def _rate(self) -> float:
        return rate_of(self.attn_dropout)

    def _sdpa_branch(
        self,
        hidden_states: Tensor,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Branch:
        if encoder_hidden_states is None:
            heads = self._remember(past_key_values, self._packed_heads(hidden_states))
        else:
            query = heads_of(hidden_states, self.head_dim, self.q_attn)
            heads = [*query, *self._recall(past_key_values, lambda: self._packed_heads(encoder_hidden_states))]
            attention_mask = encoder_attention_mask
        return steps.linear(self.c_proj, self._context(heads, attention_mask, **kwargs), self.resid_dropout)

    def _packed_heads(self, x: Tensor) -> list[Tensor]:
        return split_heads(steps.project(x, self.c_attn)[0].split(self.split_size, dim=-1), x, self.head_dim)


class GPT2MLP(Sublayer, stock.GPT2MLP):
    _fuses = "bias + activation"
    _parts = "c_fc act c_proj dropout"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        return steps.add(self._branch(hidden_states))

    def _branch(self, x: Tensor) -> Branch:
        return steps.linear(self.c_proj, steps.activate(self.c_fc, x, self.act), self.dropout)

    def _only_multiplies(self) -> bool:
        return plain.is_linear(self.c_fc)


class GPT2Block(Fused, stock.GPT2Block):
    _fuses = "bias + dropout + residual + norm"
    _parts = "ln_1 ln_cross_attn ln_2"

    def forward(
        self,
        hidden_states: Tensor,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> Any:
        if self._is_patched():
            encoder = {"encoder_hidden_states": encoder_hidden_states, "encoder_attention_mask": encoder_attention_mask}
            cache = kwargs.pop(CACHE, past_key_values)
            return super().forward(hidden_states, cache, attention_mask, **encoder, use_cache=use_cache, **kwargs)
        if encoder_hidden_states is not None and not hasattr(self, "crossattention"):
            raise ValueError("leanops.convert: encoder_hidden_states needs a GPT-2 with config.add_cross_attention")
        shared = {CACHE: kwargs.pop(CACHE, past_key_values), "attention_mask": attention_mask}
        normed, total = steps.pre_norm(hidden_states, self.ln_1, self.attn)
        branch = steps.branch_of(self.attn, normed, **shared, use_cache=use_cache, **kwargs)
        if encoder_hidden_states is not None:
            normed, total = steps.add_norm(branch, total, self.ln_cross_attn, self.crossattention)
            branch = steps.branch_of(
                self.crossattention,
                normed,
                **shared,
                encoder_hidden_states=encoder_hidden_states,
                encoder_attention_mask=encoder_attention_mask,
            )
        normed, total = steps.add_norm(branch, total, self.ln_2, self.mlp)
        return steps.add(steps.branch_of(self.mlp, normed), total)


RULES = {
    stock.GPT2Attention: attention_rule(GPT2Attention),
    stock.GPT2MLP: if_known(GPT2MLP),
    stock.GPT2Block: if_known(GPT2Block),
}
