"""`leanops.convert`."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch.nn import Module

from leanops._convert import methods, rules
from leanops._convert.capture import blocks, runner
from leanops._convert.capture.integration import unwrapping
from leanops._convert.dropout import entrance, unconverted_rng
from leanops._convert.dropout.condition import NEVER, DropoutCondition, follow
from leanops._convert.dropout.scan import Scanner
from leanops._convert.integrations import loss_function
from leanops._convert.layers.attention import ATTENTION
from leanops._convert.layers.replacing import add_sdpa, replace_forward
from leanops._convert.logits.heads import heads_of
from leanops._convert.logits.tensor import missing_from_torch
from leanops._convert.padding import stacks
from leanops._convert.rules import Verdict
from leanops._convert.state import (
    ATTRIBUTE,
    STOCK_CLASS,
    ModelState,
    ModuleState,
    Paths,
    Replacement,
    is_converted,
    is_fused_layer,
    replacement_of,
    state_of,
)

Model = TypeVar("Model", bound=Module)
Verdicts = dict[Module, Verdict]
Conditions = dict[str, DropoutCondition]

_MANY_MODULES = 8
"""A child of this size is spared its parent's mode, which costs host time in each of its calls."""


def convert(model: Model, *, portable: bool = False, skip_padding: bool = False, lazy_logits: bool = False) -> Model:
    """Speeds up a model in place, and returns it.

    Every dropout becomes leanops': modules, and the functions that a module's own code calls, attention among them.
    Each block is fused at its first call. Modules and parameters stay the same objects, of the same classes, under the
    same names. The logger "leanops" tells what was done (INFO), and what was left and why (WARNING). A call that raises
    changes nothing.

    Args:
        model: Any module.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
        skip_padding: Run stacks of layers on a batch's real tokens alone. Outputs at padded positions are then finite
            and otherwise unspecified, and backward raises if a gradient reaches one.
        lazy_logits: Compute a head's loss without its logits, and those only if they are read before backward.

    A later call may turn on either of the last two, and only `restore` turns them off.
    """
    if not isinstance(model, Module):
        raise TypeError(f"leanops.convert: model must be a torch.nn.Module, but got {type(model).__name__}")
    names = {module: name for name, module in model.named_modules(prefix="model")}
    verdicts = {module: verdict for module in names if (verdict := rules.verdict_for(module))}
    originals = [(module, type(module), dict(vars(module)), copy.copy(state_of(module))) for module in names]
    scanner, shared, unwrapped = Scanner(), ModelState(), ExitStack()

    def record(module: Module) -> ModuleState:
        return methods.attach(module, ModuleState(names[module], shared, bool(portable)))

    try:
        unwrapped.enter_context(unwrapping(names))
        for module, verdict in verdicts.items():
            if not isinstance(verdict, str):
                methods.detach(module)  # An earlier call may have routed it, for a reason that has gone since.
            if isinstance(verdict, Replacement):
                replace_forward(module, verdict, record(module))
            elif isinstance(verdict, type):
                vars(module)[STOCK_CLASS], module.__class__ = type(module), verdict
                if len(rules.parts_of(verdict)) > 1:
                    record(module)  # Pickle cannot find a joined class by name.
        apart = {module for module in names if _runs_apart(module, verdicts.get(module))}
        heads = _lazy_heads(model, apart, bool(lazy_logits))
        chosen = _blocks_around(heads, model, apart)
        routes = _plan_routes(list(names), verdicts, scanner, set(chosen), bool(portable), heads)
        for module, conditions in routes.items():
            route(module, record(module), conditions, scanner.draws_of(module).calls_sdpa)
        new = [module for module in chosen if not runner.capture_of(module)]
        unrecorded = [module for module in new if state_of(module) is None]
        refused = runner.attach(new, names, shared.kinds)
        for module in new:
            if module not in refused:
                (state := record(module)).is_block = True
                if module in unrecorded:
                    state.name, state.model, state.portable = names[module], shared, bool(portable)
        for module, paths in heads.items():
            record(module).lazy_weights = paths
        for module in names:
            if (own := state_of(module)) is not None and not own.methods.keys() <= vars(module).keys():
                methods.rebind(module)  # Someone has deleted a patch of theirs, and ours with it.
        if skip_padding:
            _place_blocks(names)
        unwrapped.close()
    except BaseException:
        unwrapped.close()
        for module, cls, attributes, before in originals:
            if type(module) is not cls:
                module.__class__ = cls
            vars(module).clear()
            vars(module).update(attributes, **({} if before is None else {ATTRIBUTE: before}))
        raise
    # A lone layer of torch's has little to gain, and `explain` still names it.
    worth_telling: Verdicts = {module: why for module, why in refused.items() if not blocks.is_torchs_layer(module)}
    _report(names, worth_telling | verdicts, routes, [module for module in new if module not in refused])
    if portable:
        unconverted_rng.warn_of_torchs_rng(model, "convert", "which is not portable", scanner)
    return model


def route(module: Module, state: ModuleState, conditions: Mapping[str, DropoutCondition], calls_sdpa: bool) -> None:
    """Wraps the methods that `conditions` names. One of transformers' modules that `calls_sdpa` gets an `sdpa`."""
    entrance.route(module, conditions)
    if "loss_function" in conditions:
        loss_function.wrap(module)
    is_attention = calls_sdpa and "config" in vars(module) and "forward" in conditions and not hasattr(module, "sdpa")
    if is_attention or state.sdpa is not None:
        rates = (follow(module, path) for path in conditions["forward"].rates)
        add_sdpa(module, state, next((rate for rate in rates if isinstance(rate, float) and 0 <= rate <= 1), 0.0))


def _place_blocks(names: dict[Module, str]) -> None:
    layers = {module for module in names if _runs_apart(module, None)}
    known = {each for each in layers if not any(replacement_of(each).unfused_parts(each))}  # type: ignore[union-attr]
    for module, place in stacks.places_in(names, known):
        if (state := state_of(module)) is not None and (state.is_block or module in layers):
            state.place = place


def _runs_apart(module: Module, verdict: object) -> bool:
    """Torch's transformer layers fuse themselves, and a module that a rule has refused is left alone."""
    return (is_fused_layer(module) and replacement_of(module) is not ATTENTION) or isinstance(verdict, rules.Refusal)


def _lazy_heads(model: Module, apart: set[Module], is_asked: bool) -> dict[Module, Paths]:
    """The modules whose logits are to be lazy, because this call or an earlier one has asked for that."""
    earlier = {each: state.lazy_weights for each in model.modules() if (state := state_of(each)) and state.lazy_weights}
    if not (is_asked or earlier):
        return {}
    found = {} if missing_from_torch() else heads_of(model, blocks.blocks_of(model, apart))
    heads = {
        each: paths
        for each, paths in found.items()
        if each not in apart and not methods.fallback_reason(each, ["forward"])
    }
    if not (heads or earlier):
        reason = missing_from_torch() or "it found no head that is a plain nn.Linear or an embedding table"
        unconverted_rng.logger.warning("leanops.convert: lazy_logits has no effect, because %s", reason)
    return heads | earlier


def _blocks_around(heads: Mapping[Module, Paths], model: Module, apart: set[Module]) -> list[Module]:
    """The model's blocks. A graph would compute a lazy head's logits, so a block that holds one is one no more."""
    holders = {follow(head, path[:-1]) for head, paths in heads.items() for path in paths}
    for module in model.modules() if holders else ():
        if (state := state_of(module)) and module not in holders and not holders.isdisjoint(module.modules()):
            state.capture, state.is_block = None, False
    return [*blocks.blocks_of(model, apart | holders), *(head for head in heads if head in holders)]


def _is_routed(module: Module) -> bool:
    return (state := state_of(module)) is not None and bool(state.conditions)


def _drops(conditions: Conditions, portable: bool) -> bool:
    return any(each.in_training or (each.per_sample and portable) for each in conditions.values())


def _plan_routes(
    modules: list[Module],
    verdicts: Verdicts,
    scanner: Scanner,
    captured: set[Module],
    portable: bool,
    heads: Iterable[Module],
) -> dict[Module, Conditions]:
    """The methods to wrap. Adds to `verdicts` why each dropout that stays does."""
    routes: dict[Module, Conditions] = {}
    open_modules = [
        module
        for module in modules
        if not (replacement_of(module) or _is_routed(module) or isinstance(module, torch.jit.ScriptModule))
    ]
    for module in open_modules:
        if isinstance(verdicts.get(module), rules.Refusal):
            continue
        if unconverted_rng.drops_in_kernel(module):
            verdicts[module] = "its dropout is inside torch's kernel"
        if conditions := scanner.draws_of(module).conditions:
            if not (reason := methods.fallback_reason(module, conditions)):
                routes[module] = conditions
            elif _drops(conditions, portable):
                verdicts[module] = reason
    for module in heads:
        if module not in captured:  # The mode finds its GEMM.
            routes[module] = {"forward": NEVER, **getattr(state_of(module), "conditions", {}), **routes.get(module, {})}
    within_blocks, can_wrap = {each for block in captured for each in block.modules()}, set(open_modules)
    for module in [module for module in routes if module not in within_blocks]:
        for child in filter(can_wrap.__contains__, called_children(module)):
            inside = list(child.modules())
            has_blocks = any(is_fused_layer(each) or each in captured for each in inside)
            is_large = len(inside) >= _MANY_MODULES and child not in verdicts
            if (has_blocks or is_large) and not methods.fallback_reason(child, ["forward"]):
                routes[child] = {"forward": NEVER, **routes.get(child, {})}
    return routes


def called_children(module: Module) -> Iterator[Module]:
    """Its children, with the items of each `ModuleList` or the like in that one's place."""
    for child in module.children():
        yield from [child] if blocks.is_called(child) else called_children(child)


def _report(names: dict[Module, str], verdicts: Verdicts, routes: dict[Module, Conditions], new: list[Module]) -> None:
    unconverted_rng.log_grouped(
        "convert",
        (
            (level, outcome, name)
            for module, name in names.items()
            for level, outcome in _outcomes(module, verdicts.get(module), routes.get(module, {}))
        ),
    )
    if not (verdicts or routes or new):
        level = logging.INFO if any(map(is_converted, names)) else logging.WARNING
        unconverted_rng.logger.log(level, "leanops.convert: found nothing to convert")
    elif not any(is_fused_layer(module) or runner.capture_of(module) for module in names):
        unconverted_rng.logger.info("leanops.convert: found no block to fuse")


def _outcomes(module: Module, verdict: Verdict | None, conditions: Conditions) -> Iterator[tuple[int, str]]:
    kind, state = type(module).__name__, state_of(module)
    is_routed = _drops(conditions, state is not None and state.portable)
    if isinstance(verdict, str):
        outcome = f"did not fuse {kind}" if is_routed else f"left {kind} as it was"
        yield logging.WARNING, f"{outcome}, because {verdict}"
    elif isinstance(verdict, Replacement):
        yield logging.INFO, f"fused {kind}: {verdict.fuses}" if verdict.fuses else f"swapped {kind}"
        for reason in verdict.unfused_parts(module):
            yield logging.WARNING, f"left {kind}.forward as it was, because {reason}"
    elif verdict:
        yield logging.INFO, f"fused {kind}"
    if is_routed:
        yield logging.INFO, f"routed the dropout of {kind}"
    if any(condition.has_loss for condition in conditions.values()):
        yield logging.INFO, f"routed the cross entropy of {kind}"
