"""Masks that do not depend on how a model's work is split over processes. DTensors need no call from here."""

from importlib import import_module

from leanops._after_import import after_import
from leanops.distributed._shard_batch import shard_batch

__all__ = ["shard_batch"]

# Importing DTensor takes a second, which only those who use it should pay.
after_import("torch.distributed.tensor", lambda: import_module("leanops.distributed._rules").register())
