"""Lets Dynamo capture a graph in the middle of a trace or an export, and tells which sizes that holds for."""

import builtins
import contextvars
import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Module, Parameter

from leanops._torch import capturing, fused_tracing, fusion, routing
from leanops._torch.graphs import example_of
from leanops._torch.isolation import Overrides, capture_lock
from leanops._torch.symbols import Symbols

_Result = TypeVar("_Result")
_PATCHED_BY_EXPORT = ((builtins, "max", max), (builtins, "min", min), (math, "pow", math.pow))


def outside_tracers(block: Module, is_export: bool, function: Callable[[], _Result]) -> _Result:
    """Calls the function where no tracer sees it. A new thread has none of their modes, and has gradients on."""

    def run() -> _Result:
        with capture_lock(), _outside_export(block) if is_export else nullcontext():
            return function()

    # All threads share an export's proxy mode, but only its own can take that off and put it back.
    with fused_tracing.without_proxies() if is_export else nullcontext(), ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, run).result()


@contextmanager
def _outside_export(block: Module) -> Iterator[None]:
    """Undoes what an export has changed for the whole process."""
    with fused_tracing.without_fx_patches(), _with_real_weights(block), Overrides() as overrides:
        overrides.set(fused_tracing.symbolic_trace, "CURRENT_PATCHER", None)  # Or Dynamo would put the patches back.
        overrides.set(fused_tracing.symbolic_trace, "_is_fx_tracing_flag", False)
        overrides.set(torch.compiler, "_is_exporting_flag", False)
        overrides.set(torch.compiler, "_is_compiling_flag", False)
        for owner, name, original in _PATCHED_BY_EXPORT:
            overrides.set(owner, name, original)
        yield


@contextmanager
def _with_real_weights(block: Module) -> Iterator[None]:
    """An export gives the block fake tensors, for which no guard holds. Empty ones take their places meanwhile."""
    real: dict[int, Tensor] = {}
    tables: list[Any] = [table for each in block.modules() for table in (each._parameters, each._buffers, vars(each))]
    fakes = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, fusion.FakeTensor)]
    with ExitStack() as undo:
        for table, name, fake in fakes:
            if id(fake) not in real and all(type(size) is int for size in fake.shape):
                empty = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
                real[id(fake)] = Parameter(empty, fake.requires_grad) if isinstance(fake, Parameter) else empty
            undo.callback(table.__setitem__, name, fake)
            table[name] = real.get(id(fake), fake)
        yield


@contextmanager
def keeping_function_modes() -> Iterator[None]:
    """If the captured code has entered a mode, Dynamo's code may end by putting back the capture's modes: none."""
    modes = capturing.function_modes()
    try:
        yield
    finally:
        for _ in capturing.function_modes():
            routing.pop_mode()
        for mode in modes:
            routing.push_mode(mode)


def example_size(size: Any) -> int | None:
    """What a tracer's size is for the example inputs. None if it depends on their values."""
    hint: int | None = size.node.hint if isinstance(size, torch.SymInt) else int(size)
    return hint


def formula_of(size: torch.SymInt) -> Hashable:
    """The same for all sizes that the guards make equal."""
    formula: Hashable = size.node.expr
    return formula


def own_symbol_of(size: torch.SymInt) -> Hashable:
    """The symbol that an input's size began as, whatever the guards have made of it."""
    symbol: Hashable = size.node._expr
    return symbol


def empty_in_order_of(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A dense tensor like x, whose dimensions lie in memory in the order of the example's."""
    strides = [example_size(each) or 0 for each in x.stride()]
    order = sorted(range(x.dim()), key=strides.__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@contextmanager
def without_data(graph: Graph) -> Iterator[None]:
    """Makes new tensors fake, as a captured graph's examples are. A call that fails on them logs nothing."""
    with _fake_mode_of(graph), Overrides() as overrides:
        overrides.set(logging.getLogger(fusion.FakeTensor.__module__), "disabled", True)
        yield


def _fake_mode_of(graph: Graph) -> Any:
    return next(each.fake_mode for each in map(example_of, graph.nodes) if hasattr(each, "fake_mode"))


def let_vary(tensor: Tensor, dims: Sequence[int]) -> None:
    """Has a capture take these sizes as symbols, for as long as the code allows."""
    for dim in dims:
        fused_tracing.maybe_mark_dynamic(tensor, dim)


class MarkedSymbols(Symbols):
    """Makes symbols of the sizes that `let_vary` has marked, and of no rate."""

    def __init__(self) -> None:
        super().__init__((), fixes_rates=True)
        self.has_fixed_slice = False
        """Whether a size became a number only since a symbol is taken to be 2 or more, as that of `x[:2]` does."""

    @contextmanager
    def chosen(self) -> Iterator[None]:
        """Surrounds the capture, inside the capture lock."""
        # The pass that adds assertions also has the graph read each size from the first input that seems to have it.
        with super().chosen(), capturing.config.patch(do_not_emit_runtime_asserts=True), Overrides() as overrides:
            run = functools.partial(self._run, capturing.utils.run_node)
            overrides.set_for_thread(capturing.utils, "run_node", run)
            yield

    def _run(self, run: Any, tracer: Any, node: Node, args: Any, *others: Any) -> Any:
        # Attention asks about sizes to choose its kernel. The recorded op chooses anew in each call.
        is_attention = "scaled_dot_product_attention" in str(node.target)
        with tracer.shape_env.suppress_guards() if is_attention else nullcontext():
            result = run(tracer, node, args, *others)
        # The graph will lack a slice of which the code reads only the size.
        if "getitem" in str(node.target) and isinstance(args[0], Tensor) and _may_take_two(args[1]):
            self.has_fixed_slice |= _count_symbols(result) < _count_symbols(args[0])
        return result


def _may_take_two(index: object) -> bool:
    slices = [each for each in (index if isinstance(index, tuple) else [index]) if isinstance(each, slice)]
    return any(type(end) is int and end == two for each in slices for end, two in ((each.start, -2), (each.stop, 2)))


def _count_symbols(x: Tensor) -> int:
    return sum(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in x.shape)


class SizeGuards:
    """What a capture has come to assume about the sizes of some of its tensors."""

    def __init__(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        mode = _fake_mode_of(graph)
        self._facts = mode.shape_env
        self._shapes = [mode.from_tensor(each, static_shapes=True).shape for each in tensors]

    def fixed(self) -> set[tuple[int, int]]:
        """The tensors and dimensions, by number, whose sizes began as symbols and can have only one value."""
        return {place for place, size in self._symbols() if size.is_number}

    def restricted(self, limits: Collection[int]) -> dict[tuple[int, int], str]:
        """The same for sizes under a guard that says more than that they are equal, differ, or keep to a limit."""
        found: dict[tuple[int, int], str] = {}
        for guard in (self._facts.simplify(each.expr) for each in self._facts.guards):
            relation = getattr(guard, "rel_op", None)
            if relation != "!=" and not (relation == "<=" and guard.lhs.is_Symbol and guard.rhs in limits):
                places = [place for place, size in self._symbols() if size.free_symbols & guard.free_symbols]
                found |= dict.fromkeys(places, str(guard))
        return found

    def _symbols(self) -> list[tuple[tuple[int, int], Any]]:
        sizes = (((index, dim), size) for index, shape in enumerate(self._shapes) for dim, size in enumerate(shape))
        return [(place, size.node.expr) for place, size in sizes if isinstance(size, torch.SymInt)]

    def hold(self, tensors: Sequence[Tensor]) -> bool:
        """Evaluates the guards on an export's own tensors, which makes them guards of that export."""
        pairs = zip((s for shape in self._shapes for s in shape), (s for x in tensors for s in x.shape), strict=True)
        symbols = [pair for pair in pairs if isinstance(pair[0], torch.SymInt)]
        return not symbols or bool(self._facts.evaluate_guards_for_args(*zip(*symbols, strict=True)))
