"""Gives each step to an op, with the dtypes of the stock code. A norm joins the chain before it here."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, steps
from leanops._convert.patterns.ir.nodes import call, dtype_of, first, is_cast, name_of, named, replace, rewrite
from leanops._ops.front import ops
from leanops._torch.graphs import example_of, set_example

_NO_DROP = steps.Drop(0.0)
_WORDS = {"weight": "product", "bias": "bias", "drop": "dropout", "residual": "residual"}


def lower(graph: Graph) -> list[str]:
    """Returns what each op computes, in words."""
    for gate in filter(_needs_more_range, named(graph, "gate")):
        gate.update_arg(0, call(gate, "float", first(gate), like=example_of(first(gate)).float()))
    fused = [_lower_norm(node) for node in named(graph, "normalise")]
    for node in list(graph.nodes):
        if name_of(node) in _LOWERINGS:
            fused.append(_LOWERINGS[name_of(node)](node))
    return [words for words in fused if words]


def _words_for(stages: dict[str, Any]) -> list[str]:
    return [_WORDS.get(stage, stages[stage]) for stage in steps.STAGES if stage in stages]


def _keywords(drop: steps.Drop) -> dict[str, Any]:
    """Each one costs time to parse."""
    return {name: value for name, value in zip(drop._fields[1:], drop[1:], strict=True) if value is not None}


def _own_dtype(chain: Node) -> torch.dtype:
    """That of the op's result. `+` gives the wider dtype, but the ops give the residual's, which is therefore cast."""
    stages: dict[str, Any] = dict(chain.kwargs)
    return dtype_of(chain) if "residual" in stages else stages.get("dtype") or dtype_of(first(chain))


def _residual_of(chain: Node) -> Node | None:
    residual: Any = chain.kwargs.get("residual")
    if residual is None or dtype_of(residual) == dtype_of(chain):
        return residual  # type: ignore[no-any-return]
    return call(chain, "to", residual, dtype_of(chain), like=chain)


def _lower_chain(node: Node) -> str:
    x, stages = first(node), dict[str, Any](node.kwargs)
    activation, drop = stages.get("activation"), stages.get("drop", _NO_DROP)
    keywords = _keywords(drop) | ({"activation": activation} if activation else {})
    operands = (stages.get("bias"), _residual_of(node), drop.p)
    words = " + ".join(_words_for(stages))
    if "weight" in stages:
        result = call(node, ops.linear.default, x, stages["weight"], *operands, like=node, **keywords)
    elif stages.keys() == {"drop"}:
        result, words = call(node, ops.dropout.default, x, drop.p, like=node, **keywords), ""
    elif stages.keys() == {"residual"}:
        result, words = call(node, operator.add, operands[1], x, like=node), ""
    elif stages == {"activation": "relu"}:
        result, words = call(node, torch.relu, x, like=node), ""
    else:
        result = call(node, ops.bias_dropout_add.default, x, *operands, like=node, **keywords)
    _replace_in_stock_dtype(node, result, _own_dtype(node))
    return words


def _replace_in_stock_dtype(node: Node, result: Node, dtype: torch.dtype) -> None:
    """For a result that has this dtype. Autocast widens the likes of `pow`, only for the next product to undo that."""
    for product in _products_reading(node):
        if product.kwargs["dtype"] == dtype:
            product.replace_input_with(node, result)
    set_example(result, example_of(node).to(dtype))
    needs_cast = dtype != dtype_of(node) and node.users
    replace(node, call(node, "to", result, dtype_of(node), like=node) if needs_cast else result)


def _products_reading(node: Node) -> list[Node]:
    """Those that would cast it to 16 bits, and use it for nothing else."""
    return [
        user
        for user in node.users
        if name_of(user) in ("chain", "project", "adapt")
        and user.kwargs.get("dtype") in (torch.float16, torch.bfloat16)
        and first(user) is node
        and node not in user.kwargs.values()
        and effects.is_undisturbed(node, user)
    ]


def _lower_norm(node: Node) -> str:
    options, chain = dict[str, Any](node.kwargs), first(node)
    products: list[Any] = _products_reading(node) if dtype_of(node) == torch.float32 else []
    if len({user.kwargs["dtype"] for user in products}) > 1:
        products = []
    # Under autocast the norm writes what the products want: alone, or beside its float32 result.
    dtype = products[0].kwargs["dtype"] if products and len(products) == len(node.users) else dtype_of(node)
    words = f"{options['norm']} norm"
    if not _can_join(chain, node):
        weight, bias = options.pop("weight"), options.pop("bias")
        if weight is None or options["weight_offset"] or not (sums := _later_sums_with(chain, node)):
            rewrite(node, ops.norm.default, chain, weight, bias, **options, out_dtype=dtype)
            return words
        arguments = (chain, weight, bias, options["norm"] == "layer", options["eps"], dtype)
        results = call(node, ops._norm_beside_residual.default, *arguments, like=())
        residual = call(node, operator.getitem, results, 1, like=chain)
        for each in sums:
            each.update_kwarg("residual", residual)
        replace(node, call(node, operator.getitem, results, 0, like=node))
        return words

    stages = dict[str, Any](chain.kwargs)
    drop, readers = stages.get("drop", _NO_DROP), []
    operands = (stages.get("bias"), _residual_of(chain), options["weight"], options["bias"])
    if "weight" in stages:
        readers = (
            products if products and dtype == torch.float32 and products[0].kwargs["dtype"] == stages["dtype"] else []
        )
        rest = (options["norm"] == "layer", options["eps"], dtype, bool(readers), *drop)
        results = call(chain, ops._linear_then_norm.default, first(chain), stages["weight"], *operands, *rest, like=())
    else:
        keywords = _keywords(drop) | {"norm": options["norm"], "eps": options["eps"], "out_dtype": dtype}
        results = call(chain, ops.bias_dropout_add_norm.default, first(chain), *operands, drop.p, like=(), **keywords)
    if readers:
        copy = call(chain, operator.getitem, results, 2, like=node)
        for reader in readers:
            reader.replace_input_with(node, copy)
    replace(node, call(chain, operator.getitem, results, 0, like=node))
    replace(chain, call(chain, operator.getitem, results, 1, like=chain))
    return " + ".join([*_words_for(stages), words])


def _later_sums_with(x: Node, norm: Node) -> list[Node]:
    """The chains whose residual is the norm's input. The norm's backward can add their gradient to its own."""
    sums = [user for user in x.users if name_of(user) == "chain" and user.kwargs.get("residual") is x and user > norm]
    return [user for user in sums if effects.is_undisturbed(norm, user)] if example_of(x).requires_grad else []


def _can_join(chain: Node, norm: Node) -> bool:
    """The joined call runs where the chain did."""
    if name_of(chain) != "chain" or "activation" in chain.kwargs or _own_dtype(chain) != dtype_of(chain):
        return False
    parameters: list[Any] = [norm.kwargs["weight"], norm.kwargs["bias"]]
    if parameters[0] is None or norm.kwargs["weight_offset"] or not all(p is None or p < chain for p in parameters):
        return False
    # A product alone adds its own bias, and a lone norm is the lighter kernel.
    return not {"drop", "residual"}.isdisjoint(chain.kwargs) and effects.is_undisturbed(chain, norm)


def _attention_options(node: Node) -> tuple[Any, ...]:
    options = dict[str, Any](node.kwargs)
    p, *key_and_window = options["drop"] or _NO_DROP
    return options["mask"], options.get("padding"), p, options["is_causal"], options["scale"], *key_and_window


def _lower_attention(node: Node) -> str:
    rewrite(node, ops._attention_for_convert.default, *node.args, *_attention_options(node), node.kwargs["enable_gqa"])
    return "attention"


def _lower_packed_attention(node: Node) -> str:
    heads, key_heads, rotation = (dict[str, Any](node.kwargs)[name] for name in ("heads", "key_heads", "rotation"))
    rest = (key_heads, *rotation) if rotation or key_heads != heads else ()
    rewrite(node, ops._packed_attention.default, first(node), heads, *_attention_options(node), *rest)
    return f"{_words_for_rotation(has_norms=len(rotation) > 3)} + attention" if rotation else "attention"


def _lower_projections(node: Node) -> str:
    weights: Any = node.kwargs["weights"]
    rewrite(node, ops._projections.default, first(node), weights, node.kwargs["biases"])
    return f"{len(weights)} products as one"


def _lower_gate(node: Node) -> str:
    drop: Any = node.kwargs["drop"] or _NO_DROP
    op = ops._gated_halves if isinstance(node.args[1], bool) else ops.gated
    words = f"{node.kwargs['activation']} gate{' + dropout' if drop.p else ''}"
    result = call(node, op.default, *node.args, drop.p, activation=node.kwargs["activation"], **_keywords(drop))
    dtypes = [dtype_of(each) for each in node.args if isinstance(each, Node)]
    _replace_in_stock_dtype(node, result, torch.promote_types(dtypes[0], dtypes[-1]))
    return words


def _needs_more_range(gate: Node) -> bool:
    """Whether the stock code keeps in float32 a product that could overflow the float16 of its factors."""
    if dtype_of(gate) == torch.float16 or any(dtype_of(x) != torch.float16 for x in gate.args if isinstance(x, Node)):
        return False
    narrowing = [*_products_reading(gate), *filter(is_cast, gate.users)]
    return not all(
        user in narrowing and user.kwargs.get("dtype", dtype_of(user)) == torch.float16 for user in gate.users
    )


def _lower_rotation(node: Node) -> str:
    norms: Any = node.kwargs.get("norms")
    if norms:
        rewrite(node, ops._normed_rotary.default, *node.args, node.kwargs["interleaved"], *norms)
    else:
        rewrite(node, ops.rotary.default, *node.args, **({"interleaved": True} if node.kwargs["interleaved"] else {}))
    return _words_for_rotation(has_norms=bool(norms))


def _words_for_rotation(*, has_norms: bool) -> str:
    return "rms norm of each head + rotary" if has_norms else "rotary"


def _lower_adapter(node: Node) -> str:
    x, options = first(node), dict[str, Any](node.kwargs)
    if dtype_of(x) != options["dtype"]:  # Adapters that share an input then save one copy of it.
        readers = [user for user in _products_reading(x) if user.kwargs["dtype"] == options["dtype"] and user > node]
        narrow = call(node, "to", x, options["dtype"], like=example_of(x).to(options["dtype"]))
        for reader in readers:
            reader.replace_input_with(x, narrow)
        x = narrow
    drop = options["drop"] or _NO_DROP
    rest = (options["down"], options["up"], options["scale"], drop.p)
    if "base" in options:
        rewrite(node, ops._lora_added.default, options["base"], x, *rest, **_keywords(drop))
    else:
        rewrite(node, ops.lora_linear.default, x, options["weight"], options["bias"], *rest, **_keywords(drop))
    return f"{'' if 'base' in options else 'product + '}LoRA{' + dropout' if drop.p else ''}"


def _lower_loss(node: Node) -> str:
    loss = call(node, ops.cross_entropy.default, *node.args, like=node, **node.kwargs)
    replace(node, call(node, "to", loss, dtype_of(node), like=node) if dtype_of(node).itemsize == 2 else loss)
    return "cross entropy"


_LOWERINGS: dict[str, Callable[[Node], str]] = {
    "chain": _lower_chain,
    "attend": _lower_attention,
    "attend_packed": _lower_packed_attention,
    "project": _lower_projections,
    "gate": _lower_gate,
    "rotate": _lower_rotation,
    "adapt": _lower_adapter,
    "lose": _lower_loss,
}
