"""When a routed method may drop, and the settings that decide its masks."""

from typing import Any, NamedTuple, Protocol


class MaskSettings(Protocol):
    """Where keys are drawn, and the part of the batch. A `ModuleState` has these, and so has each keyed module."""

    portable: bool
    _shard_index: int
    _shard_count: int
    _shard_dim: int


MASK_SETTINGS = ("portable", "_shard_index", "_shard_count", "_shard_dim")


def read_settings(source: MaskSettings) -> dict[str, Any]:
    """The settings by name, to give to another holder."""
    return {name: getattr(source, name) for name in MASK_SETTINGS}


def is_portable_or_sharded(settings: MaskSettings) -> bool:
    """Whether the user has asked for more than torch's generator gives."""
    return settings.portable or settings._shard_count > 1


class DropoutCondition(NamedTuple):
    """When a method may drop. At other times it runs without the mode, and so at the speed of stock."""

    in_training: bool = True
    in_eval: bool = True
    rates: tuple[tuple[str, ...], ...] = ()
    """Paths of attributes, from the module. If there are any, the method drops only while one is above zero."""
    checkpoints: bool = False
    """Whether its code speaks of a checkpoint."""
    has_loss: bool = False
    """Whether it may call `F.cross_entropy`, for which eager code runs under the mode at all times."""
    per_sample: bool = False
    """Whether it may draw a number for each sample, which needs the mode if the model is portable or sharded."""

    def holds(self, module: Any, settings: MaskSettings) -> bool:
        """Whether the method may drop at present."""
        if self.per_sample and is_portable_or_sharded(settings):
            return True
        return (self.in_training if module.training else self.in_eval) and self.has_rate(module)

    def has_rate(self, module: Any) -> bool:
        """False only if every rate that the method can use is zero."""
        for path in self.rates:
            rate = follow(module, path)
            if not isinstance(rate, (int, float)) or rate != 0:
                return True
        return not self.rates


def follow(module: Any, path: tuple[str, ...]) -> Any:
    """The value at the end of a path of attributes, or None."""
    for name in path:
        module = getattr(module, name, None)
    return module


NEVER = DropoutCondition(in_training=False, in_eval=False)
"""For a method that is wrapped only to be captured, or so that its caller's mode stays out of it."""
