"""`convert` and its companions. Blocks are captured and fused by `patterns`. Torch's own layers have `families`."""

from leanops._convert.conversion import convert
from leanops._convert.explanation import explain
from leanops._convert.restoration import restore
from leanops._convert.rules import register_rule

__all__ = ["convert", "explain", "register_rule", "restore"]
