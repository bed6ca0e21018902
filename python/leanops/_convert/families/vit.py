"""ViT: pre-norm, with one dropout in the layer that serves both of its branches."""

from typing import Any

from torch import Tensor
from transformers.models.vit import modeling_vit as stock

from leanops._convert import plain, steps
from leanops._convert.fingerprint import if_known
from leanops._convert.fused import Fused
from leanops._convert.huggingface import Attention, attention_rule, heads_of
from leanops._convert.steps import Branch, Sublayer


class ViTAttention(Attention, stock.ViTAttention):
    _parts = "q_proj k_proj v_proj o_proj"
    _readers = "q_proj k_proj v_proj"

    def _rate(self) -> float:
        return float(self.attention_dropout)

    def _sdpa_branch(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Branch:
        heads = heads_of(hidden_states, self.head_dim, self.q_proj, self.k_proj, self.v_proj)
        return steps.linear(self.o_proj, self._context(heads, attention_mask, **kwargs))


class ViTMLP(Sublayer, stock.ViTMLP):
    _fuses = "bias + activation"
    _parts = "fc1 activation_fn fc2"

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_patched():
            return super().forward(hidden_states)
        return steps.add(self._branch(hidden_states))

    def _branch(self, x: Tensor) -> Branch:
        return steps.linear(self.fc2, steps.activate(self.fc1, x, self.activation_fn))

    def _only_multiplies(self) -> bool:
        return plain.is_linear(self.fc1)


class ViTLayer(Fused, stock.ViTLayer):
    _fuses = "bias + dropout + residual + norm"
    _parts = "layernorm_before dropout layernorm_after"

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        if self._is_patched():
            return super().forward(hidden_states, attention_mask, **kwargs)
        normed, total = steps.pre_norm(hidden_states, self.layernorm_before, self.attention)
        x, bias, _ = steps.branch_of(self.attention, normed, attention_mask, **kwargs)
        normed, total = steps.add_norm(Branch(x, bias, self.dropout), total, self.layernorm_after, self.mlp)
        x, bias, _ = steps.branch_of(self.mlp, normed)
        return steps.add(Branch(x, bias, self.dropout), total)


RULES = {
    stock.ViTAttention: attention_rule(ViTAttention),
    stock.ViTMLP: if_known(ViTMLP),
    stock.ViTLayer: if_known(ViTLayer),
}
