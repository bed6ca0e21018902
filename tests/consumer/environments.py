"""Fresh Python environments."""

import site
import sysconfig
import venv
from pathlib import Path

from programs import run


def create_environment(folder):
    """The interpreter of a new environment. It borrows torch and pip from ours, which saves gigabytes."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python"


def install(python, requirement):
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-cache-dir", requirement)
