"""Rewrites a graph for packed rows, call by call, and refuses one that could mix tokens."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from leanops._convert.patterns import decomposed_attention, escapes, joined_gemms
from leanops._convert.patterns.ir import effects, memory, steps
from leanops._convert.patterns.ir.nodes import call, first, is_helper, name_of, operand
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.rows import take_rows
from leanops._convert.patterns.ir.steps import FusedQkvSdpa, Sdpa, Step
from leanops._convert.patterns.ir.tensors import is_contiguous, is_tensor, requires_grad, same, shape_of
from leanops._convert.patterns.packing import layouts, moves, row_wise
from leanops._convert.patterns.packing.layouts import BATCH, LENGTH, Dim, Layout, Refusal, filled, has_tokens, sizes_of
from leanops._convert.patterns.planning import permutation
from leanops._plans import Dropout, Sequences
from leanops._torch.graphs import example_of, sample_of

_ROW_OPERANDS: dict[type[Step], tuple[str, ...]] = {
    steps.LinearEpilogue: ("x", "residual"),
    steps.JoinedLinear: ("x",),
    steps.Linear4Bit: ("x",),
    steps.Lora: ("x", "base"),
    steps.Norm: ("x",),
    steps.AddNorm: ("x", "residual"),
    steps.GatedActivation: ("gate", "up"),
    steps.Rope: ("query", "key", "cos", "sin"),
}
"""The steps that work along the last dimension, and their operands that may have tokens."""
_SAME_LAYOUT = (memory.fence, escapes.dense_in_order, joined_gemms.split_keeping_none)


class _Batch(NamedTuple):
    """The inputs that the packed graph has for one batch, as `arguments_of` gives them, and its sample sizes."""

    packing: Node
    rows: Node
    inverse: Node
    offsets: Node
    starts: Node
    length: Node
    sizes: tuple[int, int]


class Packer:
    """Nodes keep the examples of their padded tensors."""

    def __init__(self, graph: Graph, seeds: Sequence[Sequence[Node]]) -> None:
        self._graph, self._seeds = graph, seeds
        self._layouts: dict[Node, Layout] = {}
        self._unpacked: dict[Node, Node] = {}
        self._biases = _only_read_as_masks(graph)
        self._padded_biases: set[Node] = set()
        self.attentions: dict[Node, tuple[int, int]] = {}
        """For each, the batches of its queries and of its keys."""
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(self._start):
            self._batches = [
                _Batch._make([*map(graph.placeholder, names), sample_of(tuple(shape_of(each[0])[:2]))])
                for index, each in enumerate(seeds)
                for names in [[f"{name}_of_batch_{index}" for name in _Batch._fields[:-1]]]
            ]

    def rewrite(self) -> int | None:
        """Returns which result is the first with the block's own tokens, as `[batch, length, ...]`."""
        *calls, output = [node for node in self._graph.nodes if node.op != "placeholder"]
        for index, seeds in enumerate(self._seeds):
            if self._batches[index].sizes[1] < 2:
                raise Refusal("has one token", may_mix=False)
            for seed in seeds:
                packed = self._pack(seed, Layout(index, layouts.dims_of_input(seed)), self._start)
                for user in seed.users.keys() - {packed, output}:
                    user.replace_input_with(seed, packed)
        for node in calls:
            if (opaque := OpaqueCall.at(node)) and not opaque.is_row_wise:
                raise Refusal(f"calls its {opaque.name}, which runs as it is", may_mix=False)
            if self._tokens_in(node) or not self._padded_biases.isdisjoint(node.all_input_nodes):
                self._rewrite(node)
            elif isinstance(Step.at(node), Sdpa | FusedQkvSdpa):
                raise Refusal("has attention among other things than its tokens")
        return self._unpack_results(output)

    def _rewrite(self, node: Node) -> None:
        tokens, name = self._tokens_in(node), name_of(node)
        if (name in row_wise.SIZES and not is_tensor(node)) or node.target is decomposed_attention.batch_of:
            for x in tokens:
                stand_in = self._call(node, moves.padded_stand_in, self._layouts[x], like=None)
                node.replace_input_with(x, stand_in)
            return
        if isinstance(step := Step.at(node), Sdpa | FusedQkvSdpa):
            self._layouts[node] = self._attention(node, step)
            return
        if node in self._biases and self._stays_padded(node):
            return
        if name == "getitem" and tokens == [first(node)] and _is_cached_tail(node):
            node.replace_input_with(tokens[0], self._unpack(tokens[0], node))
            return
        if name in row_wise.TAKE_A_DTYPE and first(node) not in tokens:
            return
        if not tokens or len({self._layouts[x].batch for x in tokens}) > 1 or effects.writes(node):
            raise _mixes(node)
        layout = self._layouts[tokens[0]]
        if (dims := self._step(node, step) if step else self._torch_call(node, layout)) is None:
            raise _mixes(node)
        if is_tensor(node):
            dims = filled(dims, shape_of(node))
            if sizes_of(dims, *self._batches[layout.batch].sizes) != list(sample_of(tuple(shape_of(node)))):
                raise _mixes(node)
        self._layouts[node] = Layout(layout.batch, tuple(dims))

    def _torch_call(self, node: Node, layout: Layout) -> Sequence[Dim] | None:
        """The result's dimensions, or None if the call is not known to keep tokens apart."""
        name, dims, tokens = name_of(node), layout.dims, self._tokens_in(node)
        if name in row_wise.POINTWISE or (name in ("max", "min") and is_tensor(operand(node, 1, "other"))):
            return self._broadcast(node, filter(is_tensor, node.all_input_nodes)) if is_tensor(node) else None
        if name in row_wise.ALONG_A_DIM:
            return self._along_a_dim(node, dims)
        if OpaqueCall.at(node):
            return None if has_tokens(dims[-1]) else dims
        if tokens[0] is not first(node):
            return None
        if name in row_wise.RESHAPES or node.target is decomposed_attention.regrouped:
            new_dims = layouts.reshaped(dims, shape_of(node), *self._batches[layout.batch].sizes)
            _become(node, "reshape", sizes_of(new_dims or (), 1, -1))
            return new_dims
        if name in row_wise.TAKE_A_DTYPE or effects.is_idle_dropout(node):
            return dims
        if len(tokens) > 1:
            return None
        if node.target in _SAME_LAYOUT or (name == "getitem" and not is_tensor(first(node))):
            return None if node.target is joined_gemms.split_keeping_none and has_tokens(dims[-1]) else dims
        if name == "getitem" and (found := layouts.indexed(dims, node.args[1])):
            node.update_arg(1, found[1])
            return found[0]
        if name == "expand":
            new_dims = filled([()] * (len(shape_of(node)) - len(dims)) + list(dims), shape_of(node))
            _become(node, "expand", [-1 if has_tokens(dim) else int(dim[0]) for dim in new_dims])
            return new_dims
        if name in ("transpose", "permute", "t") and (order := permutation(node)):
            return [dims[each] for each in order]
        is_matmul = name == "matmul" and len(shape_of(operand(node, 1, "other"))) == 2
        if name in row_wise.ON_THE_LAST_DIM or is_matmul:
            shape = operand(node, 1, "normalized_shape") if name.endswith("norm") else 1
            count = 1 if isinstance(shape, int) else len(shape) if isinstance(shape, Sequence) else len(dims)
            return None if any(map(has_tokens, dims[-count:])) else dims
        return None

    def _along_a_dim(self, node: Node, dims: Sequence[Dim]) -> Sequence[Dim] | None:
        name, given = name_of(node), operand(node, 0, "tensors", first(node))
        # A cache starts as an empty vector, which `cat` ignores.
        parts = [x for x in given if not same(shape_of(x), [0])] if name in ("cat", "stack") else [given]
        if set(parts) != set(self._tokens_in(node)) or len({_marks(self._layouts[x].dims) for x in parts}) > 1:
            return None
        along = operand(node, row_wise.ALONG_A_DIM[name], "dim")
        along = list(along) if isinstance(along, tuple | list) else [along]
        if not along or not all(type(each) is int for each in along):
            return None
        example = example_of(node)
        rank = (example if is_tensor(node) else example[0]).dim()
        if name == "stack":
            return [*dims[: along[0] % rank], (), *dims[along[0] % rank :]]
        along = [each % len(dims) for each in along]
        if any(has_tokens(dims[each]) for each in along) and not (name == "cat" and len(parts) == 1):
            return None
        return [dim for index, dim in enumerate(dims) if rank == len(dims) or index not in along]

    def _broadcast(self, node: Node, operands: Iterable[Node], like: Layout | None = None) -> Sequence[Dim] | None:
        """Packs each operand that varies along the tokens of another, as RoPE's cos does."""
        operands = list(operands)
        own = [self._layouts[x] for x in operands if x in self._layouts]
        layout = like or max(own, key=lambda each: len(each.dims))
        if any(each.batch != layout.batch or _marks(each.dims) != _marks(layout.dims) for each in own):
            return None
        rank = max(len(layout.dims), *(len(shape_of(x)) for x in operands))
        dims = [()] * (rank - len(layout.dims)) + list(layout.dims)
        for x in (each for each in operands if each not in self._layouts):
            shape = [1] * (rank - len(shape_of(x))) + list(shape_of(x))
            if x in self._padded_biases:
                return None
            if any(has_tokens(dim) and not same([size], [1]) for dim, size in zip(dims, shape, strict=True)):
                node.replace_input_with(x, self._pack(x, Layout(layout.batch, filled(dims, shape)), node))
        return dims

    def _step(self, node: Node, step: Step) -> Sequence[Dim] | None:
        operands = [x for name in _ROW_OPERANDS.get(type(step), ()) if isinstance(x := getattr(step, name), Node)]
        tokens = self._tokens_in(node)
        if not set(tokens) <= set(operands) or operands[0] not in tokens:
            return None
        layout = self._layouts[operands[0]]
        if has_tokens(layout.dims[-1]) or (dims := self._broadcast(node, operands)) is None:
            return None
        if (dropout := getattr(step, "dropout", None)) and dropout.p:
            updated: Any = Step.at(node)
            updated.update(node, dropout=self._on_rows(dropout, operands[0], _width_dropped(node, step)))
        return dims

    def _on_rows(self, dropout: Dropout, x: Node, width: int) -> Dropout:
        """The dropout with the mask that it has on the padded tensor."""
        batch, dims = self._layouts[x]
        if [factor for dim in dims[:-1] for factor in dim if factor != 1] not in ([BATCH, LENGTH], [LENGTH]):
            raise Refusal("drops from a tensor that is not [batch, length, width]", may_mix=False)
        if (whole := dropout.global_size) is not None:
            sizes = example_of(whole) if isinstance(whole, Node) else [_value_of(each) for each in whole]
            if not same(sizes[1:], [*shape_of(x)[1:-1], width]):
                raise Refusal("is sharded along another dimension than its first", may_mix=False)
        return dropout._replace(rows=self._batches[batch].rows)

    def _attention(self, node: Node, step: Sdpa | FusedQkvSdpa) -> Layout:
        operands = (step.query, step.key, step.value) if isinstance(step, Sdpa) else (step.qkv,) * 3
        if not all(x in self._layouts and _is_for_attention(self._layouts[x], step) for x in operands):
            raise _attention_refusal()
        query, key, value = (self._layouts[x] for x in operands)
        if key.batch != value.batch or self._batches[query.batch].sizes[0] != self._batches[key.batch].sizes[0]:
            raise _attention_refusal()
        if isinstance(step, FusedQkvSdpa) and step.cos and step.sin:
            heads = Layout(query.batch, (query.dims[0], (1,), *query.dims[1:]))
            if self._broadcast(node, (step.cos, step.sin), heads) is None:
                raise _attention_refusal()
        for mask in (each for each in (step.mask, step.padding) if each in self._layouts):
            node.replace_input_with(mask, self._unpack(mask, node))
        queries, keys = self._batches[query.batch], self._batches[key.batch]
        sequences = Sequences(queries.offsets, keys.offsets, queries.starts, keys.starts, queries.length, keys.length)
        updated: Any = Step.at(node)
        updated.update(node, sequences=sequences)
        self.attentions[node] = query.batch, key.batch
        width = value.dims[-1] if isinstance(step, Sdpa) else (shape_of(node)[-1],)
        return Layout(query.batch, (*query.dims[:-1], width))

    def _stays_padded(self, node: Node) -> bool:
        """Leaves padded a bias that is made of each query or key alone, as DeBERTa's is."""
        name, tokens = name_of(node), self._tokens_in(node)
        if name == "matmul" and len(node.args) == 2:
            sides: Any = zip(node.args, (-1, -2), strict=True)
            summed = [self._layouts[x].dims[dim] for x, dim in sides if x in tokens]
            if any(map(has_tokens, summed)) or not self._padded_biases.isdisjoint(node.all_input_nodes):
                raise _mixes(node)
        elif self._padded_biases.isdisjoint(node.all_input_nodes):
            return False
        elif not (is_helper(node) or name in {*row_wise.POINTWISE, *row_wise.RESHAPES, "to", "transpose", "gather"}):
            raise _mixes(node)
        for x in tokens:
            node.replace_input_with(x, self._unpack(x, node))
        self._padded_biases.add(node)
        return True

    def _unpack_results(self, output: Node) -> int | None:
        results = self._tokens_in(output)
        memories = [memory.storages_of(x) for x in (*results, *(seed for seeds in self._seeds for seed in seeds))]
        if sum(map(len, memories)) != len(set().union(*memories)):
            raise Refusal("returns tensors that share memory", may_mix=False)
        given: Any = output.args[0]
        own = [
            x in results and self._layouts[x].batch == 0 and moves.has_tokens_first(self._layouts[x].dims)
            for x in given
        ]
        for x in results:
            if memory.is_fence(x) and len(x.users) == 1 and moves.has_tokens_first(self._layouts[x].dims):
                self._unpacked.pop(first(x), None)
                x.update_arg(0, self._unpack(first(x), x))  # Before the fence, it may join the last plan.
                continue
            readers = [user for user in x.users if user is not output and user is not self._unpacked.get(x)]
            self._unpacked.pop(x, None)
            padded = self._unpack(x, after := x.next)
            if is_contiguous(x) and not moves.has_tokens_first(self._layouts[x].dims):
                padded = call(after, "contiguous", padded, like=x)
            output.replace_input_with(x, padded)
            if readers and requires_grad(x):  # What leaves the block stays an ancestor of what follows.
                packed = self._pack(padded, self._layouts[x], after)
                for reader in readers:
                    reader.replace_input_with(x, packed)
        return own.index(True) if any(own) else None

    def _pack(self, x: Node, layout: Layout, before: Node) -> Node:
        sizes = sizes_of(layout.dims, *self._batches[layout.batch].sizes)
        is_constant = memory.base_of(x).op == "placeholder" and not requires_grad(x) and before is not self._start
        if not is_constant and moves.has_tokens_first(layout.dims) and list(sample_of(tuple(shape_of(x)))) == sizes:
            batch = self._batches[layout.batch]
            packed = call(before, take_rows, x, batch.rows, batch.inverse, False, like=x)
        else:
            packed = self._call(before, moves.pack_constant if is_constant else moves.pack, layout, x, like=x)
        self._layouts[packed] = layout
        return packed

    def _unpack(self, x: Node, before: Node) -> Node:
        if x not in self._unpacked:
            layout = self._layouts[x]
            if moves.has_tokens_first(layout.dims):
                batch = self._batches[layout.batch]
                self._unpacked[x] = call(before, take_rows, x, batch.inverse, batch.rows, True, like=x)
            else:
                self._unpacked[x] = self._call(before, moves.unpack, layout, x, like=x)
        return self._unpacked[x]

    def _call(self, before: Node, move: Any, layout: Layout, *x: Node, like: Node | None) -> Node:
        return call(before, move, *x, self._batches[layout.batch].packing, layout.dims, like=like)

    def _tokens_in(self, node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if each in self._layouts]


def _only_read_as_masks(graph: Graph) -> set[Node]:
    found: set[Node] = set()

    def is_mask_of(node: Node, user: Node) -> bool:
        step = Sdpa.at(user) or FusedQkvSdpa.at(user)
        return step is not None and node in (step.mask, step.padding) and user.args.count(node) == 1

    for node in reversed(graph.nodes):
        readers = [user for user in node.users if name_of(user) != "size"]
        if readers and all(user in found or is_mask_of(node, user) for user in readers):
            found.add(node)
    return found


def _is_cached_tail(node: Node) -> bool:
    """Whether it only gives a sliding window's cache the last of its `[batch, heads, length, width]` keys or values."""
    is_returned = all(user.op == "output" or (memory.is_fence(user) and _is_returned(user)) for user in node.users)
    return is_returned and is_tensor(first(node)) and len(shape_of(first(node))) == 4


def _is_returned(node: Node) -> bool:
    return all(user.op == "output" for user in node.users)


def _width_dropped(node: Node, step: Step) -> Any:
    return shape_of(step.x if isinstance(step, steps.Lora | steps.AddNorm) else node)[-1]


def _marks(dims: Sequence[Dim]) -> tuple[tuple[int, Dim], ...]:
    """The dimensions with tokens, counted from the last."""
    return tuple((index - len(dims), dim) for index, dim in enumerate(dims) if has_tokens(dim))


def _is_for_attention(layout: Layout, step: Step) -> bool:
    dims = layout.dims
    heads = dims[1:2] if isinstance(step, Sdpa) else ()
    is_batch_first = dims[0] in ((BATCH,), (1,)) and len(dims) == 3 + len(heads)
    return is_batch_first and dims[-2] == (LENGTH,) and not any(map(has_tokens, (*heads, dims[-1])))


def _attention_refusal() -> Refusal:
    return Refusal("has attention whose operands are not [batch, heads, length, width] of its tokens")


def _become(node: Node, method: str, sizes: list[int]) -> None:
    node.op, node.target, node.args, node.kwargs = "call_method", method, (first(node), sizes), {}


def _value_of(size: object) -> Any:
    return example_of(size) if isinstance(size, Node) else size


def _mixes(node: Node) -> Refusal:
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    return Refusal(f"may mix tokens in a call of `{name}`")
