"""Every module, as rows that test_modules.py and the stored fixtures cross with each way of using a module.

A new module joins with one row in `MODULES`. The fixtures refer to rows by name, so a released row stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from leanops import nn
from op_table import stock_attention

SHAPE = (4, 6, 10)
WIDTH = SHAPE[-1]


class Caller(torch.nn.Module):
    """Calls a layer. It and its subclasses give every layer one signature: a batch in, a batch out."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class OnCopy(Caller):
    def forward(self, x):
        return self.layer(x.clone())


class WithResidual(Caller):
    def forward(self, x):
        return self.layer(x, x.flip(-1))


class JoinedOutputs(Caller):
    def forward(self, x):
        normed, total = self.layer(x, x.flip(-1))
        return torch.cat([normed.to(total.dtype), total], -1)


class JoinedToInput(Caller):
    def forward(self, x):
        return torch.cat([x, self.layer([x.size(0)])], -1)


class SelfAttending(Caller):
    def forward(self, x):
        return self.layer(x, x.flip(-1), x, is_causal=True)


@dataclass(frozen=True)
class ModuleRow:
    name: str
    layer: Callable
    """Builds the leanops module."""
    reference: Callable
    """(layer, x, drop) to what the caller returns, in stock PyTorch; `drop` applies the mask and its scale."""
    caller: type = Caller
    mask: str | None = "key"
    """Where the mask comes from: "key", "cudnn", or None for a module that drops nothing."""
    mask_shape: tuple[int, ...] = SHAPE
    shard_dims: tuple[int, ...] = (0, 1, -2)
    """The dimensions along which a batch may be split."""

    def build(self, device="cpu"):
        """The layer in its caller, in train mode, with the same distinct parameter values each time."""
        model = self.caller(self.layer())
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.copy_(torch.randn(parameter.shape, generator=generator))
        return model.to(device)


def dropped(layer, x, drop):
    return drop(x)


def joined_to_input(layer, x, drop):
    return torch.cat([x, layer.value.expand(len(x), -1, -1)], -1)


def layer_normed(layer, x, drop):
    total = x.flip(-1) + drop(x + layer.bias)
    return torch.cat([F.layer_norm(total, [WIDTH], layer.norm_weight, layer.norm_bias, 1e-5), total], -1)


def rms_normed(layer, x, drop):
    total = x.flip(-1) + drop(x)
    return torch.cat([F.rms_norm(total, [WIDTH], layer.norm_weight, 0.25), total], -1)


def self_attended(layer, x, drop):
    return stock_attention(x, x.flip(-1), x, is_causal=True, drop=drop)


MODULES = [
    ModuleRow("dropout", lambda: nn.Dropout(0.3), dropped),
    ModuleRow("dropout_inplace", lambda: nn.Dropout(0.3, inplace=True), dropped, OnCopy),
    ModuleRow("dropout_shared_portable", lambda: nn.Dropout(0.3, shared_dims=[1], portable=True), dropped),
    ModuleRow("cudnn_dropout", lambda: nn.CudnnDropout(0.3), dropped, mask="cudnn"),
    ModuleRow("cudnn_dropout_seeded", lambda: nn.CudnnDropout(0.3, seed=7), dropped, mask="cudnn"),
    ModuleRow("bias", lambda: nn.Bias(WIDTH), lambda layer, x, drop: x + layer.bias, mask=None),
    ModuleRow(
        "bias_cublas_channels",
        lambda: nn.Bias(SHAPE[1], dim=1, backend="cublas"),
        lambda layer, x, drop: x + layer.bias[:, None],
        mask=None,
    ),
    ModuleRow("value_frozen", lambda: nn.Value([[0.5, -2]] * SHAPE[1]), joined_to_input, JoinedToInput, mask=None),
    ModuleRow(
        "value_tunable", lambda: nn.Value([[3]] * SHAPE[1], frozen=False), joined_to_input, JoinedToInput, mask=None
    ),
    ModuleRow(
        "bias_dropout_add",
        lambda: nn.BiasDropoutAdd(WIDTH, 0.3),
        lambda layer, x, drop: x.flip(-1) + drop(x + layer.bias),
        WithResidual,
    ),
    ModuleRow(
        "gelu_dropout_portable",
        lambda: nn.BiasDropoutAdd(WIDTH, 0.3, activation="gelu", bias=False, portable=True),
        lambda layer, x, drop: drop(F.gelu(x)),
    ),
    ModuleRow("layer_norm", lambda: nn.BiasDropoutAddNorm(WIDTH, 0.3), layer_normed, JoinedOutputs),
    ModuleRow(
        "rms_norm_portable",
        lambda: nn.BiasDropoutAddNorm(
            WIDTH, 0.3, norm="rms", eps=0.25, bias=False, out_dtype=torch.float32, portable=True
        ),
        rms_normed,
        JoinedOutputs,
    ),
    # Portable, because on a GPU the mask is otherwise torch's own.
    ModuleRow(
        "attention_portable",
        lambda: nn.ScaledDotProductAttention(0.3, portable=True),
        self_attended,
        SelfAttending,
        mask_shape=(*SHAPE[:2], SHAPE[1]),
        shard_dims=(0,),
    ),
]


def batch(device="cpu", rows=SHAPE[0]):
    """The same input each time, drawn without touching the default generators."""
    return torch.randn(rows, *SHAPE[1:], generator=torch.Generator().manual_seed(2)).to(device)
