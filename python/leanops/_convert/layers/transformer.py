"""`torch.nn.TransformerEncoderLayer` and `TransformerDecoderLayer`, pre- and post-norm.

A layer fuses either all of its parts or none. An eager call is one plan, which C++ builds. Scripts and graphs may name
only public ops, so they get `decomposed`, which draws the same masks.
"""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from leanops._convert.dropout.functions import is_watched
from leanops._convert.layers import attention, decomposed, dropout, fusible, scripts
from leanops._convert.layers.decomposed import AttentionCall, Sublayer
from leanops._convert.layers.replacing import LayerReplacement
from leanops._convert.log import listener
from leanops._convert.padding import skipping
from leanops._convert.padding.layers import packings_of
from leanops._convert.state import place_of, replacement_of
from leanops._torch.checkpoints import present_saving
from leanops._torch.modules import children_of, keep_exported_path, script_only_method, weight_and_bias

_REAL_TENSORS = {Tensor, nn.Parameter, type(None)}
_Masks = tuple[Tensor | None, Tensor | None, bool]


def _encode(
    self: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Any:
    # For inference torch has a fused path of its own, which skips padding.
    infers = not (self.training or torch.is_grad_enabled() or torch.jit.is_tracing())
    skips = place_of(self) is not None and (src_key_padding_mask is not None or _follows_skipping(src))
    if skips or not (infers and getattr(self.self_attn, "batch_first", True)):
        output = ENCODER.run(self, src, None, [(src_mask, src_key_padding_mask, is_causal)])
        if output is not None:
            return output
    return type(self).forward(
        self, src, src_mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal
    )


def _follows_skipping(x: Tensor) -> bool:
    """The layer's own path then checks that it does not read what was skipped."""
    return not torch.compiler.is_compiling() and skipping.skipped_in(x) is not None


def _decode(
    self: Any,
    tgt: Tensor,
    memory: Tensor,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    tgt_is_causal: bool = False,
    memory_is_causal: bool = False,
) -> Any:
    masks = [(tgt_mask, tgt_key_padding_mask, tgt_is_causal), (memory_mask, memory_key_padding_mask, memory_is_causal)]
    output = DECODER.run(self, tgt, memory, masks) if attention.takes(memory, []) else None
    if output is not None:
        return output
    paddings = (tgt_key_padding_mask, memory_key_padding_mask)
    return type(self).forward(self, tgt, memory, tgt_mask, memory_mask, *paddings, tgt_is_causal, memory_is_causal)


class _Layer(LayerReplacement):
    fuses = "each GEMM with its bias, activation, dropout, residual and norm"
    attributes = ("_activation", "stock_forward")
    attentions: tuple[str, ...]
    in_script: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__()
        endings = range(1, len(self.attentions) + 2)
        self._endings = [(f"dropout{each}", f"norm{each}") for each in endings]
        self._parts: dict[str, Callable[[Any], bool]] = {
            **dict.fromkeys(self.attentions, _is_attention),
            **dict.fromkeys(("linear1", "linear2"), fusible.is_linear),
            **{norm: fusible.is_norm for _, norm in self._endings},
            **dict.fromkeys(("dropout", *(name for name, _ in self._endings)), fusible.is_dropout),
        }

    def _activation(self, layer: Any) -> str | None:
        """The activation's name, if ops may do the work of every part."""
        children: Any = children_of(layer)
        for name, is_fusible in self._parts.items():
            if name in layer.__dict__ or name not in children or not is_fusible(children[name]):
                return None
        if len(self.attentions) > 1 and layer.self_attn.batch_first != layer.multihead_attn.batch_first:
            return None
        if replacement_of(layer) is None or self.is_patched(layer):
            return None
        return fusible.activation_name(layer.activation)

    def unfused_parts(self, module: Any) -> Iterator[str]:
        for name in (*self._parts, "activation"):
            part = getattr(module, name, None)
            if not (isinstance(part, nn.Module) and _is_attention(part)) and (reason := fusible.fallback_reason(part)):
                yield f"of {name}: {reason}"

    def script_source(self, module: Any) -> Callable[..., Any]:
        """A script cannot gain hooks or adapters later, so it is checked once."""
        for name in self.attributes:
            vars(module).pop(name, None)
        dropouts = (getattr(module, name) for name, check in self._parts.items() if check is fusible.is_dropout)
        if (activation := self._activation(module)) is None or not all(map(replacement_of, dropouts)):
            return type(module).forward  # type: ignore[no-any-return]
        vars(module).update(_activation=activation, stock_forward=script_only_method(type(module).forward))
        return self.in_script

    def run(self, layer: Any, x: Tensor, memory: Tensor | None, masks: list[_Masks]) -> Tensor | None:
        """The layer's output, or None if the stock code must run."""
        keep_exported_path(layer)
        if not attention.takes(x, [mask for each in masks for mask in each[:2]]):
            return None
        # Torch's pre-norm layer gives its output the order of its input's strides, which a broadcast does not have.
        is_permuted = layer.norm_first and not x.is_contiguous()
        if (activation := self._activation(layer)) is None or (is_permuted and 0 in x.stride()):
            return None
        parts: Any = children_of(layer)
        attentions = [parts[name] for name in self.attentions]
        middles = [
            (
                weight_and_bias(each, "in_proj_weight", "in_proj_bias"),
                children_of(each)["out_proj"],
                attention.drop_of(each),
            )
            for each in attentions
        ]
        middles.append((weight_and_bias(parts["linear1"]), parts["linear2"], dropout.drop_of(parts["dropout"])))
        sublayers = [
            _sublayer(*middle, parts[drop], parts[norm])
            for middle, (drop, norm) in zip(middles, self._endings)  # noqa: B905
        ]
        calls = [AttentionCall(each.num_heads, *own) for each, own in zip(attentions, masks)]  # noqa: B905
        batch_first, norm_first = bool(attentions[0].batch_first), bool(layer.norm_first)
        given = x
        if not norm_first:
            x = attention.as_stock_saves(x, sublayers[0].first[0], batch_first)
        if memory is not None:
            memory = attention.as_stock_saves(memory, sublayers[1].first[0], batch_first)
        arguments = (memory, sublayers, calls, activation, batch_first, norm_first)
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if not is_eager or (output := _run_in_one_call(layer, given, x, *arguments)) is None:
            output = decomposed.run(decomposed.normalise(x, sublayers[0]) if norm_first else x, x, *arguments)
        return torch.zeros_like(x) + output if is_permuted else output


def _sublayer(first: Any, last: Any, inner_drop: Any, last_dropout: Any, norm: Any) -> Sublayer:
    last_drop = dropout.drop_of(last_dropout)
    return Sublayer(first, weight_and_bias(last), weight_and_bias(norm), norm.eps, inner_drop, last_drop)


def _run_in_one_call(
    layer: Any,
    given: Tensor,
    x: Tensor,
    memory: Tensor | None,
    sublayers: list[Sublayer],
    calls: list[AttentionCall],
    *form: Any,
) -> Tensor | None:
    """x is the `given` input or a copy. None for a tensor subclass, which must see public ops."""
    tensors: list[Tensor | None] = []
    settings = []
    for sublayer, call in zip(sublayers, (*calls, None)):  # noqa: B905
        tensors += (*sublayer.first, *sublayer.last, *sublayer.norm, *((call.mask, call.padding) if call else ()))
        heads, is_causal = (call.heads, bool(call.is_causal)) if call else (0, False)
        settings.append((sublayer.eps, *sublayer.inner_drop, *sublayer.last_drop, heads, is_causal))
    if not _REAL_TENSORS.issuperset(map(type, (x, memory, *tensors))):
        return None
    run = _layer_with(tuple(settings), *form)
    if (place := place_of(layer)) is None and listener.outcomes is None:
        return run(x, memory, tensors, present_saving(), [])
    packings = packings_of(layer, place, [given] if memory is None else [given, memory], calls, batch_first=form[1])
    output = run(x, memory, tensors, present_saving(), [each.tables for each in packings])
    if place and packings:
        skipping.note_skipped(output, packings[0], place.stack)
    return output


@functools.lru_cache(maxsize=256)
def _layer_with(
    settings: tuple[Any, ...], activation: str, batch_first: bool, norm_first: bool
) -> Callable[..., Tensor]:
    """`ops/transformer_layer/op.cpp` reads the settings, and orders the tensors."""
    run: Callable[..., Tensor] = torch.classes.leanops._Layer(settings, activation, batch_first, norm_first).run
    return run


def _is_attention(module: Any) -> bool:
    if module is None or replacement_of(module) is not attention.ATTENTION or not attention.has_usual_form(module):
        return False
    return fusible.is_unhooked(module, not (attention.ATTENTION.is_patched(module) or is_watched(module.sdpa)))


class _Encoder(_Layer):
    stock = nn.TransformerEncoderLayer
    forward, in_script = staticmethod(_encode), staticmethod(scripts.encode)
    attentions = ("self_attn",)


class _Decoder(_Layer):
    stock = nn.TransformerDecoderLayer
    forward, in_script = staticmethod(_decode), staticmethod(scripts.decode)
    attentions = ("self_attn", "multihead_attn")


ENCODER, DECODER = _Encoder(), _Decoder()
