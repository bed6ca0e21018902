"""Fresh Python environments, and wheels to install in them."""

import site
import sys
import sysconfig
import venv
from pathlib import Path

import torch

from doc_samples import ROOT
from programs import run


def create_environment(folder):
    """The interpreter of a new environment. It borrows torch and pip from ours, which saves gigabytes."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    # A published wheel looks for these only beside itself.
    for name in ("torch", "nvidia"):
        (packages / name).symlink_to(Path(torch.__file__).parents[1] / name)
    return folder / "bin" / "python"


def install(python, requirement, **variables):
    options = ["--no-build-isolation", "--no-index", "--no-cache-dir"]
    run(python, "-m", "pip", "install", *options, requirement, **variables)


def build_wheel(folder, *options, **variables):
    run(sys.executable, ROOT / "tools" / "build_wheel.py", "--out", folder, *options, **variables)
    (wheel,) = folder.iterdir()
    return wheel
