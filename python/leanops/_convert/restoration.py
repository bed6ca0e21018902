"""`leanops.restore`."""

import torch
from torch.nn import Module

from leanops._convert.conversion import Model, is_converted
from leanops._convert.dropout import subclasses
from leanops._convert.layers.fused import Fused
from leanops.nn import Dropout


def restore(model: Model) -> Model:
    """Undoes `convert` in place, and returns the model.

    Each module gets its own class back, and keeps its parameters, hooks, mode and present `p`. leanops modules that the
    model was built with stay as they are. If the call raises, the model is as it was.
    """
    if not isinstance(model, Module):
        raise TypeError(f"leanops.restore: model must be a torch.nn.Module, but got {type(model).__name__}")
    stock = {
        module: _stock_class(module, name)
        for name, module in model.named_modules(prefix="model")
        if is_converted(module) and not getattr(module, "shared_dims", ())
    }
    added = vars(Dropout()).keys() - vars(torch.nn.Dropout()).keys()
    for module, cls in stock.items():
        if isinstance(module, Fused):
            module._release()
        if getattr(vars(module).get("_route"), "has_sdpa", False):
            del module.sdpa
        for name in ("_route", "_stock_class", *(added if isinstance(module, Dropout) else ())):
            vars(module).pop(name, None)
        subclasses.rebase(module, cls)
    return model


def _stock_class(module: Module, name: str) -> type:
    cls = subclasses.unrouted(subclasses.base_of(module))
    if isinstance(recorded := vars(module).get("_stock_class"), type):
        return recorded
    cls = subclasses.parts_of(cls)[0]
    if cls is Dropout:
        return torch.nn.Dropout
    if issubclass(cls, Fused) and cls.__module__.startswith("leanops."):
        return cls._stock()
    if issubclass(cls, Fused | Dropout) or any(map(subclasses.is_routed_class, cls.__mro__)):
        raise ValueError(
            f"leanops.restore: {name} must have the class that convert gave it, but got {cls.__name__}; "
            "restore a model before FSDP or the like wraps it"
        )
    return cls
