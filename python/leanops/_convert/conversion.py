"""`leanops.convert`."""

import logging
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.nn import Module

from leanops._convert import rules
from leanops._convert.capture import blocks, runner
from leanops._convert.dropout import routed, unconverted_rng
from leanops._convert.dropout.route import SHUT, Gate
from leanops._convert.dropout.scan import Scanner
from leanops._convert.layers.fused import Fused, FusedAttention
from leanops.nn import Dropout

Model = TypeVar("Model", bound=Module)
Verdicts = dict[Module, type[Module] | str]
Plans = dict[Module, dict[str, Gate]]

_MANY_MODULES = 8
"""A child of this size is spared its parent's mode, which costs host time in each of its calls."""


def convert(model: Model, *, portable: bool = False) -> Model:
    """Speeds up a model in place, and returns it.

    Every dropout becomes leanops': modules, and the functions that a module's own code calls, attention among them.
    Each block is fused at its first call. Modules and parameters stay the same objects under the same names. The logger
    "leanops" tells what was done (INFO), and what was left and why (WARNING). A call that raises changes nothing.

    Args:
        model: Any module.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
    """
    if not isinstance(model, Module):
        raise TypeError(f"leanops.convert: model must be a torch.nn.Module, but got {type(model).__name__}")
    names = {module: name for name, module in model.named_modules(prefix="model")}
    verdicts = {module: verdict for module in names if (verdict := rules.fused_class_for(module))}
    originals = [(module, type(module), dict(vars(module)), dict(module.named_children())) for module in names]
    scanner = Scanner()
    try:
        for module, verdict in verdicts.items():
            if isinstance(verdict, type):
                _take_on(module, verdict, bool(portable))
        chosen = blocks.blocks_of(model, {module for module in names if _runs_apart(module, verdicts.get(module))})
        plans, exact = _plan_routes(list(names), verdicts, scanner, set(chosen))
        told: set[str] = set()
        for module, gates in plans.items():
            routed.route(module, gates, bool(portable), told)
            if scanner.draws_of(module).attends:
                routed.add_sdpa(module)
        new = [module for module in chosen if not runner.capture_of(module)]
        refused = runner.attach(new, names, {}, exact)
        for module in new:
            if module not in plans and module not in refused:
                vars(module)["_route"].portable = bool(portable)  # for adapters that come later
    except BaseException:
        for module, cls, attributes, children in originals:
            if type(module) is not cls:
                module.__class__, module.__dict__ = cls, attributes
                for added in dict(module.named_children()).keys() - children.keys():
                    delattr(module, added)
        raise
    # A lone layer of torch's has little to gain, and `explain` still names it.
    worth_telling = {module: reason for module, reason in refused.items() if not blocks.is_torchs_layer(module)}
    _report(names, worth_telling | verdicts, plans, [module for module in new if module not in refused])
    if portable:
        unconverted_rng.warn_of_gaps(model, "convert", "which is not portable", scanner)
    return model


def is_converted(module: Module) -> bool:
    """Whether `convert` has changed this very module."""
    if isinstance(module, Dropout):
        return module._is_converted
    return isinstance(module, Fused) or routed.is_routed(module) or "_stock_class" in vars(module)


def _runs_apart(module: Module, verdict: object) -> bool:
    """Torch's layers are fused by their rule, and a module that a rule has refused is left alone."""
    return (isinstance(module, Fused) and not isinstance(module, FusedAttention)) or isinstance(verdict, rules.Refusal)


def _take_on(module: Module, cls: type[Module], portable: bool) -> None:
    """A module that only changes its class keeps its parameters, hooks, mode and every parent."""
    routed.unroute(module)  # An earlier call may have met an obstacle that has gone since.
    stock, module.__class__ = type(module), cls
    if isinstance(module, Dropout):
        fresh = Dropout(float(module.p), module.inplace, portable=portable)
        vars(module).update({**vars(fresh), **vars(module), "p": fresh.p, "_is_converted": True})
    elif isinstance(module, Fused):
        module._adopt(portable)
    else:
        vars(module)["_stock_class"] = stock


def _plan_routes(
    modules: list[Module], verdicts: Verdicts, scanner: Scanner, captured: set[Module]
) -> tuple[Plans, set[type]]:
    """The methods to wrap, and the classes that must stay. Adds to `verdicts` why each dropout that stays does."""
    plans: Plans = {}
    modules = [module for module in modules if not isinstance(module, Fused | torch.jit.ScriptModule)]
    exact = {cls for module in modules for cls in scanner.draws_of(module).exact}
    for module in modules:
        if routed.has_route(module) or isinstance(verdicts.get(module), rules.Refusal):
            continue
        if unconverted_rng.drops_in_kernel(module):
            verdicts[module] = "its dropout is inside torch's kernel"
        if gates := scanner.draws_of(module).gates:
            if obstacle := routed.obstacle(module, gates, exact):
                if any(gate.in_training for gate in gates.values()):
                    verdicts[module] = obstacle
            else:
                plans[module] = gates
    within_blocks = {each for block in captured for each in block.modules()}
    for module in [module for module in plans if module not in within_blocks]:
        for child in called_children(module):
            inside = list(child.modules())
            has_blocks = any(isinstance(each, Fused) or each in captured for each in inside)
            is_large = len(inside) >= _MANY_MODULES and child not in verdicts
            if not (has_blocks or is_large) or routed.has_route(child) or isinstance(child, torch.jit.ScriptModule):
                continue
            if not routed.obstacle(child, ["forward"], exact):
                plans[child] = {"forward": SHUT, **plans.get(child, {})}
    return plans, exact


def called_children(module: Module) -> Iterator[Module]:
    """Its children, with the items of each `ModuleList` or the like in that one's place."""
    for child in module.children():
        yield from [child] if blocks.is_called(child) else called_children(child)


def _report(names: dict[Module, str], verdicts: Verdicts, plans: Plans, captured: list[Module]) -> None:
    unconverted_rng.log_grouped(
        "convert",
        (
            (level, outcome, name)
            for module, name in names.items()
            for level, outcome in _outcomes(module, verdicts.get(module), plans.get(module, {}))
        ),
    )
    if not (verdicts or plans or captured):
        level = logging.INFO if any(map(is_converted, names)) else logging.WARNING
        unconverted_rng.logger.log(level, "leanops.convert: found nothing to convert")
    elif not any(isinstance(module, Fused) or runner.capture_of(module) for module in names):
        unconverted_rng.logger.info("leanops.convert: found no block to fuse")


def _outcomes(module: Module, verdict: type[Module] | str | None, gates: dict[str, Gate]) -> Iterator[tuple[int, str]]:
    kind = type(module).__name__
    is_routed = any(gate.in_training for gate in gates.values())
    if isinstance(verdict, str):
        outcome = f"did not fuse {kind}" if is_routed else f"left {kind} as it was"
        yield logging.WARNING, f"{outcome}, because {verdict}"
    elif verdict and isinstance(module, Fused):
        yield logging.INFO, f"fused {kind}: {module._fuses}"
        for part, reason in module._obstacles():
            yield logging.WARNING, f"left {kind}.{part} as it was, because {reason}"
    elif verdict:
        yield logging.INFO, f"{'swapped' if isinstance(module, Dropout) else 'fused'} {kind}"
    if is_routed:
        yield logging.INFO, f"routed the dropout of {kind}"
    if any(gate.has_loss for gate in gates.values()):
        yield logging.INFO, f"routed the cross entropy of {kind}"
