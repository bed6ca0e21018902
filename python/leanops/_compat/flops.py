"""Has torch's FLOP counter count our matmuls. Its compiler and its runtime estimators use the same table."""

from collections.abc import Callable
from typing import Any

from leanops._ops import OPS
from leanops._ops.description import Arguments
from leanops._ops.front import ops
from leanops._torch import flop_count


def register() -> None:
    """Adds each op's formulas."""
    from torch.utils.flop_counter import register_flop_formula

    for description in OPS:
        for name, formula in description.flops.items():
            packet = getattr(ops, name)
            register_flop_formula(packet)(_by_position(packet.default, formula))


def _by_position(op: Any, formula: Callable[[Arguments], int]) -> Callable[..., int]:
    def count(*shapes: object, **named: object) -> int:
        names = [argument.name for argument in flop_count.schema_of(op).arguments]
        return formula(dict(zip(names, shapes, strict=False)) | named)

    return count
