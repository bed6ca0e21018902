"""`leanops.explain`."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from leanops._convert import methods, rules
from leanops._convert.capture import blocks
from leanops._convert.capture.arguments import tensors_in
from leanops._convert.capture.runner import capture_of
from leanops._convert.conversion import called_children
from leanops._convert.dropout import unconverted_rng
from leanops._convert.layers import fusible
from leanops._convert.log import Outcomes, listener
from leanops._convert.snapshot import Snapshot
from leanops._convert.state import is_converted, is_fused_layer, replacement_of
from leanops._torch import routing
from leanops._torch.dynamo import only_inlined

_COSTLY = {
    **dict.fromkeys(["native_layer_norm", "layer_norm", "native_group_norm", "group_norm"], "norm"),
    **dict.fromkeys(["rsqrt", "rms_norm", "_fused_rms_norm", "native_batch_norm", "cudnn_batch_norm"], "norm"),
    **dict.fromkeys(
        ["gelu", "relu", "silu", "tanh", "sigmoid", "mish", "elu", "leaky_relu", "hardswish"], "activation"
    ),
    **dict.fromkeys(["addmm", "mm", "linear", "_addmm_activation"], "linear layer"),
    **dict.fromkeys(
        ["matmul", "bmm", "baddbmm", "addbmm", "mv", "addmv", "einsum", "bilinear", "_trilinear"], "matmul"
    ),
    **dict.fromkeys(["_int_mm", "_scaled_mm", "_weight_int4pack_mm", "_weight_int8pack_mm"], "quantised GEMM"),
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm", "grouped_mm_fallback"], "grouped GEMM"),
    **dict.fromkeys(["convolution", "_convolution", "conv1d", "conv2d", "conv3d"], "convolution"),
    **dict.fromkeys(["lstm", "gru", "_cudnn_rnn", "mkldnn_rnn_layer"], "recurrent layer"),
    **dict.fromkeys(["_softmax", "_safe_softmax", "softmax", "_log_softmax", "log_softmax"], "softmax"),
    **dict.fromkeys(["_transformer_encoder_layer_fwd", "_native_multi_head_attention"], "inference path"),
    "flex_attention": "attention",
}
"""The ops that are listed when they stay stock, and what a user calls them."""
_KEY_OPS = {"new_key", "draw_key"}
_ROUTED_OPS = {"dropout", "dropout_mask", "scaled_dot_product_attention"}


class Line(NamedTuple):
    """One thing that the modules of one class did."""

    kind: str
    what: str
    modules: list[str]
    calls: int


@dataclass(frozen=True, repr=False)
class Explanation:
    """What one forward pass ran. Print it."""

    fused: list[Line]
    routed: list[Line]
    stock: list[Line]
    random: list[Line]
    padding: list[Line]

    def __repr__(self) -> str:
        sections = {
            "Fused": self.fused,
            "Other dropout and attention by leanops": self.routed,
            "Stock": self.stock,
            "Random ops that are not leanops'": self.random,
            **({"Padding": self.padding} if self.padding else {}),
        }
        text = []
        for title, lines in sections.items():
            text.append(f"{title}:" if lines else f"{title}: none")
            text += (
                f"  {line.calls} x {line.kind}: {line.what} ({unconverted_rng.some_of(line.modules)})" for line in lines
            )
        return "\n".join(text)


def explain(model: Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `model(*args, **kwargs)` once, in the model's present mode, and returns a printable report.

    It tells what ran fused, what stayed stock and why, every random op that is not leanops', and what share of the
    batch was padding. The model, the arguments and the generators of torch, Python and NumPy are left as they were.
    """
    if not isinstance(model, Module):
        raise TypeError(f"leanops.explain: model must be a torch.nn.Module, but got {type(model).__name__}")
    names = {module: name for name, module in model.named_modules(prefix="model")}
    parents = {child: module for module in reversed(names) for child in called_children(module)}
    sections: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    seen, outcomes = _run(model, args, kwargs)
    for module, section, what in seen:
        if section == "stock":
            if what in ("linear layer", "matmul") and is_fused_layer(module):
                continue  # One of torch's layers, whose GEMMs these are.
            what = f"{what}, because {_why_stock(module, parents, outcomes)}"
        sections[section][unconverted_rng.kind_of(module), what].append(names[module])
    for block, calls in outcomes.items():
        for summary in (each for each in calls if not isinstance(each, str)):
            for section, lines in summary._asdict().items():
                for what in lines:
                    sections[section][unconverted_rng.kind_of(block), what].append(
                        names.get(block, "model.loss_function")
                    )
    return Explanation(
        *(
            [Line(kind, what, list(dict.fromkeys(calls)), len(calls)) for (kind, what), calls in sections[name].items()]
            for name in ("fused", "routed", "stock", "random", "padding")
        )
    )


def caller_among(modules: set[int], frame: FrameType | None) -> Module | None:
    """The innermost module, of those with these ids, whose code is running. A hook would tell too, but stops fusion."""
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and id(module := frame.f_locals.get("self")) in modules:
            return module
        frame = frame.f_back
    return None


def _run(model: Module, args: Any, kwargs: Any) -> tuple[list[tuple[Module, str, str]], Outcomes]:
    """The ops that ran, but for those that a graph's summary tells of, and what each block did."""
    seen = []
    outcomes: Outcomes = defaultdict(list)
    modules = set(map(id, model.modules()))

    snapshot = Snapshot(model, (args, kwargs))

    class Watcher(routing.DispatchMode):  # type: ignore[name-defined]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or Dynamo would skip the user's compiled functions, now and from now on.

        @only_inlined
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
            operands = _operands(op, args, kwargs or {})
            for tensor in tensors_in([value for value, is_written in operands.values() if is_written]):
                snapshot.before_write(tensor)
            for section, what in _classify(op, {name: value for name, (value, _) in operands.items()}):
                if section in ("routed", "random") or not listener.is_in_graph:
                    module = caller_among(modules, sys._getframe())
                    seen.append((model if module is None else module, section, what))
            return op(*args, **(kwargs or {}))

    listener.outcomes = outcomes
    try:
        with snapshot, Watcher():
            model(*args, **kwargs)
    finally:
        listener.outcomes = None
    return seen, outcomes


def _operands(op: Any, args: Any, kwargs: Any) -> dict[str, tuple[Any, bool]]:
    """Each argument's value, and whether the op writes to it. A higher-order op, such as flex attention, has none."""
    schema = routing.schema_of(op).arguments if hasattr(op, "overloadpacket") else []
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {each.name: (given.get(each.name, each.default_value), each.is_write) for each in schema}


def _classify(op: Any, given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the section and the line for an op's call, if it has any."""
    namespace, _, name = op.name().partition(".")[0].rpartition("::")
    if namespace == "leanops":
        name = name.strip("_").removesuffix("_with_gradients")
        if name not in _KEY_OPS:
            yield "routed" if name in _ROUTED_OPS or "attention" in name else "fused", name
    elif _draws(op, given):
        yield "random", f"{namespace}::{name}"
    elif "scaled_dot_product" in name:
        yield "stock", "attention"
    elif name.removesuffix("_") in _COSTLY:
        yield "stock", _COSTLY[name.removesuffix("_")]


def _draws(op: Any, given: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    if any(given.get(name) in (0, False) for name in ("dropout_p", "dropout", "train", "training")):
        return False
    return not (given.get("low") == -(2**63) and given.get("size") == [2])  # A key.


def _why_stock(module: Module, parents: dict[Module, Module], outcomes: Outcomes) -> str:
    parent = parents.get(module)
    if (replacement := replacement_of(module)) is not None and replacement.fuses:
        if replacement.is_patched(module):
            return "its code has been patched"
        return next(iter(replacement.unfused_parts(module)), "leanops leaves this call to torch")
    if parent is not None and is_fused_layer(parent):
        return fusible.fallback_reason(module) or _why_stock(parent, parents, outcomes)
    lineage = [module]
    while lineage[-1] in parents and parents[lineage[-1]] not in lineage:
        lineage.append(parents[lineage[-1]])
    for each in lineage:
        if reason := next((outcome for outcome in outcomes.get(each, ()) if isinstance(outcome, str)), None):
            return reason if each is module else f"{unconverted_rng.kind_of(each)} ran its stock code: {reason}"
    for each in lineage[:2]:
        if not is_converted(each) and isinstance(verdict := rules.verdict_for(each), str):
            return verdict
    for block in blocks.blocks_of(lineage[-1], ()):
        if block in lineage and not capture_of(block):
            return methods.fallback_reason(block, ["forward"]) or "it has not been converted"
    return "it is outside the blocks that leanops captures"
