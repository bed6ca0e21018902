"""Readies each step for a plan, with the dtypes of the stock code. A norm joins the epilogue before it here."""

import operator
from collections.abc import Callable
from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import call, first, name_of, only_user, replace, rewrite
from leanops._convert.patterns.ir.steps import (
    AddNorm,
    CrossEntropy,
    FusedQkvSdpa,
    GatedActivation,
    JoinedLinear,
    Linear4Bit,
    LinearEpilogue,
    Lora,
    Norm,
    Rope,
    Sdpa,
    Step,
)
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, requires_grad
from leanops._ops.front import ops
from leanops._plans import NormOptions
from leanops._torch.graphs import example_of, set_example


def lower(graph: Graph) -> list[str]:
    """Returns what each step computes, in words. One that no plan takes becomes a call."""
    for node, step in Step.all_in(graph):
        _keep_stock_precision(node, step)
    gradients = StockGradients(graph)
    made = set[Node]()
    fused = [_lower_norm(node, norm, gradients, made) for node, norm in Norm.all_in(graph)]
    fused += [_LOWERINGS[type(step)](node, step) for node, step in Step.all_in(graph) if node not in made]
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


def _own_dtype(node: Node, step: LinearEpilogue) -> torch.dtype:
    """The dtype of the op's result. `+` gives the wider one, but the ops give the residual's, so that is cast."""
    return dtype_of(node) if step.residual else step.own_dtype


def _residual_of(node: Node, step: LinearEpilogue) -> Node | None:
    if step.residual is None or dtype_of(step.residual) == dtype_of(node):
        return step.residual
    return call(node, "to", step.residual, dtype_of(node), like=node)


def _lower_linear_epilogue(node: Node, step: LinearEpilogue) -> str:
    words = _words_for(step)
    if words == "relu":
        result = call(node, torch.relu, step.x, like=node)
    else:
        result = changed(step, residual=_residual_of(node, step)).insert(node, like=node)
    _replace_in_stock_dtype(node, result, _own_dtype(node, step))
    return "" if words in ("relu", "dropout", "residual") else words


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
        if isinstance(step := Step.at(user), LinearEpilogue | JoinedLinear | Linear4Bit | Lora)
        if step.dtype and step.dtype.itemsize == 2 and node not in user.args[1:] and step.x is node
        if effects.is_undisturbed(node, user)
    }


def _lower_norm(node: Node, norm: Norm, gradients: StockGradients, made: set[Node]) -> str:
    """Adds the steps that it makes to `made`."""
    gemms = _downcasting_gemms(node) if dtype_of(node) == torch.float32 else {}
    wanted = set(gemms.values())
    # Under autocast the norm writes what the GEMMs want: alone, or beside its float32 result.
    dtype = next(iter(wanted)) if len(wanted) == 1 and len(gemms) == len(node.users) else dtype_of(node)
    total, step, words = norm.x, LinearEpilogue.at(norm.x), f"{norm.kind} norm"
    options = NormOptions(norm.weight, norm.bias, norm.kind, norm.eps, norm.weight_offset, dtype)
    if not step or not _can_join(step, norm, node) or not _goes_with(total, node, gradients):
        made.add(_lower_lone_norm(node, norm, options))
        return words
    x, wants_copy = step.x, dtype == torch.float32 and wanted == {step.dtype}
    if step.weight:
        x = LinearEpilogue(x, step.weight, dtype=step.dtype).insert(total, like=example_of(total).to(step.dtype))
    results = AddNorm(x, step.bias, _residual_of(total, step), step.dropout, options, wants_copy).insert(total, like=())
    made.update([x, results] if step.weight else [results])
    if wants_copy:
        copy = call(total, operator.getitem, results, 2, like=example_of(node).to(step.dtype))
        for gemm in gemms:
            gemm.replace_input_with(node, copy)
    replace(node, call(total, operator.getitem, results, 0, like=_in_dtype(node, dtype)))
    replace(total, call(total, operator.getitem, results, 1, like=total))
    return f"{_words_for(step)} + {words}"


def _goes_with(total: Node, norm: Node, gradients: StockGradients) -> bool:
    """Whether backward reaches the sum only where it reaches the norm too, so that one node can serve both."""
    is_alike = requires_grad(total) == requires_grad(norm) or only_user(total) is norm
    return is_alike and gradients.reached_by(total) <= gradients.reached_by(norm)


def _in_dtype(node: Node, dtype: torch.dtype) -> Any:
    return example_of(node).to(dtype)


def _lower_lone_norm(node: Node, norm: Norm, options: NormOptions) -> Node:
    """The norm's kernel writes any copy that it is to save. Returns the step's node."""
    is_copy = name_of(norm.x) == "clone" and only_user(norm.x) is node and effects.is_undisturbed(norm.x, node)
    like = _in_dtype(node, options.dtype)
    if not is_copy or norm.weight is None or norm.weight_offset:
        set_example(node, like)
        return node
    results = AddNorm(first(norm.x), None, None, None, options).insert(node, like=())
    replace(node, call(node, operator.getitem, results, 0, like=like))
    return results


def _can_join(step: LinearEpilogue, norm: Norm, node: Node) -> bool:
    """Whether the norm can run in one call with the step that gives its input, where that step is."""
    if step.activation or _own_dtype(norm.x, step) != dtype_of(norm.x):
        return False
    if norm.weight is None or norm.weight_offset or any(each and each >= norm.x for each in (norm.weight, norm.bias)):
        return False
    # A GEMM alone adds its own bias, and a lone norm is the lighter kernel.
    return bool(step.dropout or step.residual) and effects.is_undisturbed(norm.x, node)


def _lower_fused_qkv_sdpa(node: Node, step: FusedQkvSdpa) -> str:
    return f"{_words_for_rope(step)} + attention" if step.cos else "attention"


def _lower_gate(node: Node, step: GatedActivation) -> str:
    _replace_in_stock_dtype(node, step.insert(node, like=node), step.own_dtype)
    return f"{step.activation} gate{' + dropout' if step.dropout and step.dropout.p else ''}"


def _lower_rope(node: Node, step: Rope) -> str:
    if step.is_apart:
        operands = (step.query, step.key, step.cos, step.sin)
        rewrite(node, _rotated_apart, *operands, step.interleaved, step.norms and tuple(step.norms))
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


def _cast_input(node: Node, step: Linear4Bit | Lora) -> None:
    """Steps that share an input then share one copy of it."""
    x = step.x
    if dtype_of(x) != step.dtype:
        readers = [user for user, dtype in _downcasting_gemms(x).items() if dtype == step.dtype and user > node]
        x = call(node, "to", x, step.dtype, like=example_of(x).to(step.dtype))
        for reader in readers:
            reader.replace_input_with(step.x, x)
        step.update(node, x=x)


def _lower_linear_4bit(node: Node, step: Linear4Bit) -> str:
    _cast_input(node, step)
    return "4-bit GEMM"


def _lower_lora(node: Node, step: Lora) -> str:
    _cast_input(node, step)
    return f"{'' if step.base else 'GEMM + '}LoRA{' + dropout' if step.dropout and step.dropout.p else ''}"


def _lower_cross_entropy(node: Node, step: CrossEntropy) -> str:
    keywords = {"ignore_index": step.ignore_index, "reduction": step.reduction, "label_smoothing": step.label_smoothing}
    loss = call(node, ops._cross_entropy_for_convert.default, step.logits, step.target, like=node, **keywords)
    replace(node, call(node, "to", loss, dtype_of(node), like=node) if dtype_of(node).itemsize == 2 else loss)
    return "cross entropy"


_LOWERINGS: dict[type[Step], Callable[[Node, Any], str]] = {
    LinearEpilogue: _lower_linear_epilogue,
    JoinedLinear: lambda _, step: f"{len(step.weights)} GEMMs as one",
    Linear4Bit: _lower_linear_4bit,
    Lora: _lower_lora,
    GatedActivation: _lower_gate,
    Rope: _lower_rope,
    Sdpa: lambda _node, _step: "attention",
    FusedQkvSdpa: _lower_fused_qkv_sdpa,
    CrossEntropy: _lower_cross_entropy,
}
