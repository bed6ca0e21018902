"""`convert` and `register_rule`. Each family of models has its rules in a file of `families`."""

from leanops._convert.conversion import convert
from leanops._convert.rules import register_rule

__all__ = ["convert", "register_rule"]
