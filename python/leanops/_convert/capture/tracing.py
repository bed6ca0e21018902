"""`leanops.fused_tracing`: under a tracer, a block runs a graph of public ops, for the tracer to record.

Dynamo cannot capture a tracer's tensors. It gets empty tensors like them, whose sizes are symbols wherever the recorded
program may get others. The graph then runs on the tracer's own tensors.
"""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import Module

from leanops._convert.capture import fallbacks
from leanops._convert.capture.allow_list import Refusal, is_trusted
from leanops._convert.capture.arguments import tensors_in
from leanops._convert.capture.graphs import NOTHING_TO_FUSE, Failure, Fuser, Graph, captured, graphs_for
from leanops._convert.capture.integration import INTEGRATIONS, Call, StandIn, Unfusable, stand_in_for
from leanops._convert.dropout.mode import Scope, is_exporting_onnx
from leanops._convert.log import Reporter
from leanops._torch import MissingFromTorch, modules
from leanops._torch.capture import Tracer, Wrapper
from leanops._torch.observer import Frame, Owner
from leanops._torch.tracers import (
    MarkedSymbols,
    SizeGuards,
    empty_in_order_of,
    example_size,
    keeping_function_modes,
    let_vary,
    outside_tracers,
)

_Dims = frozenset[tuple[int, int]]
"""Some dimensions of a call's tensors, each as the number of the tensor and that of the dimension."""
_Shapes = tuple[tuple[int, ...], ...]
_SIZE_READS = ("shape", "size", "numel", "nelement")
_MORE_THAN_A_HEAD = 16
"""Times the width of RoPE's cos and sin, however small a part of a head they cover."""


class _Recordable(NamedTuple):
    graph: Graph
    sizes: SizeGuards


@dataclass
class _Captures:
    """Those for the blocks of one class and size, on inputs of one shape."""

    recordables: list[_Recordable] = field(default_factory=list)
    failure: str | None = None


class _Context(threading.local):
    captures: dict[object, _Captures] | None = None
    """None outside `fused_tracing`."""


_context = _Context()


@contextmanager
def fused_tracing() -> Iterator[None]:
    """A context in which `torch.jit.trace` and `torch.export.export` record a converted model's fused ops.

    The program holds only public ops, and takes the sizes that the stock model's would. A block that cannot be recorded
    in this way is recorded as it is outside the context. The context holds for the present thread alone.
    """
    outer = _context.captures
    _context.captures = {} if outer is None else outer
    try:
        yield
    finally:
        _context.captures = outer


def record(given: Call, notes: dict[str, Any], report: Reporter) -> Any:
    """Returns the block's output under a tracer, or NotImplemented to have its stock code recorded."""
    is_jit, captures = torch.jit.is_tracing(), _context.captures
    if captures is None or not (is_jit or torch.compiler.is_exporting()) or is_exporting_onnx():
        return NotImplemented
    stand_in = stand_in_for(given, notes)
    stock, block, args, kwargs = call = stand_in.call if isinstance(stand_in, StandIn) else given
    try:
        if isinstance(stand_in, Unfusable):
            raise Refusal(stand_in.reason)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise Refusal("it runs under autocast, whose casts the ops would not record")
        inputs, (graph, sizes) = outside_tracers(block, not is_jit, lambda: _find_or_capture(call, is_jit, captures))
        if not (is_jit or sizes.hold(inputs.tensors)):
            raise Refusal("its graph does not hold for the export's sizes")
    except (Refusal, MissingFromTorch) as reason:
        if str(reason) != NOTHING_TO_FUSE:
            report.left(block, f"{reason}, so the tracer records its stock code")
        return NotImplemented
    report.fused(block, graph.summary)
    with Scope(None), keeping_function_modes():
        output = graph.trace.run(stock, block, args, kwargs)
    return stand_in.finish(output) if isinstance(stand_in, StandIn) else output


class _Inputs:
    """A call's tensors, with the shapes for their capture, and the dimensions that the recorded program lets vary."""

    def __init__(self, arguments: Any, is_jit: bool) -> None:
        found = tensors_in((arguments[0], *arguments[1].values()), only=(tuple,))
        self.tensors = list({id(each): each for each in found}.values())
        if not self.tensors or not all(each.is_cpu or each.is_cuda for each in self.tensors):
            raise Refusal("its inputs are not tensors on the CPU or a GPU")
        shapes: list[Any] = [tuple(map(example_size, each.shape)) for each in self.tensors]
        if any(None in shape or 0 in shape for shape in shapes):
            raise Refusal("an input is empty, or its size depends on values")
        # An export says which sizes vary. In a trace any may, and of a size of 1 one can only guess.
        if is_jit and any(1 in shape[1:] for index, shape in enumerate(shapes) if index == 0 or len(shape) < 4):
            raise Refusal("an input has a length of 1 in the example")
        self.given_shapes: _Shapes = tuple(shapes)
        if is_jit:  # Dynamo would fix a first size of 1, which may be a batch's.
            unused = (size for size in itertools.count(2) if all(size not in shape for shape in shapes))
            batch = shapes[0][0] if shapes[0] and shapes[0][0] > 1 else next(unused)
            shapes = [(batch, *shape[1:]) if shape[:1] == (1,) else shape for shape in shapes]
        self.shapes: _Shapes = tuple(shapes)
        self.varying: _Dims = frozenset(
            (index, dim)
            for index, shape in enumerate(self.shapes)
            for dim, size in enumerate(shape)
            if (size > 1 if is_jit else isinstance(self.tensors[index].size(dim), torch.SymInt))
        )

    def blanks(self, shapes: _Shapes, varying: _Dims = frozenset()) -> list[Tensor]:
        """Tensors without values, for Dynamo."""
        blanks = []
        for index, (x, shape) in enumerate(zip(self.tensors, shapes, strict=True)):
            blanks.append(empty_in_order_of(x, shape))
            let_vary(blanks[-1], [dim for owner, dim in varying if owner == index])
        return blanks

    def replaced(self, call: Call, others: Sequence[Tensor]) -> Any:
        """The call with another tensor for each. It looks into tuples alone, as the block may edit other containers."""
        stock, block, args, kwargs = call
        by_id = dict(zip(map(id, self.tensors), others, strict=True))

        def swapped(tree: Any) -> Any:
            return tuple(map(swapped, tree)) if type(tree) is tuple else by_id.get(id(tree), tree)

        return stock, block, swapped(args), {name: swapped(each) for name, each in kwargs.items()}


def _find_or_capture(call: Call, is_jit: bool, known: dict[object, _Captures]) -> tuple[_Inputs, _Recordable]:
    _, block, *arguments = call
    for integration in INTEGRATIONS:
        integration.prepare(block)
    if modules.has_global_hooks():
        raise Refusal("there are global module hooks")
    if reason := fallbacks.for_the_whole(block, arguments):
        raise Refusal(reason)
    inputs = _Inputs(arguments, is_jit)
    kind = graphs_for(block), block.training, is_jit, inputs.given_shapes, inputs.varying
    captures = known.setdefault(kind, _Captures())
    blank_call = inputs.replaced(call, inputs.blanks(inputs.shapes))
    for each in captures.recordables:
        if each.graph.supports(blank_call):
            return inputs, each
    if captures.failure is None:
        made = _capture(call, inputs, inputs.varying, is_jit)
        if isinstance(made, _Recordable):
            captures.recordables.append(made)
            return inputs, made
        captures.failure = made.reason
    raise Refusal(captures.failure)


def _capture(call: Call, inputs: _Inputs, varying: _Dims, is_jit: bool) -> _Recordable | Failure:
    from leanops._convert.patterns.other_sizes import are_alike  # Only a program that captures needs the patterns.

    blanks = inputs.blanks(inputs.shapes, varying)
    fuser, symbols = _PublicFuser(call[1], blanks, is_jit), MarkedSymbols()
    made = captured(Tracer(), fuser, inputs.replaced(call, blanks), symbols)
    if fuser.widths:  # Patterns need those as numbers.
        if any(_outline_for(call, inputs, shapes) is not None for shapes in _wider(inputs.shapes, fuser.widths)):
            return Failure("its graph would hold for one width alone, and its code takes others")
        return _capture(call, inputs, varying.difference(fuser.widths), is_jit)
    if not isinstance(made, Graph):
        return made
    if is_jit and symbols.has_fixed_slice:
        return Failure("it takes two entries of a dimension that may have one")
    given = inputs.given_shapes
    if given != inputs.shapes and not are_alike(fuser.outline, _outline_for(call, inputs, given)):
        return Failure("it treats a batch of one apart")
    return _Recordable(made, fuser.sizes)


def _wider(shapes: _Shapes, factors: dict[tuple[int, int], int]) -> Iterator[_Shapes]:
    """For each width, the shapes with that one multiplied. Dimensions of one size may have to change together."""
    sizes = {place: shapes[place[0]][place[1]] for place in factors}
    for width in set(sizes.values()):
        new = width * max(factor for place, factor in factors.items() if sizes[place] == width)
        yield tuple(
            tuple(new if sizes.get((index, dim)) == width else size for dim, size in enumerate(shape))
            for index, shape in enumerate(shapes)
        )


def _outline_for(call: Call, inputs: _Inputs, shapes: _Shapes) -> object:
    """The outline of the block's code at just these shapes. None if it fails there."""
    outliner = _Outliner()
    captured(Tracer(), outliner, inputs.replaced(call, inputs.blanks(shapes)), MarkedSymbols())
    return outliner.outline


class _Outliner(Fuser):
    """Ends a capture once it has seen the graph."""

    outline: object = None

    def edit(self, graph: fx.Graph, inputs: Sequence[object]) -> Wrapper:
        from leanops._convert.patterns.other_sizes import outline_of

        self.outline = outline_of(graph)
        raise Refusal(NOTHING_TO_FUSE)


class _PublicFuser(Fuser):
    """Refuses a graph that would not serve all the calls that the stock code's program serves."""

    sizes: SizeGuards
    outline: object

    def __init__(self, block: Module, blanks: list[Tensor], is_jit: bool) -> None:
        super().__init__()
        self._blanks, self._is_jit = blanks, is_jit
        attributes = (each for module in block.modules() for each in vars(module).values())
        self._known = set(map(id, (*blanks, *block.parameters(), *block.buffers(), *attributes)))
        self.widths: dict[tuple[int, int], int] = {}
        """The dimensions that seem to take only one size, each with a multiple that must fail. They end the capture."""

    def read_attribute(self, frame: Frame, owner: Owner, name: str) -> None:
        from leanops._convert.patterns.other_sizes import may_follow_a_one

        super().read_attribute(frame, owner, name)
        if name == "requires_grad" and not is_trusted(frame):
            self._refuse(frame, "it reads requires_grad")
        if self._is_jit and name in _SIZE_READS and owner.node and may_follow_a_one(owner.node):
            self._refuse(frame, "it reads a size that is 1 in the example, and would keep that 1")

    def use(self, frame: Frame, value: object, home: str) -> bool:
        if isinstance(value, Tensor) and value.dim() and id(value) not in self._known:  # Its sizes would be fixed.
            self._refuse(frame, "it reads a tensor that is not its own, an argument, or in a tuple")
        return super().use(frame, value, home)

    def _check(self, frame: Frame, value: Any) -> None:
        super()._check(frame, value)
        is_harmless = any(each.may_ask_if_compiling(frame.module, frame.code.co_name) for each in INTEGRATIONS)
        if (value is torch.jit.is_tracing or value is torch.is_grad_enabled) and not is_harmless:
            self._refuse(frame, f"it asks {value.__name__}()")

    def edit(self, graph: fx.Graph, inputs: Sequence[object]) -> Wrapper:
        from leanops._convert.patterns import broadcasts, other_sizes, public_ops

        self.check_graph(graph, inputs)
        self.sizes = SizeGuards(graph, self._blanks)
        self.outline = other_sizes.outline_of(graph)
        if not all(_may_be_width(self._blanks[index], dim) for index, dim in self.sizes.fixed()):
            self._refuse(None, "its graph would hold for one batch size or length alone")
        if self._is_jit:
            self._check_sizes(public_ops.table_lengths(graph))
            if other_sizes.may_squeeze_a_symbol(graph):
                self._refuse(None, "it squeezes a dimension whose size varies")
        if reason := public_ops.fallback_reason(graph):
            self._refuse(None, reason)
        probes = broadcasts.Probes(graph) if self._is_jit else None
        self.summary = public_ops.fuse(graph)
        if not self.summary.fused:
            raise Refusal(NOTHING_TO_FUSE)
        if probes:
            probes.mend()
        return lambda function: function

    def _check_sizes(self, limits: set[int]) -> None:
        """An export takes the guards over, but a trace has none."""
        restricted = self.sizes.restricted(limits)
        # Slicing by another input's width, as partial RoPE does, only restricts that.
        widths = {(index, dim) for index, dim in restricted if index and _may_be_width(self._blanks[index], dim)}
        if restricted and not widths:  # Once a width is a number, its guards on other sizes may go too.
            self._refuse(None, f"its graph would hold only for sizes that meet {next(iter(restricted.values()))}")
        self.widths = dict.fromkeys(self.sizes.fixed(), 2) | dict.fromkeys(widths, _MORE_THAN_A_HEAD)
        if self.widths:
            self._refuse(None, "it needs another capture")


def _may_be_width(x: Tensor, dim: int) -> bool:
    """Whether the dimension may count features, or else heads or channels."""
    return (dim == x.dim() - 1 and (x.is_floating_point() or x.is_complex())) or (dim, x.dim()) == (1, 4)
