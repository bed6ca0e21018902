"""`torch.nn.TransformerEncoderLayer` and `TransformerDecoderLayer`, pre- and post-norm.

TorchScript compiles them, and cannot pass a module to a function. So they fuse either all of their parts or none. An
eager call is one call to C++. The methods here spell that out in public ops, for scripts and graphs, and draw the same
masks.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from leanops._convert.layers import plain, whole_layer
from leanops._convert.layers.attention import MultiheadAttention, if_torchs_own, stock_forward
from leanops._convert.layers.epilogues import Drop, Norm, add_norm, no_drop, normalise, project
from leanops._convert.layers.fused import Fused
from leanops._convert.layers.whole_layer import Attending


class _Layer(Fused):
    __constants__ = ["norm_first", "_scripted_activation"]  # noqa: RUF012
    _fuses = "each product with its bias, activation, dropout, residual and norm"

    def __prepare_scriptable__(self) -> "_Layer":
        """A script cannot gain hooks or adapters later, so it is checked once."""
        self._scripted_activation = self._checked_activation()
        return self

    def _activation(self) -> str:
        """The activation's name if every part is plain, else nothing."""
        if not torch.jit.is_scripting():
            return self._checked_activation()
        return self._scripted_activation

    def _checked_activation(self) -> str:
        for name, child in self._modules.items():
            if name in PLAIN and not PLAIN[name](child):
                return ""
        return "" if self._is_patched() else plain.activation_name(self.activation) or ""

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        for name in (*PLAIN, "activation"):
            part = getattr(self, name, None)
            if part is not None and not _is_attention(part) and (reason := plain.obstacle(part)):
                yield "forward", f"of {name}: {reason}"

    def _join(
        self, x: Tensor, bias: Tensor | None, drop: Drop, residual: Tensor, own: Norm, following: Norm
    ) -> tuple[Tensor, Tensor]:
        """Ends a sublayer whose norm is `own`. Returns the next one's input and residual."""
        normed, total = add_norm(x, bias, drop, residual, following if self.norm_first else own)
        return normed, total if self.norm_first else normed

    def _start(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The first sublayer's input and residual."""
        return normalise(x, norm) if self.norm_first else x, x

    def _finish(self, x: Tensor, drop: Drop, residual: Tensor, norm: Norm) -> Tensor:
        """The feed-forward's last product, and what follows it. `drop` is for a tensor of the residual's shape."""
        if self.norm_first:
            return project(x, self.linear2.weight, self.linear2.bias, drop, residual)
        return add_norm(
            project(x, self.linear2.weight, None, no_drop(), None), self.linear2.bias, drop, residual, norm
        )[0]

    def _attend_to_self(
        self, x: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """The first sublayer, which encoder and decoder share."""
        x, residual = self._start(x, self._norm1())
        x = self.self_attn._unbiased(x, x, mask, padding, causal)
        drop = Drop(self.dropout1.p, self.dropout1.training, self.dropout1._key(x), self.dropout1._window(x))
        return self._join(x, self.self_attn.out_proj.bias, drop, residual, self._norm1(), self._norm2())

    def _feed_forward(self, x: Tensor, activation: str) -> Tensor:
        drop = Drop(self.dropout.p, self.dropout.training, self.dropout._key(x), self.dropout._window(x))
        return project(
            x, self.linear1.weight, self.linear1.bias, _widened(drop, x, self.linear1.weight), None, activation
        )

    def _drop2(self, x: Tensor) -> Drop:
        return Drop(self.dropout2.p, self.dropout2.training, self.dropout2._key(x), self.dropout2._window(x))

    def _norm1(self) -> Norm:
        return Norm(self.norm1.weight, self.norm1.bias, self.norm1.eps, self.norm_first)

    def _norm2(self) -> Norm:
        return Norm(self.norm2.weight, self.norm2.bias, self.norm2.eps, self.norm_first)


class TransformerEncoderLayer(_Layer, nn.TransformerEncoderLayer):
    _stock_forward = stock_forward(nn.TransformerEncoderLayer)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        # For inference torch has a fused path of its own, which skips padding.
        infers = self.self_attn.batch_first and not (self.training or torch.is_grad_enabled() or torch.jit.is_tracing())
        activation = "" if infers or src.is_nested else self._activation()
        if activation == "":
            output: Tensor = self._stock_forward(src, src_mask, src_key_padding_mask, is_causal)
            return output
        if not torch.jit.is_scripting():
            attending = [Attending("self_attn", src_mask, src_key_padding_mask, is_causal)]
            whole = whole_layer.run(self, src, None, attending, activation)
            if whole is not None:
                return whole
        x, residual = self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal)
        x = self._feed_forward(x, activation)
        return self._finish(x, self._drop2(residual), residual, self._norm2())


class TransformerDecoderLayer(_Layer, nn.TransformerDecoderLayer):
    _stock_forward = stock_forward(nn.TransformerDecoderLayer)

    if TYPE_CHECKING:
        multihead_attn: Any
        dropout3: Any

    def forward(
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
        activation = "" if tgt.is_nested else self._activation()
        if activation == "":
            output: Tensor = self._stock_forward(
                tgt,
                memory,
                tgt_mask,
                memory_mask,
                tgt_key_padding_mask,
                memory_key_padding_mask,
                tgt_is_causal,
                memory_is_causal,
            )
            return output
        if not torch.jit.is_scripting():
            attending = [
                Attending("self_attn", tgt_mask, tgt_key_padding_mask, tgt_is_causal),
                Attending("multihead_attn", memory_mask, memory_key_padding_mask, memory_is_causal),
            ]
            whole = whole_layer.run(self, tgt, memory, attending, activation)
            if whole is not None:
                return whole
        norm3 = Norm(self.norm3.weight, self.norm3.bias, self.norm3.eps, self.norm_first)
        x, residual = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self.multihead_attn._unbiased(x, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x, residual = self._join(x, self.multihead_attn.out_proj.bias, self._drop2(x), residual, self._norm2(), norm3)
        x = self._feed_forward(x, activation)
        drop = Drop(
            self.dropout3.p, self.dropout3.training, self.dropout3._key(residual), self.dropout3._window(residual)
        )
        return self._finish(x, drop, residual, norm3)


def _widened(drop: Drop, x: Tensor, weight: Tensor) -> Drop:
    """From the window of x to that of its product with the weight."""
    size, offset = drop.window
    if size is not None and offset is not None:
        size[-1] = size[-1] // x.size(-1) * weight.size(0)
        offset[-1] = offset[-1] // x.size(-1) * weight.size(0)
    return drop


def _is_attention(module: Any) -> bool:
    return type(module) is MultiheadAttention and plain.is_unhooked(module)


PLAIN = {
    **dict.fromkeys(("self_attn", "multihead_attn"), _is_attention),
    **dict.fromkeys(("linear1", "linear2"), plain.is_linear),
    **dict.fromkeys(("norm1", "norm2", "norm3"), plain.is_norm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2", "dropout3"), plain.is_dropout),
}
RULES = {
    nn.TransformerEncoderLayer: if_torchs_own(TransformerEncoderLayer),
    nn.TransformerDecoderLayer: if_torchs_own(TransformerDecoderLayer),
}
