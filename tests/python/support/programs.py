"""Runs other programs from a test."""

import os
import subprocess
import sys
from pathlib import Path

import leanops

PACKAGE = Path(leanops.__file__).parent


def attempt(*command, cwd=None, **variables):
    """Runs a command with these environment variables added. Its errors are part of its `stdout`."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def run(*command, **options):
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stdout}"
    return result.stdout


def run_python(*arguments, cwd=None):
    """The output of a new interpreter that imports the leanops under test."""
    return run(sys.executable, *arguments, cwd=cwd, PYTHONPATH=os.pathsep.join([str(PACKAGE.parent), *sys.path]))
