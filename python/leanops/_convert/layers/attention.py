"""`torch.nn.MultiheadAttention`. TorchScript compiles `_forward_in_script` and what it calls."""

# For torch.jit.is_scripting. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert.dropout import multi_head
from leanops._convert.dropout.condition import MASK_SETTINGS, read_settings
from leanops._convert.dropout.functions import is_attention_replaced, is_supported, is_watched
from leanops._convert.dropout.keys import key_for
from leanops._convert.dropout.mode import DropoutMode, call_routed, is_exporting_onnx
from leanops._convert.dropout.multi_head import Drop
from leanops._convert.layers.replacing import LayerReplacement, add_sdpa
from leanops._convert.state import ModuleState, state_of
from leanops._masks import weights_window_of
from leanops._ops.scaled_dot_product_attention import attention_kernel, scaled_dot_product_attention
from leanops._patches import originals
from leanops._plans import AttentionOptions, Dropout, Plan
from leanops._torch.modules import children_of, script_only_method, weight_and_bias


def forward(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Any:
    """In training, the usual form runs our GEMMs and attention. Any other runs the stock code, routed."""
    arguments = (self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
    state = state_of(self)
    if not self.training or state is None or state.sdpa is None:
        return type(self).forward(*arguments)
    is_usual = not need_weights and has_usual_form(self) and not ATTENTION.is_patched(self)
    if not (is_usual and takes(query, [attn_mask, key_padding_mask])):
        if self.dropout == 0:
            return type(self).forward(*arguments)
        return call_routed(DropoutMode(state.sdpa, type(self).__name__), type(self).forward, *arguments)
    batch_first, weight = bool(self.batch_first), self.in_proj_weight
    own_query = as_stock_saves(query, weight, batch_first)
    own_key = own_query if key is query else as_stock_saves(key, weight, batch_first)
    own_value = own_key if value is key else as_stock_saves(value, weight, batch_first)
    masks, sdpa = (attn_mask, key_padding_mask, is_causal), state.sdpa
    q, k, v, mask, is_causal = heads_of(
        [own_query, own_key, own_value], weight, self.in_proj_bias, self.num_heads, batch_first, masks
    )
    drop = drop_of(self)
    if is_watched(sdpa):
        vars(sdpa).update(p=drop.p, training=True)
        context = sdpa(q, k, v, attn_mask=mask, is_causal=is_causal)
    else:
        context = run_sdpa(q, k, v, mask, is_causal, drop)
    context = multi_head.join_heads(context.transpose(1, 2), query, False)
    return _in_layout(multi_head.gemm(context, self.out_proj.weight, self.out_proj.bias, True), batch_first), None


def _forward_in_script(  # type: ignore[no-untyped-def]
    self,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    drop: Drop = self._drop()
    if drop.p == 0 or query.is_nested or not multi_head.is_on_our_device(query):
        outputs: tuple[Tensor, Tensor | None] = self.stock_forward(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )
        return outputs
    separate: list[Tensor | None] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
    context, weights = multi_head.multi_head_attention(
        [query, key, value],
        self.in_proj_weight,
        separate,
        self.in_proj_bias,
        (self.bias_k, self.bias_v, bool(self.add_zero_attn)),
        self.num_heads,
        bool(self.batch_first),
        (attn_mask, key_padding_mask, is_causal),
        drop,
        need_weights,
        average_attn_weights,
    )
    return _in_layout(F.linear(context, self.out_proj.weight, self.out_proj.bias), bool(self.batch_first)), weights


def _in_layout(output: Tensor, batch_first: bool) -> Tensor:
    """Torch's batch-first output is a view of one with the batch second."""
    return output.transpose(0, 1) if batch_first and output.dim() == 3 else output


def has_usual_form(module: Any) -> bool:
    """One weight for query, key and value, which is not parametrised, and no extra keys."""
    if "parametrizations" in children_of(module) or isinstance(module.dropout, Tensor):
        return False
    return (
        weight_and_bias(module, "in_proj_weight", "in_proj_bias")[0] is not None
        and module.bias_k is None
        and not module.add_zero_attn
    )


def takes(x: Any, masks: list[Tensor | None]) -> bool:
    """Whether our ops can stand in for torch's on this input, without rounding a mask that torch would not."""
    if not isinstance(x, Tensor) or x.is_nested or not is_supported(x) or is_exporting_onnx():
        return False
    for mask in masks:
        if mask is not None and mask.dtype != x.dtype and mask.is_floating_point():
            return not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return True


def as_stock_saves(x: Tensor, weight: Tensor, batch_first: bool) -> Tensor:
    """x, or a copy where torch's projection saves a copy and ours would save x, which the caller may then edit."""
    if x.dim() != 3 or not (weight.requires_grad and torch.is_grad_enabled()):
        return x
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return x
    if (x.transpose(0, 1) if batch_first else x).is_contiguous() or not x.is_contiguous() or x.is_meta:
        return x
    is_cast = x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)
    return x if is_cast else x.clone()


def heads_of(
    inputs: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    heads: int,
    batch_first: bool,
    masks: tuple[Tensor | None, Tensor | None, bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    """Projects query, key and value by our GEMM, and returns what attention takes."""
    separate: list[Tensor | None] = []
    projections = multi_head.projected(inputs, weight, separate, bias, True)
    return multi_head.operands(inputs, projections, heads, batch_first, masks, False)


def run_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, drop: Drop) -> Tensor:
    """Attention on `[batch, heads, length, width]`. Without dropout it is torch's, unless the flash kernel runs."""
    key = key_for(q, drop.p, drop.portable)
    size, offset = weights_window_of(q, k, v, drop.shard_index, drop.shard_count)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
        if _runs_flash_kernel(q, v):
            plan = Plan()
            options = AttentionOptions(mask, None, Dropout(drop.p, key, size, offset), is_causal)
            return plan.run(plan.attention(q, k, v, options))[0]
    if drop.p == 0:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
    return scaled_dot_product_attention(
        q, k, v, mask, drop.p, is_causal, dropout_key=key, global_size=size, global_offset=offset
    )


def _runs_flash_kernel(q: Tensor, v: Tensor) -> bool:
    """Whether our GPU kernels support the call, and nothing must see it as a public op or as torch's."""
    if not q.is_cuda or type(q) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return attention_kernel(q.device, q.dtype, q.size(-1), v.size(-1)) == "flash"


def drop_of(module: Any) -> Drop:
    """The dropout of the module's attention weights at present."""
    sdpa, p = module.sdpa, float(module.dropout)
    if sdpa.p != p:
        sdpa.p = p
    return Drop(p if module.training else 0.0, sdpa.portable, sdpa._shard_index, sdpa._shard_count, 0)


def _drop_in_script(self) -> Drop:  # type: ignore[no-untyped-def]
    p = float(self.dropout) if self.training else 0.0
    return Drop(p, self.portable, self._shard_index, self._shard_count, 0)


class _Attention(LayerReplacement):
    stock = nn.MultiheadAttention
    forward = staticmethod(forward)
    fuses = "attention, in training"
    attributes = (*MASK_SETTINGS, "_drop", "stock_forward")

    def adopt(self, module: Any, state: ModuleState) -> None:
        add_sdpa(module, state, float(module.dropout) if state.sdpa is None else state.sdpa.p)

    def script_source(self, module: Any) -> Callable[..., Any]:
        """A script has no `sdpa`, and so holds the mask settings itself."""
        for name in self.attributes:
            vars(module).pop(name, None)
        if self.is_patched(module):
            return type(module).forward  # type: ignore[no-any-return]
        helpers = {"_drop": _drop_in_script, "stock_forward": type(module).forward}
        vars(module).update(read_settings(module.sdpa), **{name: script_only_method(f) for name, f in helpers.items()})
        return _forward_in_script

    def is_patched(self, module: Any) -> bool:
        return super().is_patched(module) or is_attention_replaced()


ATTENTION = _Attention(
    originals(F, "multi_head_attention_forward", "scaled_dot_product_attention", "linear", "dropout")
)
