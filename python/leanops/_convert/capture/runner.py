"""Runs a block's `forward` as a fused graph where it can. Otherwise the routed stock code runs, with the same masks."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture import blocks, checkpoints, fallbacks
from leanops._convert.capture.graphs import NOTHING_TO_FUSE, Call, Graph, Graphs, graphs_for
from leanops._convert.capture.watched_code import WatchedCode
from leanops._convert.dropout import entrance, unconverted_rng
from leanops._convert.integrations import kv_cache, peft_layers
from leanops._convert.log import Reporter, Summary, listener
from leanops._convert.state import state_of
from leanops._torch import MissingFromTorch, capturing, modules
from leanops._torch.capture import reason_for
from leanops._torch.checkpoints import current_checkpoint

MOST_CAPTURES = 12
"""For one block. Each takes seconds, so one that needs more is taken to change on every call."""
_MOST_FAILURES = 2
"""After that many layers of a kind have failed, the others are not tried."""
_ADAPTERS = Summary(("LoRA",), ())
_GENERATES = "it is generating from a key-value cache"
_ONE_TOKEN = "it has one token and no gradients, as in a step of generation"
_ODD_CACHE = "its key-value cache holds tokens, or is of a kind that leanops does not know (try use_cache=False)"

_Mode = tuple[bool, bool]
"""Whether a block is training, and whether it has a cache. One that fails in one mode may well work in another."""


class _Thread(threading.local):
    stock_block: Module | None = None
    """The block whose next call must run its stock code."""


_thread = _Thread()


class Kind:
    """What a model's blocks of one class share. Those that are `parts` of a block that has warned do not warn again."""

    def __init__(self, where: str, is_part: bool = False) -> None:
        self.report = Reporter(where, is_part)
        self.failures: Counter[tuple[_Mode, str]] = Counter()
        self.is_restless = False
        self.parts: dict[str, Kind] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kind, (self.report.where, self.report.is_quiet)


class Capture:
    """A block's own state, kept in its route. Its methods return NotImplemented when the stock code must run."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self._graphs: Graphs | None = None
        self._last: Graph | None = None
        self._captured: list[Graph] = []
        self._failures: dict[_Mode, str] = {}
        self._patched: WatchedCode | None = None
        self._layer: int | None = None
        self._has_parts = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Capture, (self.kind,)

    def sits_out(self, block: Module, args: tuple[Any, ...]) -> bool:
        """Whether the call is a step of generation, which would spend more on its guards than it gains."""
        if torch.is_grad_enabled() or not args or type(x := args[0]) is not Tensor or x.is_nested:
            return False
        if x.ndim != 3 or x.shape[1] != 1:
            return False
        listener.note(block, _ONE_TOKEN)
        return True

    def run(self, forward: Callable[..., Any], block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's output."""
        if _thread.stock_block is block:
            _thread.stock_block = None
            return NotImplemented
        if self.sits_out(block, args):
            return NotImplemented
        call = (forward, block, args, kwargs)
        cache = kv_cache.find(args, kwargs)
        if cache is None:
            return self._run(call, call)
        if self._layer is None:
            self._layer = kv_cache.layer_of(block)
        if (stand_in := kv_cache.stand_in(cache, self._layer)) is None:
            return self._give_up(block, _ODD_CACHE) if block.training else self._leave(block, _GENERATES)
        swapped = kv_cache.swapped
        output = self._run((forward, block, swapped(args, cache, stand_in), swapped(kwargs, cache, stand_in)), call)
        if output is not NotImplemented:
            stand_in.fill(cache)
        return swapped(output, stand_in, cache)

    def _run(self, call: Call, given: Call) -> Any:
        """`call` is the `given` one, with a stand-in for its cache."""
        block = call[1]
        checkpoint, is_recomputing = current_checkpoint()
        if is_recomputing:
            repeat = checkpoints.next_path(checkpoint, block)
            return NotImplemented if repeat is None else repeat(*call)
        graph = self._last
        path: Callable[..., Any] | None = None
        if modules.has_global_hooks():
            output = self._leave(block, "there are global module hooks", warns=True)
        elif (graph is not None and graph.serves(call)) or (graph := self._find(call, graph)) is not None:
            output = graph.run(*call) if listener.outcomes is None else self._run_aloud(graph, call)
            path = graph.run
        else:
            output, path = self._run_anew(call, given, checkpoint is not None)
        if checkpoint is not None:
            checkpoints.note_path(checkpoint, block, path)
        return output

    def _find(self, call: Call, tried: Graph | None) -> Graph | None:
        self._graphs = self._graphs or graphs_for(*call[:2])
        graph = self._graphs.find(call, tried)
        if graph is not None:
            self._last = graph
            self.kind.report.fused(call[1], graph.summary)
        return graph

    def _run_aloud(self, graph: Graph, call: Call) -> Any:
        """For `explain`, which takes the summary's word for the ops in a graph."""
        listener.is_in_graph = True
        try:
            output = graph.run(*call)
        finally:
            listener.is_in_graph = False
        listener.note(call[1], graph.summary)
        return output

    def _run_anew(self, call: Call, given: Call, is_checkpointed: bool) -> tuple[Any, Callable[..., Any] | None]:
        """For a call that no graph serves: the output, and the function that would compute it again."""
        block, inputs, mode = call[1], call[2:], (call[1].training, call is not given)
        peft_layers.convert_late_dropouts(block)
        if reason := fallbacks.passing(inputs, is_checkpointed):
            return self._leave(block, reason), None
        if reason := self._failure(mode) or fallbacks.in_parts(block, inputs):
            if reason == fallbacks.LAZY:
                return self._leave(block, reason), None
            return self._leave_to_parts(call, reason)
        if self._patched is not None and self._patched.is_unchanged():
            return self._leave_patched(block), None
        self._graphs = graphs = graphs_for(*call[:2])  # Its parameters may have new shapes.
        with capturing.lock:  # Another thread may be capturing the same graph.
            graph = graphs.find(call, None) or self._capture(call, graphs)
        if graph is None:
            return self._leave_patched(block), None
        if isinstance(graph, str):
            return self._fail(given, mode, graph), None
        try:
            output = self._run_aloud(graph, call)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            # A write, or a tensor that was saved for a checkpoint, cannot be taken back.
            if is_checkpointed or not graph.is_functional or isinstance(error, torch.OutOfMemoryError):
                raise
            graphs.remove(graph)
            reason = f"its fused graph raised {error!r}"
        else:
            self._keep(graph, block)
            return output, graph.run
        return self._fail(given, mode, reason), None

    def _capture(self, call: Call, graphs: Graphs) -> Graph | str | None:
        """A new graph, or why there is none. None if torch's code has been patched."""
        code = WatchedCode(call[1])
        try:
            graph = None if code.patched else Graph(graphs.tracer, code, call)
        except Exception as error:
            cause = reason_for(error)
            return cause if cause == NOTHING_TO_FUSE else f"it could not be captured: {cause}"
        if graph is None or code.patched:
            self._patched = code
            return None
        if not graph.serves(call):
            return "Dynamo's guards do not hold even for the call that they were made for"
        graphs.add(graph)
        return graph

    def _keep(self, graph: Graph, block: Module) -> None:
        self._last, self._captured = graph, [graph, *(each for each in self._captured if not each.trace.was_reset())]
        self.kind.is_restless |= len(self._captured) == MOST_CAPTURES
        self.kind.report.fused(block, graph.summary)

    def _failure(self, mode: _Mode) -> str | None:
        """Why not to try again."""
        if self.kind.is_restless:
            return f"it needed a new graph {MOST_CAPTURES} times, as one does whose numbers change with each call"
        failures = self.kind.failures.items()
        shared = (reason for (when, reason), count in failures if when == mode and count >= _MOST_FAILURES)
        return self._failures.get(mode) or next(shared, None)

    def _fail(self, given: Call, mode: _Mode, reason: str) -> Any:
        """Runs the stock code first. If that raises too, the fault is the caller's, and the block gets another try."""
        forward, block, args, kwargs = given
        if current_checkpoint()[0] is not None or listener.outcomes is not None:
            self._attach_parts(block, reason)  # They must run in this call as they will in the next.
        _thread.stock_block = block
        try:
            output = forward(block, *args, **kwargs)
        finally:
            _thread.stock_block = None
        self._failures[mode] = reason
        self.kind.failures[mode, reason] += 1
        self._give_up(block, reason)
        return output

    def _leave_to_parts(self, call: Call, reason: str) -> tuple[Any, Callable[..., Any] | None]:
        if (output := _run_adapters(*call)) is NotImplemented:
            return self._give_up(call[1], reason), None
        self.kind.report.fused(call[1], _ADAPTERS)
        listener.note(call[1], _ADAPTERS)
        return output, _run_adapters

    def _give_up(self, block: Module, reason: str) -> Any:
        self._attach_parts(block, reason)
        return self._leave(block, reason, warns=reason != NOTHING_TO_FUSE)

    def _attach_parts(self, block: Module, reason: str) -> None:
        """From now on each is captured on its own, whenever the block runs its stock code."""
        if reason != NOTHING_TO_FUSE and not self._has_parts:
            self._has_parts = True
            names = {module: name for name, module in block.named_modules(prefix=self.kind.report.where.split()[0])}
            attach(blocks.parts_of(block), names, self.kind.parts, are_parts=True)

    def _leave_patched(self, block: Module) -> Any:
        return self._leave(block, f"{self._patched and self._patched.patched} has been patched", warns=True)

    def _leave(self, block: Module, reason: str, warns: bool = False) -> Any:
        if warns:
            self.kind.report.left(block, reason)
        listener.note(block, reason)
        return NotImplemented


def attach(
    chosen: Iterable[Module],
    names: dict[Module, str],
    kinds: dict[str, Kind],
    are_parts: bool = False,
) -> dict[Module, str]:
    """Has these blocks captured from their next call on. Returns the reason for each that cannot be."""
    refused, by_class = {}, dict[str, list[Module]]()
    for block in chosen:
        if reason := methods.obstacle(block, ["forward"]) or _without_dynamo():
            refused[block] = reason
        elif capture_of(block) is None:
            by_class.setdefault(type(block).__name__, []).append(block)
    for name, layers in by_class.items():
        kind = kinds.setdefault(name, Kind(unconverted_rng.some_of(names[block] for block in layers), are_parts))
        for block in layers:
            entrance.wrap_forward(block).capture = Capture(kind)
    return refused


def capture_of(module: Module) -> Capture | None:
    """None unless the module is a block."""
    return getattr(state_of(module), "capture", None)


def _without_dynamo() -> str | None:
    try:
        capturing.check()
        modules.check_fusion()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    return None


def _run_adapters(_forward: object, block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return peft_layers.run(block, args, kwargs)
