"""DistilBERT: post-norm, with the residuals and norms in the block."""

from typing import Any

from torch import Tensor
from transformers.models.distilbert import modeling_distilbert as stock

from leanops._convert import steps
from leanops._convert.fingerprint import if_known
from leanops._convert.fused import Fused
from leanops._convert.huggingface import Attention, attention_rule, heads_of, rate_of
from leanops._convert.steps import Branch, Sublayer


class DistilBertSelfAttention(Attention, stock.DistilBertSelfAttention):
    _parts = "q_lin k_lin v_lin out_lin"

    def _rate(self) -> float:
        return rate_of(self.dropout)

    def _sdpa_branch(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Branch:
        heads = heads_of(hidden_states, self.attention_head_size, self.q_lin, self.k_lin, self.v_lin)
        return steps.linear(self.out_lin, self._context(heads, attention_mask, **kwargs))


class FFN(Sublayer, stock.FFN):
    _fuses = "bias + activation"
    _parts = "lin1 activation lin2 dropout"

    def ff_chunk(self, input: Tensor) -> Tensor:
        return super().ff_chunk(input) if self._is_patched() else steps.add(self._chunk_branch(input))

    def _branch(self, x: Tensor) -> Branch:
        is_whole = self.chunk_size_feed_forward <= 0 and not self._is_patched()
        return self._chunk_branch(x) if is_whole else Branch(self.forward(x))

    def _chunk_branch(self, x: Tensor) -> Branch:
        return steps.linear(self.lin2, steps.activate(self.lin1, x, self.activation), self.dropout)


class TransformerBlock(Fused, stock.TransformerBlock):
    _fuses = "bias + dropout + residual + norm"
    _parts = "sa_layer_norm output_layer_norm"

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        if self._is_patched():
            return super().forward(hidden_states, attention_mask, **kwargs)
        attended = steps.branch_of(self.attention, hidden_states, attention_mask=attention_mask, **kwargs)
        x, _ = steps.add_norm(attended, hidden_states, self.sa_layer_norm)
        return steps.add_norm(steps.branch_of(self.ffn, x), x, self.output_layer_norm)[0]


RULES = {
    stock.DistilBertSelfAttention: attention_rule(DistilBertSelfAttention),
    stock.FFN: if_known(FFN),
    stock.TransformerBlock: if_known(TransformerBlock),
}
