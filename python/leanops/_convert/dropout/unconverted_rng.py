"""The randomness in a model that is not leanops', and so follows neither `portable` nor `shard_batch`."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from leanops._convert.dropout.condition import DropoutCondition, is_portable_or_sharded
from leanops._convert.dropout.scan import Scanner, random_ops_in
from leanops._convert.state import ModuleState, replacement_of, state_of
from leanops._torch import baked_in_dropout

logger = logging.getLogger("leanops")

SHARDS_MAY_DIFFER = "so shards may differ from one process"


def warn_of_torchs_rng(
    model: nn.Module, owner: str, consequence: str, scanner: Scanner | None = None
) -> set[nn.Module]:
    """Names each module that may draw from torch's generator, as far as its code shows, and returns them."""
    scanner = scanner or Scanner()
    names = model.named_modules(prefix="model")
    draws = [(name, module, draw) for name, module in names for draw in _draws_in(module, scanner)]
    log_grouped(owner, ((logging.WARNING, f"{kind_of(each)} {how}, {consequence}", name) for name, each, how in draws))
    return {module for _, module, _ in draws}


def warn_of_scripting(module: nn.Module, state: ModuleState) -> None:
    """TorchScript compiles a routed module's stock code, and runs no function mode."""
    conditions = state.conditions.values()
    draws = can_drop(conditions, module) or any(condition.per_sample for condition in conditions)
    if draws and is_portable_or_sharded(state.mask_settings()):
        message = f"leanops: in TorchScript, {kind_of(module)} drops with torch's masks, not portable or sharded ones"
        if message not in state.model.told:
            state.model.told.add(message)
            logger.warning("%s", message)


def log_grouped(owner: str, entries: Iterable[tuple[int, str, str]]) -> None:
    """Takes levels, messages and modules' names. Logs a line for each message, rather than for each of many layers."""
    places: dict[tuple[int, str], list[str]] = defaultdict(list)
    for level, message, name in entries:
        places[level, message].append(name)
    for (level, message), names in places.items():
        logger.log(level, "leanops.%s: %s (%s)", owner, message, some_of(names))


def some_of(names: Iterable[str]) -> str:
    """The first name, and the number of the others."""
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if others else first


def kind_of(module: nn.Module) -> str:
    """The name of its class, which a scripted module has lost."""
    return str(getattr(module, "original_name", type(module).__name__))


def drops_in_kernel(module: nn.Module) -> bool:
    """Whether it is a recurrent layer with dropout, which happens inside one call of torch's."""
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def _draws_in(module: Any, scanner: Scanner) -> Iterator[str]:
    if isinstance(module, torch.jit.ScriptModule):
        yield from _draws_in_script(module)
        return
    if replacement_of(module) is not None:
        return
    routed = state.conditions if (state := state_of(module)) is not None else {}
    if drops_in_kernel(module):
        yield "has dropout inside torch's kernel"
    kernel = str(getattr(getattr(module, "config", None), "_attn_implementation", ""))
    if "flash" in kernel and can_drop(routed.values(), module):
        yield "has dropout inside flash attention's kernel"
    draws = scanner.draws_of(module)
    missed = [condition for name, condition in draws.conditions.items() if name not in routed]
    if can_drop(missed, module):
        yield "has dropout that was not converted"
    if noise := draws.noise | (draws.per_sample if any(condition.per_sample for condition in missed) else set()):
        yield f"may call {', '.join(sorted(noise))}"


def can_drop(conditions: Iterable[DropoutCondition], module: nn.Module) -> bool:
    """Whether the module would drop in training, at its present rates."""
    return any(condition.in_training and condition.has_rate(module) for condition in conditions)


def _draws_in_script(script: Any) -> Iterator[str]:
    # A converted module keeps its stock code for the calls that our ops do not take. 0.2's attention has an `sdpa`.
    if hasattr(script, "sdpa") or hasattr(script, "_shard_count") or getattr(script, "p", None) == 0:
        return
    if baked_in_dropout.method_test_of(script)("forward") and (names := random_ops_in(script.graph)):
        yield f"may call {', '.join(sorted(names))} in TorchScript"
    elif kind_of(script) in ("LSTM", "GRU", "RNN") and getattr(script, "dropout", True) and script.num_layers > 1:
        yield "has dropout inside torch's kernel"
