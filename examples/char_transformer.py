"""A small character-level transformer, built on leanops layers or on stock PyTorch's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import leanops


class LeanLinear(nn.Linear):
    """`nn.Linear` as one autograd node, with autocast's casts inside it."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the product, with the bias if there is one."""
        return leanops.linear(x, self.weight, self.bias)


class LeanNorm(nn.LayerNorm):
    """`nn.LayerNorm` over the last dimension."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns the normed input."""
        return leanops.norm(x, self.weight, self.bias, eps=self.eps)


# `leanops.linear` can drop too. The next two leave that to modules, which `shard_batch` and `portable` can reach.
class LeanExpand(nn.Module):
    """A matrix product, then bias, GELU and dropout in one pass."""

    def __init__(self, inputs: int, outputs: int, p: float) -> None:
        super().__init__()
        self.linear = LeanLinear(inputs, outputs, bias=False)
        self.rest = leanops.nn.BiasDropoutAdd(outputs, p, activation="gelu")

    def forward(self, x: Tensor) -> Tensor:
        """Returns the hidden units."""
        hidden: Tensor = self.rest(self.linear(x))
        return hidden


class LeanJoin(nn.Module):
    """A matrix product, then bias, dropout, residual and the next branch's LayerNorm in one pass."""

    def __init__(self, inputs: int, outputs: int, p: float) -> None:
        super().__init__()
        self.linear = LeanLinear(inputs, outputs, bias=False)
        self.rest = leanops.nn.BiasDropoutAddNorm(outputs, p)

    def forward(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the residual stream, normed and as it is."""
        normed, stream = self.rest(self.linear(x), stream)
        return normed, stream


def stock_expand(inputs: int, outputs: int, p: float) -> nn.Module:
    """`LeanExpand` on stock layers."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.GELU(), nn.Dropout(p))


class StockJoin(nn.Module):
    """`LeanJoin` on stock layers."""

    def __init__(self, inputs: int, outputs: int, p: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(inputs, outputs), nn.Dropout(p))
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the residual stream, normed and as it is."""
        stream = stream + self.branch(x)
        return self.norm(stream), stream


class StockValue(nn.Module):
    """`leanops.nn.Value` as a plain parameter."""

    def __init__(self, data: Tensor) -> None:
        super().__init__()
        self.value = nn.Parameter(data)

    def forward(self) -> Tensor:
        """Returns the parameter."""
        return self.value


class StockAttention(nn.Module):
    """`leanops.nn.ScaledDotProductAttention` on torch's function."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = float(p)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
        """Drops attention weights only in training."""
        return F.scaled_dot_product_attention(query, key, value, None, self.p if self.training else 0.0, is_causal)


class Block(nn.Module):
    """A pre-norm block. Each branch ends with the norm that the next one starts from."""

    def __init__(self, width: int, heads: int, p: float, lean: bool) -> None:
        super().__init__()
        linear, expand, join = (LeanLinear, LeanExpand, LeanJoin) if lean else (nn.Linear, stock_expand, StockJoin)
        self.heads = heads
        self.query_key_value = linear(width, 3 * width, bias=False)
        self.attend = leanops.nn.ScaledDotProductAttention(p) if lean else StockAttention(p)
        self.join_attention = join(width, width, p)
        self.expand = expand(width, 4 * width, p)
        self.join_hidden = join(4 * width, width, p)

    def forward(self, normed: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream, normed and as it is."""
        query, key, value = (
            self.query_key_value(normed).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        )
        attended = self.attend(query, key, value, is_causal=True)
        normed, stream = self.join_attention(attended.transpose(1, 2).flatten(2), stream)
        normed, stream = self.join_hidden(self.expand(normed), stream)
        return normed, stream


class CharTransformer(nn.Module):
    """Predicts each next character. Both builds have the same parameters, in the same order.

    With `portable`, the lean build drops the same elements on every device.
    """

    def __init__(
        self,
        vocabulary: int,
        *,
        lean: bool = True,
        context: int = 64,
        width: int = 96,
        heads: int = 4,
        depth: int = 2,
        p: float = 0.1,
        portable: bool = False,
    ) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.characters.weight, std=0.1)
        positions = 0.1 * torch.randn(context, width)
        self.positions = leanops.nn.Value(positions, frozen=False) if lean else StockValue(positions)
        self.dropout = leanops.nn.Dropout(p) if lean else nn.Dropout(p)
        self.first_norm = LeanNorm(width) if lean else nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, heads, p, lean) for _ in range(depth))
        self.head = LeanLinear(width, vocabulary) if lean else nn.Linear(width, vocabulary)
        for module in self.modules():
            if hasattr(module, "portable"):
                module.portable = portable  # type: ignore[assignment]

    def forward(self, text: Tensor) -> Tensor:
        """Maps character numbers `[batch, length]` to logits `[batch, length, vocabulary]`."""
        stream = self.dropout(self.characters(text) + self.positions()[: text.size(1)])
        normed = self.first_norm(stream)
        for block in self.blocks:
            normed, stream = block(normed, stream)
        logits: Tensor = self.head(normed)
        return logits


def copy_weights(source: CharTransformer, target: CharTransformer) -> None:
    """Gives one build the weights of the other."""
    with torch.no_grad():
        for old, new in zip(target.parameters(), source.parameters(), strict=True):
            old.copy_(new)
