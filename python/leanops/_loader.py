"""Loads the native library, once it is known to fit the torch that is running."""

import json
import re
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent
_REBUILD = "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall <leanops source folder or URL>"

LIBRARY = _PACKAGE / "lib" / "libleanops.so"


def _read_build_record() -> dict[str, str]:
    record = _PACKAGE / "lib" / "leanops.json"
    if not record.exists():
        raise ImportError(f"leanops in {_PACKAGE} has not been built. In a checkout, run: make build")
    fields: dict[str, str] = json.loads(record.read_text(encoding="utf-8"))
    return fields


BUILD = _read_build_record()
"""What CMake recorded about the build; the fields are in cmake/build_record.json.in."""

__version__ = BUILD["version"]

cmake_prefix_path = str(_PACKAGE / "share" / "cmake")
"""The folder to add to CMAKE_PREFIX_PATH for find_package(leanops)."""


def _major(version: str) -> str:
    return version.partition(".")[0]


def _check_torch() -> None:
    # torch's C++ interface may change in any release, and the dynamic loader would only report an undefined symbol.
    built, running = f"torch {BUILD['torch']}", f"torch {torch.__version__}"
    fits = re.findall(r"^\d+\.\d+\.\d+", torch.__version__) == [BUILD["torch"]]
    if not BUILD["no_cuda_reason"] and _major(BUILD["cuda"]) != _major(torch.version.cuda or ""):
        fits = False
        built += f" with CUDA {BUILD['cuda']}"
        running += f" with CUDA {torch.version.cuda}" if torch.version.cuda else " without CUDA"
    if not fits:
        raise ImportError(
            f"leanops was built against {built}, but this is {running}. Install that torch, or the leanops wheel "
            f"for this one, or build leanops again:\n    {_REBUILD}"
        )


def load() -> None:
    """Register the ops and classes with torch. Raises ImportError if the library was built for another torch."""
    _check_torch()
    torch.ops.load_library(str(LIBRARY))
