"""Drives CMake. The environment gives it further options in CMAKE_ARGS, and the version a label in LEANOPS_LABEL."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

HOW_TO_INSTALL = """
leanops compiles against the torch that you will run it with, but {problem}. Run:

    pip install torch "setuptools>=70.1" cmake ninja
    pip install --no-build-isolation <leanops source folder or URL>
"""


def check_build_environment() -> None:
    """Exit with the right commands if something that the build needs is missing."""
    if importlib.util.find_spec("torch") is None:
        sys.exit(HOW_TO_INSTALL.format(problem="this build environment has no torch"))
    if shutil.which("cmake", path=tool_path()) is None:
        sys.exit(HOW_TO_INSTALL.format(problem="this build environment has no cmake"))
    if importlib.util.find_spec("setuptools.command.bdist_wheel") is None:
        sys.exit(HOW_TO_INSTALL.format(problem=f"setuptools {version('setuptools')} cannot build a wheel"))


def tool_path() -> str:
    """The PATH, with this environment's programs first even if it has not been activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def project_version() -> str:
    """The version in CMakeLists.txt, with any label."""
    release = re.findall(r"project\(leanops VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text(encoding="utf-8"))[0]
    return "+".join(filter(None, [release, os.environ.get("LEANOPS_LABEL")]))


def torch_requirement() -> str:
    """A wheel loads only under the release of torch that it was built against, in any of its builds."""
    return "torch=={}.*".format(*re.findall(r"^\d+\.\d+\.\d+", version("torch")))


def wheel_command() -> type[Command]:
    """Made late, since an old setuptools has no such command to derive from."""
    from setuptools.command.bdist_wheel import bdist_wheel

    class AnyPythonWheel(bdist_wheel):
        """The library does not link Python, so one wheel serves every version and build of it."""

        def get_tag(self) -> tuple[str, str, str]:
            return "py3", "none", super().get_tag()[2]

    return AnyPythonWheel


class CMakeBuild(build_ext):
    """Installs the library, its headers and its CMake package inside the Python package."""

    def run(self) -> None:
        environment = {**os.environ, "PATH": tool_path()}
        environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
        if shutil.which("ninja", path=tool_path()):
            environment.setdefault("CMAKE_GENERATOR", "Ninja")
        package = (ROOT / "python" if self.inplace else Path(self.build_lib).resolve()) / "leanops"
        options = [f"-DPython_EXECUTABLE={sys.executable}", *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
        for arguments in (
            ["--fresh", "-S", str(ROOT), "-B", self.build_temp, *options],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--prefix", str(package)],
        ):
            # A traceback would bury CMake's own message.
            if subprocess.run(["cmake", *arguments], env=environment, check=False).returncode != 0:
                sys.exit("leanops was not built. The cause is above.")


check_build_environment()
commands: dict[str, Any] = {"build_ext": CMakeBuild, "bdist_wheel": wheel_command()}
setup(
    version=project_version(),
    install_requires=[torch_requirement()],
    ext_modules=[Extension("leanops.lib.libleanops", sources=[])],
    cmdclass=commands,
)
