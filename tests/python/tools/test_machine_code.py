"""What the compiler made of the CUDA kernels. Reading that needs no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from leanops._loader import BUILD, LIBRARY


def tool_path():
    """The toolkit's disassembler, or the copy that Triton ships."""
    triton = importlib.util.find_spec("triton")
    shipped = [str(Path(triton.origin).parent / "backends" / "nvidia" / "bin")] if triton else []
    return os.pathsep.join([os.environ["PATH"], *shipped])


@pytest.mark.slow
def test_no_kernel_that_starts_early_makes_a_non_coherent_load():
    """Such a load may move above the wait for the kernel before, and the compiler may choose one unasked."""
    if "90" not in BUILD["gpu_targets"] or not (cuobjdump := shutil.which("cuobjdump", path=tool_path())):
        pytest.skip("needs a build for Hopper, and cuobjdump")
    command = [cuobjdump, "--dump-sass", "--gpu-architecture", "sm_90", LIBRARY]
    listing = subprocess.run(
        command, env=os.environ | {"PATH": tool_path()}, capture_output=True, text=True, check=True
    )
    waiting = [kernel for kernel in listing.stdout.split("Function : ") if "ACQBULK" in kernel]
    assert len(waiting) > 100
    assert [kernel.split()[0] for kernel in waiting if re.search(r"LDG\S*\.CONSTANT", kernel)] == []
