"""Small CMake projects and programs that stand in for the build and the machine, so that nothing large compiles."""

import shutil

from doc_samples import ROOT
from programs import attempt

CMAKE = shutil.which("cmake")
MODULES = ROOT / "cmake"


def configure(folder, code, *options, languages="CXX", **variables):
    """Configures a project of this code, which can include our modules by name, in `folder`/build."""
    start = f"cmake_minimum_required(VERSION 3.25)\nproject(stand_in LANGUAGES {languages})\n"
    (folder / "CMakeLists.txt").write_text(start + code)
    return attempt(CMAKE, "-S", folder, "-B", folder / "build", f"-DCMAKE_MODULE_PATH={MODULES}", *options, **variables)


def printed(result):
    """What a project that configured gave to `message("<<...>>")`."""
    assert result.returncode == 0, result.stdout
    return result.stdout.partition("<<")[2].partition(">>")[0]


def refusal(result):
    """The message of a project that failed with one error of one line."""
    assert result.returncode != 0
    assert result.stdout.count("CMake Error") == 1, result.stdout
    message = result.stdout.partition("CMake Error")[2].partition("\nCall Stack")[0]
    (line,) = filter(None, message.splitlines()[1:])
    return line.strip()


def write_program(path, code):
    """A shell script."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{code}\n")
    path.chmod(0o755)
    return path
