"""`leanops.convert`."""

import logging
from collections import defaultdict
from typing import TypeVar

import torch

from leanops._convert.fused import Fused
from leanops._convert.rules import fused_class_for
from leanops.nn import Dropout

Model = TypeVar("Model", bound=torch.nn.Module)

logger = logging.getLogger("leanops")


def convert(model: Model, *, portable: bool = False) -> Model:
    """Speeds up a model in place, and returns it.

    Every `torch.nn.Dropout` becomes a `leanops.nn.Dropout`, and known blocks get the fused ops and leanops' attention.
    Modules and parameters stay the same objects under the same names. The logger "leanops" tells what was fused
    (INFO), and what was left and why (WARNING). If the call raises, the model is as it was.

    Args:
        model: Any module.
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"leanops.convert: model must be a torch.nn.Module, but got {type(model).__name__}")
    modules = dict(model.named_modules(prefix="model"))
    verdicts = {name: verdict for name, module in modules.items() if (verdict := fused_class_for(module))}
    _change_classes({modules[name]: cls for name, cls in verdicts.items() if isinstance(cls, type)}, bool(portable))
    _report(modules, verdicts)
    return model


def _change_classes(classes: dict[torch.nn.Module, type[torch.nn.Module]], portable: bool) -> None:
    """All or nothing. A module that only changes its class keeps its parameters, hooks, mode and every parent."""
    originals = [(module, type(module), dict(vars(module)), dict(module.named_children())) for module in classes]
    try:
        for module, cls in classes.items():
            module.__class__ = cls
            if isinstance(module, Dropout):
                fresh = Dropout(float(module.p), module.inplace, portable=portable)
                vars(module).update({**vars(fresh), **vars(module), "p": fresh.p})
            elif isinstance(module, Fused):
                module._adopt(portable)
    except BaseException:
        for module, cls, attributes, children in originals:
            module.__class__, module.__dict__ = cls, attributes
            for added in dict(module.named_children()).keys() - children.keys():
                delattr(module, added)
        raise


def _report(modules: dict[str, torch.nn.Module], verdicts: dict[str, type[torch.nn.Module] | str]) -> None:
    """A line for each kind of module and outcome, rather than for each of a model's many layers."""
    places: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name, verdict in verdicts.items():
        module = modules[name]
        kind = type(module).__name__
        if isinstance(verdict, str):
            places[logging.WARNING, f"left {kind} as it was, because {verdict}"].append(name)
        elif isinstance(module, Fused):
            places[logging.INFO, f"fused {kind}: {module._fuses}"].append(name)
            for part, reason in module._obstacles():
                places[logging.WARNING, f"left {kind}.{part} as it was, because {reason}"].append(name)
        else:
            places[logging.INFO, f"{'swapped' if isinstance(module, Dropout) else 'fused'} {kind}"].append(name)
    for (level, outcome), names in places.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.log(level, "leanops.convert: %s (%s%s)", outcome, names[0], more)
    if not places:
        logger.info("leanops.convert: found nothing to convert")
    elif all(isinstance(modules[name], torch.nn.Dropout) for name in verdicts):
        logger.info("leanops.convert: found no block that it has a rule for; see leanops.register_rule")
