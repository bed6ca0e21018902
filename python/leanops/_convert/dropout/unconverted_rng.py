"""The randomness in a model that is not leanops', and so follows neither `portable` nor `shard_batch`."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from leanops._convert.dropout.route import Gate
from leanops._convert.dropout.scan import Scanner, random_ops_in
from leanops._convert.layers.fused import Fused, FusedAttention
from leanops._torch import baked_in_dropout

logger = logging.getLogger("leanops")

SHARDS_MAY_DIFFER = "so shards may differ from one process"


def warn_of_gaps(model: nn.Module, owner: str, consequence: str, scanner: Scanner | None = None) -> set[nn.Module]:
    """Names each module that may draw from torch's generator, as far as its code shows, and returns them."""
    scanner = scanner or Scanner()
    gaps = [
        (name, module, gap) for name, module in model.named_modules(prefix="model") for gap in _gaps(module, scanner)
    ]
    log_grouped(
        owner, ((logging.WARNING, f"{kind_of(module)} {gap}, {consequence}", name) for name, module, gap in gaps)
    )
    return {module for _, module, _ in gaps}


def warn_of_scripting(module: Any) -> None:
    """TorchScript compiles a routed module's stock code, and runs no function mode."""
    route = vars(module).get("_route")
    if route is not None and (route.portable or route._shard_count > 1) and _can_open(route.gates.values(), module):
        message = f"leanops: in TorchScript, {kind_of(module)} drops with torch's masks, not portable or sharded ones"
        if message not in route.told:
            route.told.add(message)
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


def _gaps(module: Any, scanner: Scanner) -> Iterator[str]:
    if isinstance(module, torch.jit.ScriptModule):
        yield from _gaps_of_script(module)
        return
    route = vars(module).get("_route")
    if drops_in_kernel(module):
        yield "has dropout inside torch's kernel"
    drops = (
        module._rate() > 0 if isinstance(module, FusedAttention) else route and _can_open(route.gates.values(), module)
    )
    if drops and "flash" in str(getattr(getattr(module, "config", None), "_attn_implementation", "")):
        yield "has dropout inside flash attention's kernel"
    if isinstance(module, Fused):
        return
    gates, noise, *_ = scanner.draws_of(module)
    if _can_open((gate for name, gate in gates.items() if route is None or name not in route.gates), module):
        yield "has dropout that was not converted"
    if noise:
        yield f"may call {', '.join(sorted(noise))}"


def _can_open(gates: Iterable[Gate], module: nn.Module) -> bool:
    return any(gate.in_training and gate.has_rate(module) for gate in gates)


def _gaps_of_script(script: Any) -> Iterator[str]:
    # A converted attention module keeps its stock code for eval.
    if hasattr(script, "sdpa") or hasattr(script, "_shard_count") or getattr(script, "p", None) == 0:
        return
    if baked_in_dropout.method_test_of(script)("forward") and (names := random_ops_in(script.graph)):
        yield f"may call {', '.join(sorted(names))} in TorchScript"
    elif kind_of(script) in ("LSTM", "GRU", "RNN") and getattr(script, "dropout", True) and script.num_layers > 1:
        yield "has dropout inside torch's kernel"
