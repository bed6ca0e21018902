"""Gives one of torch's modules a replacement for its `forward`."""

import inspect
from types import FunctionType
from typing import Any

from torch.nn import Module

from leanops._convert import methods
from leanops._convert.dropout.condition import read_settings
from leanops._convert.state import ModuleState, Replacement, state_of
from leanops._patches import Original, is_intact, is_native, originals
from leanops._torch import MissingFromTorch, modules
from leanops.nn import ScaledDotProductAttention


def replace_forward(module: Module, replacement: Replacement, state: ModuleState) -> None:
    """`state` becomes the module's record."""
    state = methods.attach(module, state)
    state.replacement = replacement
    replacement.adopt(module, state)
    methods.bind(module, "forward", replacement.forward, replacement.stock.forward if replacement.fuses else None)
    methods.bind(module, "__prepare_scriptable__", _prepare_scriptable)


def _prepare_scriptable(self: Module) -> object:
    """Returns the module itself, since TorchScript would put anything else in the eager parent."""
    if (state := state_of(self)) is not None and (replacement := state.replacement) is not None:
        methods.bind(self, "forward", replacement.forward, replacement.script_source(self), scripts=True)
    prepare = getattr(type(self), "__prepare_scriptable__", None)
    return self if prepare is None else prepare(self)


def add_sdpa(module: Module, state: ModuleState, p: float) -> None:
    """Gives an attention module the attribute in which users see its dropout's state, and may hook it."""
    if state.sdpa is None:
        state.sdpa = ScaledDotProductAttention(p).train(module.training)
        vars(state.sdpa).update(read_settings(state))
    vars(module)["sdpa"] = state.sdpa
    methods.bind(module, "train", _train, type(module).train)


def _train(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    result = type(self).train(self, *args, **kwargs)
    if (state := state_of(self)) is not None and state.sdpa is not None:
        state.sdpa.training = self.training
    return result


class LayerReplacement(Replacement):
    """The base of those that fuse. Torch documents what its layers compute, so their code needs no closer check."""

    def __init__(self, functions: tuple[Original, ...] = ()) -> None:
        """It stands in for the methods of its stock class, and for these `functions`."""
        self._names = [name for name, each in vars(self.stock).items() if type(each) is FunctionType and name[1] != "_"]
        self._code = originals(self.stock, *self._names) + functions

    def refusal(self, module: Any) -> str | None:
        try:
            modules.check_fusion()
        except MissingFromTorch as error:
            return str(error).removeprefix("leanops: ")
        names = [list(inspect.signature(each).parameters) for each in (self.stock.forward, self.forward)]
        is_torchs = all(is_native(self.stock, name) for name in self._names if name.endswith(("forward", "_block")))
        if is_torchs and names[0] == names[1]:
            return None
        return f"the code of {self.stock.__name__} is not a version that leanops recognises"

    def is_patched(self, module: Any) -> bool:
        cls, own = type(module), module.__dict__
        for name in self._names:
            # A `forward` that is set on the instance runs in any case, and may well wrap ours.
            if name != "forward" and name in own:
                return True
            if cls is not self.stock and getattr(cls, name) is not getattr(self.stock, name):
                return True
        return not is_intact(self._code)
