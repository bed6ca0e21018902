"""`leanops.restore`."""

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from leanops._convert import methods
from leanops._convert.capture.integration import unwrapping
from leanops._convert.conversion import Model
from leanops._convert.state import STOCK_CLASS


def restore(model: Model) -> Model:
    """Undoes `convert` in place, and returns the model.

    Each module keeps its parameters, hooks, mode and present `p`, and one that a rule has changed gets its own class
    back. leanops modules that the model was built with stay as they are.
    """
    if not isinstance(model, Module):
        raise TypeError(f"leanops.restore: model must be a torch.nn.Module, but got {type(model).__name__}")
    with unwrapping(model.modules()):
        for module in model.modules():
            _restore(module)
    return model


def _restore(module: Module) -> None:
    methods.detach(module)
    if (stock := vars(module).pop(STOCK_CLASS, None)) is not None:
        cls = type(module)
        # Torch takes a parametrisation off by going back to the first base of the class that it made.
        module.__class__ = type(cls.__name__, (stock,), dict(vars(cls))) if is_parametrized(module) else stock
