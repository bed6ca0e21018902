"""The steps that fused blocks are written in. Each fuses the modules that are plain, and calls those that are not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert import epilogues, plain, projections
from leanops._convert.epilogues import Drop, Norm
from leanops._convert.fused import Fused

NO_DROP = epilogues.no_drop()


class Branch(NamedTuple):
    """A sublayer's output, `dropout(x + bias)`, before that is computed, so that it can join the residual's pass."""

    x: Tensor
    bias: Tensor | None = None
    dropout: nn.Module | None = None


class Sublayer(Fused):
    """An attention or feed-forward module whose parent block can finish its output."""

    def _branch(self, *args: Any, **kwargs: Any) -> Branch:
        """`forward`, but for its last bias and dropout."""
        raise NotImplementedError

    def _only_multiplies(self) -> bool:
        """Whether its input goes to plain linear layers alone."""
        raise NotImplementedError


def branch_of(sublayer: nn.Module, *args: Any, **kwargs: Any) -> Branch:
    """Runs a sublayer, to its end only if a hook must see that or it was not converted."""
    if isinstance(sublayer, Sublayer) and plain.is_unhooked(sublayer):
        return sublayer._branch(*args, **kwargs)
    output = sublayer(*args, **kwargs)
    return Branch(output[0] if isinstance(output, tuple) else output)


def linear(layer: Any, x: Tensor, dropout: nn.Module | None = None) -> Branch:
    """`dropout(layer(x))`, as a branch."""
    if not plain.is_linear(layer):
        return Branch(layer(x), None, dropout)
    product = x.matmul(layer.weight) if plain.LINEARS[type(layer)] else F.linear(x, layer.weight)
    return Branch(product, layer.bias, dropout)


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Each linear layer's output, bias included, perhaps with its leading dimensions flattened."""
    for layer in layers:
        if not plain.is_linear(layer):
            return [layer(x) for layer in layers]
    weights = [layer.weight.t() if plain.LINEARS[type(layer)] else layer.weight for layer in layers]
    return projections.project(x, weights, [layer.bias for layer in layers])


def activate(layer: Any, x: Tensor, activation: Any, dropout: Any = None) -> Tensor:
    """`dropout(activation(layer(x)))`."""
    name = plain.activation_name(activation)
    if name is None or (name == "relu" and not plain.is_linear(layer)):  # Ours could overwrite a hook's tensor.
        return add(Branch(activation(layer(x)), None, dropout))
    x, bias, _ = linear(layer, x)
    if dropout is None or plain.is_dropout(dropout):
        return epilogues.activate(x, bias, name, _drop(dropout, x))
    return add(Branch(epilogues.activate(x, bias, name, NO_DROP), None, dropout))


def add(branch: Branch, residual: Tensor | None = None) -> Tensor:
    """The branch's output, plus the residual if there is one."""
    x, bias, dropout = _with_plain_dropout(branch)
    if bias is None and dropout is None:
        return x if residual is None else x + residual
    return epilogues.add(x, bias, _drop(dropout, x), residual)


def add_norm(
    branch: Branch, residual: Tensor | None, norm: Any, reader: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """`norm(total)` and `total`, for `total = add(branch, residual)`. `reader` alone, if given, will see the former."""
    if not plain.is_norm(norm):
        total = add(branch, residual)
        return norm(total), total
    x, bias, dropout = _with_plain_dropout(branch)
    kind, eps = plain.NORMS[type(norm)]
    narrow = (
        isinstance(reader, Sublayer)
        and epilogues.autocast_dtype(x) is not None
        and plain.is_unhooked(reader)
        and reader._only_multiplies()
    )
    parameters = Norm(kind, norm.weight, norm.bias if kind == "layer" else None, getattr(norm, eps), narrow)
    return epilogues.add_norm(x, bias, _drop(dropout, x), residual, parameters)


def pre_norm(x: Tensor, norm: Any, reader: nn.Module) -> tuple[Tensor, Tensor]:
    """`norm(x)`, and x as the residual to go on with: backward then sums their gradients in the norm's pass."""
    return add_norm(Branch(x), None, norm, reader)


def _with_plain_dropout(branch: Branch) -> Branch:
    if branch.dropout is None or plain.is_dropout(branch.dropout):
        return branch
    return Branch(branch.dropout(add(Branch(branch.x, branch.bias))))


def _drop(dropout: Any, x: Tensor) -> Drop:
    if dropout is None or not dropout.training:
        return NO_DROP
    return Drop(dropout.p, True, dropout._key(x), dropout._window(x))
