"""Runs a block's `forward` as a fused graph where it can. Otherwise the routed stock code runs, with the same masks."""

import enum
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from leanops._convert import methods
from leanops._convert.capture import blocks, checkpoints, fallbacks, tracing
from leanops._convert.capture.allow_list import TOO_LONG
from leanops._convert.capture.arguments import tensors_in
from leanops._convert.capture.graphs import NOTHING_TO_FUSE, Failure, Graph, Graphs, graphs_for
from leanops._convert.capture.integration import (
    INTEGRATIONS,
    Call,
    StandIn,
    UnexpectedResult,
    Unfusable,
    stand_in_for,
    unwrapping,
)
from leanops._convert.dropout import entrance, unconverted_rng
from leanops._convert.log import Reporter, Summary, listener
from leanops._convert.padding import skipping
from leanops._convert.state import place_of, state_of
from leanops._torch import MissingFromTorch, capturing, modules
from leanops._torch.capture import has_dispatch_mode
from leanops._torch.checkpoints import current_checkpoint

MOST_CAPTURES = 8
"""The recompile limit of one block in one situation. A block that needs more is taken to change with each call."""
_MOST_FAILURES = 2
"""After that many layers of a kind have failed, the others are not tried."""
_ONE_TOKEN = "it has one token and no gradients, as in a step of generation"
_WRITES_IN_CHECKPOINT = "it changes Python objects inside a checkpoint, whose recomputation must repeat that"
_FINAL_ERRORS = (torch.OutOfMemoryError, skipping.SkippedTooMuch)
"""The stock code would only hide these."""

_Mode = tuple[bool, bool]
"""Whether a block is training, and whether it has a stand-in. One that fails in one mode may well work in another."""


class State(enum.Enum):
    """How one call of a block runs."""

    FUSED = enum.auto()
    """As a graph."""
    SHORTCUT = enum.auto()
    """As an integration's function, since the block cannot be captured."""
    STOCK = enum.auto()
    """As the stock code, which the caller expects."""
    SUSPENDED = enum.auto()
    """As the stock code, with a warning, while a patch or a global hook lasts."""
    IN_PARTS = enum.auto()
    """As the stock code, with a warning. Its children are captured in its place."""
    FAILED = enum.auto()
    """As the stock code, after a failed capture. If that raises too, the input was bad. Otherwise IN_PARTS follows."""


class Decision(NamedTuple):
    """The state of a call, with what it needs."""

    state: State
    outcome: Summary | str
    """What is fused, or the fallback reason."""
    graph: Graph | None = None
    run: Callable[..., Any] | None = None
    """Takes the items of a `Call`. None for the stock code."""


class Kind:
    """What a model's blocks of one class share. Those that are `parts` of a block that has warned do not warn again."""

    def __init__(self, where: str, is_part: bool = False) -> None:
        self.report = Reporter(where, is_part)
        self.failures: Counter[tuple[_Mode, str]] = Counter()
        self.patch: Failure | None = None
        self.is_at_recompile_limit = False
        self.parts: dict[str, Kind] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Kind, (self.report.where, self.report.is_quiet)


class Capture:
    """Decides how each call of one block runs, and runs it. It holds no reference to the block."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self._graphs: Graphs | None = None
        self._last: Graph | None = None
        self._captured: dict[object, list[Graph]] = {}
        self._failures: dict[_Mode, str] = {}
        self._notes: dict[str, Any] = {}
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

    def run(self, stock: Callable[..., Any], block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the block's output. `stock(block, *args, **kwargs)` runs its routed stock code."""
        if self.sits_out(block, args):
            return stock(block, *args, **kwargs)
        given = (stock, block, args, kwargs)
        stand_in = stand_in_for(given, self._notes)
        call = stand_in.call if isinstance(stand_in, StandIn) else given
        mode = (block.training, call is not given)
        checkpoint, is_recomputing = current_checkpoint()
        if is_recomputing:
            repeat = checkpoints.next_path(checkpoint, block)
            if repeat is None or isinstance(stand_in, Unfusable):
                return stock(block, *args, **kwargs)
            try:
                output = repeat(*call)
            except UnexpectedResult:  # So it did in the forward pass.
                return stock(block, *args, **kwargs)
            return stand_in.finish(output) if stand_in else output

        if isinstance(stand_in, Unfusable):
            decision = Decision(State.STOCK if stand_in.is_expected else State.IN_PARTS, stand_in.reason)
        else:
            decision = self._decide(call, mode, checkpoint is not None)
        could_skip = listener.outcomes is not None and not self.kind.report.is_quiet  # A block's parts never do.
        if decision.state is State.FUSED and ((place := place_of(block)) or could_skip):
            decision = decision._replace(run=skipping.Visit(place, decision.run))
        if checkpoint is not None:
            checkpoints.note_path(checkpoint, block, decision.run)
        if decision.run is None:
            return self._run_stock(decision, given, mode)
        try:
            output = decision.run(*call) if listener.outcomes is None else _run_for_explain(decision, call)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if not _can_start_again(decision, error):
                raise
            failure = error.with_traceback(None)
        else:
            return stand_in.finish(output) if isinstance(stand_in, StandIn) else output
        # The stock code raises its own error if the input is bad. If it does not, the graph is at fault.
        output = self._run_stock(Decision(State.FAILED, f"its fused graph raised {failure!r}"), given, mode)
        self._drop(decision.graph)
        # A checkpoint has seen the graph's saved tensors too, and could not recompute them.
        if checkpoint is not None and not isinstance(failure, UnexpectedResult):
            raise failure
        return output

    def record(self, *call: Any) -> Any:
        """As `run`, under a tracer. Returns NotImplemented to have the stock code recorded."""
        return tracing.record(call, self._notes, self.kind.report)

    def _decide(self, call: Call, mode: _Mode, is_checkpointed: bool) -> Decision:
        if modules.has_global_hooks():  # A FLOP counter has some for one pass, which is no news.
            return Decision(State.STOCK if has_dispatch_mode() else State.SUSPENDED, "there are global module hooks")
        graph = self._last
        if graph is None or not graph.supports(call):
            self._graphs = self._graphs or graphs_for(call[1])
            found = self._graphs.find(call, graph) or self._capture(call, mode)
            if isinstance(found, Decision):
                return found
            self._last = graph = found
            self.kind.report.fused(call[1], graph.summary)
        if is_checkpointed and graph.trace.has_writes:
            return Decision(State.IN_PARTS, _WRITES_IN_CHECKPOINT)
        return Decision(State.FUSED, graph.summary, graph, graph.trace.run)

    def _capture(self, call: Call, mode: _Mode) -> Graph | Decision:
        """Makes a graph for a call that none supports, or decides how the call runs without one."""
        block, inputs = call[1], call[2:]
        for integration in INTEGRATIONS:
            integration.prepare(block)
        if reason := fallbacks.for_this_call(block, inputs):
            return Decision(State.STOCK, reason)
        if reason := self._earlier_failure(mode) or fallbacks.for_the_whole(block, inputs):
            for what, shortcut in filter(None, (each.shortcut(call) for each in INTEGRATIONS)):
                self.kind.report.fused(block, summary := Summary((what,), ()))
                return Decision(State.SHORTCUT, summary, run=shortcut)
            return Decision(State.IN_PARTS, reason)
        if (patch := self.kind.patch) is not None and patch.patched_code is not None and patch.patched_code.holds():
            return Decision(State.SUSPENDED, patch.reason)
        self._graphs = graphs_for(block)  # Its parameters may have new shapes.
        made = self._graphs.capture(call)
        if isinstance(made, Graph):
            captured = self._captured.setdefault((mode, _situation_of(inputs)), [])
            captured[:] = [made, *(each for each in captured if not each.trace.was_reset())]
            self.kind.is_at_recompile_limit |= len(captured) == MOST_CAPTURES
            return made
        self.kind.patch = made
        return Decision(State.FAILED if made.patched_code is None else State.SUSPENDED, made.reason)

    def _earlier_failure(self, mode: _Mode) -> str | None:
        if self.kind.is_at_recompile_limit:
            return f"it needed a new graph {MOST_CAPTURES} times, as one does whose numbers change with each call"
        failures = self.kind.failures.items()
        shared = (reason for (when, reason), count in failures if when == mode and count >= _MOST_FAILURES)
        return self._failures.get(mode) or next(shared, None)

    def _run_stock(self, decision: Decision, call: Call, mode: _Mode) -> Any:
        stock, block, args, kwargs = call
        state, reason = decision.state, str(decision.outcome)
        listener.note(block, reason)
        # Under a checkpoint or `explain`, the parts must run in this call as they will in the next.
        is_repeated = state is State.FAILED and (current_checkpoint()[0] is not None or listener.outcomes is not None)
        if state is State.IN_PARTS or is_repeated:
            self._attach_parts(block, reason)
        output = stock(block, *args, **kwargs)
        if state is State.FAILED:
            self._failures[mode] = reason
            self.kind.failures[mode, reason] += _MOST_FAILURES if TOO_LONG in reason else 1
            self._attach_parts(block, reason)
        if state is not State.STOCK and reason != NOTHING_TO_FUSE:
            self.kind.report.left(block, reason)
            skipping.note_stock(place_of(block), reason)
        return output

    def _drop(self, graph: Graph | None) -> None:
        self._last = None
        if self._graphs is not None and graph is not None:
            self._graphs.remove(graph)

    def _attach_parts(self, block: Module, reason: str) -> None:
        """From now on each is captured on its own, whenever the block runs its stock code."""
        if reason != NOTHING_TO_FUSE and not self._has_parts:
            self._has_parts = True
            names = {module: name for name, module in block.named_modules(prefix=self.kind.report.where.split()[0])}
            with unwrapping(parts := blocks.parts_of(block)):
                attach(parts, names, self.kind.parts, are_parts=True)


def _situation_of(inputs: object) -> object:
    """What an ordinary job changes, each time between a few values, and always at the cost of a graph."""
    tensors = tuple((x.dtype, x.requires_grad, *(size == 1 for size in x.shape)) for x in tensors_in(inputs))
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, tensors


def _run_for_explain(decision: Decision, call: Call) -> Any:
    """`explain` takes the summary's word for the ops in a graph."""
    run: Any = decision.run
    was_in_graph, listener.is_in_graph = listener.is_in_graph, decision.state is State.FUSED
    try:
        output = run(*call)
    finally:
        listener.is_in_graph = was_in_graph
    listener.note(call[1], decision.outcome)
    return output


def _can_start_again(decision: Decision, error: Exception) -> bool:
    """Whether a graph's op raised, and not the user's hook or signal handler, and no tensor has been written."""
    if isinstance(error, UnexpectedResult):
        return True
    if decision.graph is None or not decision.graph.is_functional or isinstance(error, _FINAL_ERRORS):
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    homes = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    return homes <= {"torch", "leanops", "None"}  # The graph's own code is in no module.


def attach(
    chosen: Iterable[Module],
    names: dict[Module, str],
    kinds: dict[str, Kind],
    are_parts: bool = False,
) -> dict[Module, str]:
    """Has these blocks captured from their next call on. Returns the reason for each that cannot be."""
    refused, by_class = {}, dict[str, list[Module]]()
    for block in chosen:
        if reason := methods.fallback_reason(block, ["forward"]) or _without_dynamo():
            refused[block] = reason
        elif capture_of(block) is None:
            by_class.setdefault(type(block).__name__, []).append(block)
    for name, layers in by_class.items():
        kind = kinds.setdefault(name, Kind(unconverted_rng.some_of(names[block] for block in layers), are_parts))
        for block in layers:
            entrance.wrap_forward(block).capture = Capture(kind)
    return refused


def capture_of(module: Module) -> Capture | None:
    """Returns the module's capture, or None unless it is a block."""
    return getattr(state_of(module), "capture", None)


def _without_dynamo() -> str | None:
    try:
        capturing.check()
        modules.check_fusion()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    return None
