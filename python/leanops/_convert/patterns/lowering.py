"""Gives each step to an op, with the dtypes of the stock code. A norm joins the epilogue before it here."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import call, first, name_of, only_user, replace, rewrite
from leanops._convert.patterns.ir.steps import (
    CrossEntropy,
    Dropout,
    FusedQkvSdpa,
    GatedActivation,
    JoinedLinear,
    LinearEpilogue,
    Lora,
    Masking,
    Norm,
    Rope,
    Sdpa,
    Step,
)
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, requires_grad
from leanops._ops.front import ops
from leanops._torch.graphs import example_of, set_example

_NO_DROPOUT = Dropout(0.0)


def lower(graph: Graph) -> list[str]:
    """Replaces every step by an op, and returns what each computes, in words."""
    for node, step in Step.all_in(graph):
        _keep_stock_precision(node, step)
    gradients = StockGradients(graph)
    fused = [_lower_norm(node, norm, gradients) for node, norm in Norm.all_in(graph)]
    fused += [_LOWERINGS[type(step)](node, step) for node, step in Step.all_in(graph)]
    return [words for words in fused if words]


def _keep_stock_precision(node: Node, step: Step) -> None:
    """Upcasts the operand of a step whose op would round a result that the stock code keeps in float32."""
    if not (isinstance(step, GatedActivation) or (isinstance(step, LinearEpilogue) and not step.residual)):
        return
    downcasts = _downcasting_gemms(node) | {user: dtype_of(user) for user in node.users if is_cast(user)}
    if step.own_dtype == dtype_of(node) or all(downcasts.get(user) == step.own_dtype for user in node.users):
        return
    x = first(node)
    if isinstance(step, LinearEpilogue) and step.weight:
        x = LinearEpilogue(x, step.weight, dtype=step.dtype).insert(node, like=example_of(node).to(step.dtype))
        step.update(node, weight=None, dtype=None)
    node.update_arg(0, call(node, "to", x, dtype_of(node), like=example_of(x).to(dtype_of(node))))


def _words_for(step: LinearEpilogue) -> str:
    words = {"weight": "GEMM", "activation": step.activation}
    return " + ".join(words.get(stage) or stage for stage in step.stages)


def _keywords(dropout: Dropout) -> dict[str, Any]:
    """The dropout's optional arguments. Those that are None are left out, since each costs time to parse."""
    return {name: value for name, value in zip(dropout._fields[1:], dropout[1:], strict=True) if value is not None}


def _own_dtype(node: Node, step: LinearEpilogue) -> torch.dtype:
    """The dtype of the op's result. `+` gives the wider one, but the ops give the residual's, so that is cast."""
    return dtype_of(node) if step.residual else step.own_dtype


def _residual_of(node: Node, step: LinearEpilogue) -> Node | None:
    if step.residual is None or dtype_of(step.residual) == dtype_of(node):
        return step.residual
    return call(node, "to", step.residual, dtype_of(node), like=node)


def _lower_linear_epilogue(node: Node, step: LinearEpilogue) -> str:
    dropout, words = step.dropout or _NO_DROPOUT, _words_for(step)
    keywords = _keywords(dropout) | ({"activation": step.activation} if step.activation else {})
    operands = (step.bias, _residual_of(node, step), dropout.p)
    if step.weight:
        result = call(node, ops.linear.default, step.x, step.weight, *operands, like=node, **keywords)
    elif words == "dropout":
        result, words = call(node, ops.dropout.default, step.x, dropout.p, like=node, **keywords), ""
    elif words == "residual":
        result, words = call(node, operator.add, operands[1], step.x, like=node), ""
    elif words == "relu":
        result, words = call(node, torch.relu, step.x, like=node), ""
    else:
        result = call(node, ops.bias_dropout_add.default, step.x, *operands, like=node, **keywords)
    _replace_in_stock_dtype(node, result, _own_dtype(node, step))
    return words


def _replace_in_stock_dtype(node: Node, result: Node, dtype: torch.dtype) -> None:
    """Replaces the node by a result of this dtype. Autocast upcasts the likes of `pow`, for a GEMM to undo that."""
    for gemm, wanted in _downcasting_gemms(node).items():
        if wanted == dtype:
            gemm.replace_input_with(node, result)
    set_example(result, example_of(node).to(dtype))
    needs_cast = dtype != dtype_of(node) and node.users
    replace(node, call(node, "to", result, dtype_of(node), like=node) if needs_cast else result)


def _downcasting_gemms(node: Node) -> dict[Node, torch.dtype]:
    """The GEMMs that would cast the node to 16 bits and use it for nothing else, each with that dtype."""
    return {
        user: step.dtype
        for user in node.users
        if isinstance(step := Step.at(user), LinearEpilogue | JoinedLinear | Lora)
        if step.dtype and step.dtype.itemsize == 2 and node not in user.args[1:] and step.x is node
        if effects.is_undisturbed(node, user)
    }


def _lower_norm(node: Node, norm: Norm, gradients: StockGradients) -> str:
    gemms = _downcasting_gemms(node) if dtype_of(node) == torch.float32 else {}
    wanted = set(gemms.values())
    # Under autocast the norm writes what the GEMMs want: alone, or beside its float32 result.
    dtype = next(iter(wanted)) if len(wanted) == 1 and len(gemms) == len(node.users) else dtype_of(node)
    total, step, words = norm.x, LinearEpilogue.at(norm.x), f"{norm.kind} norm"
    if not step or not _can_join(step, norm, node) or not _goes_with(total, node, gradients):
        _lower_lone_norm(node, norm, dtype, gradients)
        return words
    dropout = step.dropout or _NO_DROPOUT
    operands = (step.bias, _residual_of(total, step), norm.weight, norm.bias)
    wants_copy = dtype == torch.float32 and wanted == {step.dtype}
    if step.weight:
        rest = (norm.kind == "layer", norm.eps, dtype, wants_copy, *dropout)
        results = call(total, ops._linear_then_norm.default, step.x, step.weight, *operands, *rest, like=())
    else:
        keywords = _keywords(dropout) | {"norm": norm.kind, "eps": norm.eps, "out_dtype": dtype}
        results = call(total, ops.bias_dropout_add_norm.default, step.x, *operands, dropout.p, like=(), **keywords)
    if wants_copy:
        copy = call(total, operator.getitem, results, 2, like=node)
        for gemm in gemms:
            gemm.replace_input_with(node, copy)
    replace(node, call(total, operator.getitem, results, 0, like=node))
    replace(total, call(total, operator.getitem, results, 1, like=total))
    return f"{_words_for(step)} + {words}"


def _goes_with(total: Node, norm: Node, gradients: StockGradients) -> bool:
    """Whether backward reaches the sum only where it reaches the norm too, so that one node can serve both."""
    is_alike = requires_grad(total) == requires_grad(norm) or only_user(total) is norm
    return is_alike and gradients.reached_by(total) <= gradients.reached_by(norm)


def _lower_lone_norm(node: Node, norm: Norm, dtype: torch.dtype, gradients: StockGradients) -> None:
    """The norm's kernel writes any copy that it is to save, and its backward adds the gradient of later residuals."""
    is_copy = name_of(norm.x) == "clone" and only_user(norm.x) is node and effects.is_undisturbed(norm.x, node)
    x = first(norm.x) if is_copy else norm.x
    sums = {
        user: step
        for user in x.users
        if (step := LinearEpilogue.at(user)) and step.residual is x and user > node and requires_grad(x)
        if effects.is_undisturbed(node, user) and _goes_with(user, node, gradients)
    }
    keywords = {"norm": norm.kind, "eps": norm.eps, "out_dtype": dtype}
    if not (sums or is_copy) or norm.weight is None or norm.weight_offset:
        rewrite(node, ops.norm.default, norm.x, norm.weight, norm.bias, weight_offset=norm.weight_offset, **keywords)
        return
    if is_copy:
        operands = (x, None, None, norm.weight, norm.bias, 0.0)
        results = call(node, ops.bias_dropout_add_norm.default, *operands, like=(), **keywords)
    else:
        arguments = (x, norm.weight, norm.bias, norm.kind == "layer", norm.eps, dtype)
        results = call(node, ops._norm_beside_residual.default, *arguments, like=())
    residual = call(node, operator.getitem, results, 1, like=x)
    for user, each in sums.items():
        each.update(user, residual=residual)
    replace(node, call(node, operator.getitem, results, 0, like=node))


def _can_join(step: LinearEpilogue, norm: Norm, node: Node) -> bool:
    """Whether the norm can run in one call with the step that gives its input, where that step is."""
    if step.activation or _own_dtype(norm.x, step) != dtype_of(norm.x):
        return False
    if norm.weight is None or norm.weight_offset or any(each and each >= norm.x for each in (norm.weight, norm.bias)):
        return False
    # A GEMM alone adds its own bias, and a lone norm is the lighter kernel.
    return bool(step.dropout or step.residual) and effects.is_undisturbed(norm.x, node)


def _attention_options(step: Sdpa | FusedQkvSdpa) -> tuple[Any, ...]:
    p, *key_and_window = step.dropout or _NO_DROPOUT
    return step.mask, step.padding, p, step.is_causal, step.scale, *key_and_window


def _masking_keywords(step: Sdpa | FusedQkvSdpa) -> dict[str, Any]:
    return step.masking._asdict() if step.masking != Masking() else {}


def _lower_sdpa(node: Node, step: Sdpa) -> str:
    operands = (step.query, step.key, step.value)
    options = (*_attention_options(step), step.enable_gqa)
    rewrite(node, ops._attention_for_convert.default, *operands, *options, **_masking_keywords(step))
    return "attention"


def _lower_fused_qkv_sdpa(node: Node, step: FusedQkvSdpa) -> str:
    rope = (step.cos, step.sin, step.interleaved, *(step.norms or ())) if step.cos else ()
    rest = (step.key_heads, *rope) if rope or step.key_heads != step.heads else ()
    options = (*_attention_options(step), *rest)
    rewrite(node, ops._packed_attention.default, step.qkv, step.heads, *options, **_masking_keywords(step))
    return f"{_words_for_rope(step)} + attention" if rope else "attention"


def _lower_joined_linear(node: Node, step: JoinedLinear) -> str:
    rewrite(node, ops._projections.default, step.x, list(step.weights), list(step.biases))
    return f"{len(step.weights)} GEMMs as one"


def _lower_gate(node: Node, step: GatedActivation) -> str:
    dropout = step.dropout or _NO_DROPOUT
    op = ops._gated_halves if isinstance(step.up, bool) else ops.gated
    result = call(node, op.default, step.gate, step.up, dropout.p, activation=step.activation, **_keywords(dropout))
    _replace_in_stock_dtype(node, result, step.own_dtype)
    return f"{step.activation} gate{' + dropout' if dropout.p else ''}"


def _lower_rope(node: Node, step: Rope) -> str:
    operands = (step.query, step.key, step.cos, step.sin)
    if step.is_apart:
        rewrite(node, _rotated_apart, *operands, step.interleaved, step.norms and tuple(step.norms))
    elif step.norms:
        rewrite(node, ops._normed_rotary.default, *operands, step.interleaved, *step.norms)
    else:
        rewrite(node, ops.rotary.default, *operands, **({"interleaved": True} if step.interleaved else {}))
    return _words_for_rope(step)


def _rotated_apart(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, norms: Any) -> list[Tensor]:
    """The op takes two tensors, and one with no heads costs nothing."""
    both = [query, key]
    if norms:
        options = {"norm": "rms", "eps": norms[2], "weight_offset": norms[3]}
        both = [ops.norm.default(x, weight, **options) for x, weight in zip(both, norms, strict=False)]
    return [ops.rotary.default(x, x.detach()[:, :0], cos, sin, interleaved=interleaved)[0] for x in both]


def _words_for_rope(step: Rope | FusedQkvSdpa) -> str:
    return "rms norm of each head + rotary" if step.norms else "rotary"


def _lower_lora(node: Node, step: Lora) -> str:
    x, dropout = step.x, step.dropout or _NO_DROPOUT
    if dtype_of(x) != step.dtype:  # Adapters that share an input then save one copy of it.
        readers = [user for user, dtype in _downcasting_gemms(x).items() if dtype == step.dtype and user > node]
        x = call(node, "to", x, step.dtype, like=example_of(x).to(step.dtype))
        for reader in readers:
            reader.replace_input_with(step.x, x)
    rest = (step.down, step.up, step.scale, dropout.p)
    if step.base:
        rewrite(node, ops._lora_added.default, step.base, x, *rest, **_keywords(dropout))
    else:
        rewrite(node, ops.lora_linear.default, x, step.weight, step.bias, *rest, **_keywords(dropout))
    return f"{'' if step.base else 'GEMM + '}LoRA{' + dropout' if dropout.p else ''}"


def _lower_cross_entropy(node: Node, step: CrossEntropy) -> str:
    keywords = {"ignore_index": step.ignore_index, "reduction": step.reduction, "label_smoothing": step.label_smoothing}
    loss = call(node, ops._cross_entropy_for_convert.default, step.logits, step.target, like=node, **keywords)
    replace(node, call(node, "to", loss, dtype_of(node), like=node) if dtype_of(node).itemsize == 2 else loss)
    return "cross entropy"


_LOWERINGS: dict[type[Step], Callable[[Node, Any], str]] = {
    LinearEpilogue: _lower_linear_epilogue,
    JoinedLinear: _lower_joined_linear,
    Lora: _lower_lora,
    GatedActivation: _lower_gate,
    Rope: _lower_rope,
    Sdpa: _lower_sdpa,
    FusedQkvSdpa: _lower_fused_qkv_sdpa,
    CrossEntropy: _lower_cross_entropy,
}
