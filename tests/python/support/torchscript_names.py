"""Newer torch keeps TorchScript's compiler and runtime, but has withdrawn their public Python names."""

import importlib

import pytest
import torch

_PRIVATE_MODULES = {
    "_freeze": ["freeze", "optimize_for_inference"],
    "_script": ["script"],
    "_serialization": ["load", "save"],
    "_trace": ["trace"],
}
_ARE_PUBLIC = hasattr(torch.jit, "script")

needs_public_names = pytest.mark.skipif(not _ARE_PUBLIC, reason="this torch has no torch.jit.script")


def restore():
    """Puts the names back in this process. LibTorch apps still load scripted models, so the tests must make some."""
    if not _ARE_PUBLIC:
        for module, names in _PRIVATE_MODULES.items():
            for name in names:
                setattr(torch.jit, name, getattr(importlib.import_module(f"torch.jit.{module}"), name))
