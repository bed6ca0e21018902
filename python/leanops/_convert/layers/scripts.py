"""The `forward` of a scripted transformer layer. TorchScript cannot pass a module on, so each part is named here."""

# TorchScript gives `self` its type.
# mypy: disable-error-code="no-untyped-def, no-any-return"

import torch
from torch import Tensor

from leanops._convert.layers import decomposed
from leanops._convert.layers.decomposed import AttentionCall, Sublayer


def _affine(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight, bias


def encode(
    self,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """`nn.TransformerEncoderLayer.forward`. Inference takes torch's own fused path."""
    own = self.self_attn
    batch_first = bool(own.batch_first)
    if src.is_nested or (batch_first and not (self.training or torch.is_grad_enabled())):
        return self.stock_forward(src, src_mask, src_key_padding_mask, is_causal)
    sublayers = [
        Sublayer(
            _affine(own.in_proj_weight, own.in_proj_bias),
            _affine(own.out_proj.weight, own.out_proj.bias),
            _affine(self.norm1.weight, self.norm1.bias),
            self.norm1.eps,
            own._drop(),
            self.dropout1._drop(),
        ),
        Sublayer(
            _affine(self.linear1.weight, self.linear1.bias),
            _affine(self.linear2.weight, self.linear2.bias),
            _affine(self.norm2.weight, self.norm2.bias),
            self.norm2.eps,
            self.dropout._drop(),
            self.dropout2._drop(),
        ),
    ]
    calls = [AttentionCall(own.num_heads, src_mask, src_key_padding_mask, is_causal)]
    x = decomposed.normalise(src, sublayers[0]) if self.norm_first else src
    return decomposed.run(x, src, None, sublayers, calls, self._activation, batch_first, bool(self.norm_first))


def decode(
    self,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> Tensor:
    """`nn.TransformerDecoderLayer.forward`."""
    if tgt.is_nested:
        paddings = tgt_key_padding_mask, memory_key_padding_mask
        return self.stock_forward(tgt, memory, tgt_mask, memory_mask, *paddings, tgt_is_causal, memory_is_causal)
    own = self.self_attn
    cross = self.multihead_attn
    batch_first = bool(own.batch_first)
    sublayers = [
        Sublayer(
            _affine(own.in_proj_weight, own.in_proj_bias),
            _affine(own.out_proj.weight, own.out_proj.bias),
            _affine(self.norm1.weight, self.norm1.bias),
            self.norm1.eps,
            own._drop(),
            self.dropout1._drop(),
        ),
        Sublayer(
            _affine(cross.in_proj_weight, cross.in_proj_bias),
            _affine(cross.out_proj.weight, cross.out_proj.bias),
            _affine(self.norm2.weight, self.norm2.bias),
            self.norm2.eps,
            cross._drop(),
            self.dropout2._drop(),
        ),
        Sublayer(
            _affine(self.linear1.weight, self.linear1.bias),
            _affine(self.linear2.weight, self.linear2.bias),
            _affine(self.norm3.weight, self.norm3.bias),
            self.norm3.eps,
            self.dropout._drop(),
            self.dropout3._drop(),
        ),
    ]
    calls = [
        AttentionCall(own.num_heads, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
        AttentionCall(cross.num_heads, memory_mask, memory_key_padding_mask, memory_is_causal),
    ]
    x = decomposed.normalise(tgt, sublayers[0]) if self.norm_first else tgt
    return decomposed.run(x, tgt, memory, sublayers, calls, self._activation, batch_first, bool(self.norm_first))
