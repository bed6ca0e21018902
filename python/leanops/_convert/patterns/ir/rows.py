"""The call that moves rows between a padded tensor and a packed one. A plan has a step for it."""

from torch import Tensor

from leanops._ops.front import ops

_take_rows = ops._take_rows.default


def take_rows(x: Tensor, rows: Tensor, inverse: Tensor, is_unpacking: bool) -> Tensor:
    """Gives zeros where the table names no row. After unpacking, backward checks that no gradient reaches those."""
    return _take_rows(x, rows, inverse, is_unpacking)  # type: ignore[no-any-return]
