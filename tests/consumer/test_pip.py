"""Each way to install with pip works in a fresh environment, outside the checkout."""

import sys
import zipfile
from pathlib import Path

import pytest
import torch

from doc_samples import ROOT
from environments import create_environment, install
from programs import attempt, run


@pytest.fixture
def fresh_python(tmp_path):
    return create_environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def source_archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture
def git_url():
    """The last commit: changes that are not committed are not part of it."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("route", ["wheel", "source_archive", "git_url"])
def test_the_demo_runs_after_install(route, request, fresh_python, tmp_path):
    install(fresh_python, request.getfixturevalue(route))
    imported = run(fresh_python, "-c", "import leanops; print(leanops.__file__)").splitlines()[-1]
    assert Path(imported).is_relative_to(tmp_path)

    run(fresh_python, ROOT / "examples" / "demo.py", "--steps", "3", "--out", tmp_path / "out")
    assert any((tmp_path / "out").glob("*.png"))


def test_the_wheel_is_typed_and_asks_for_the_torch_of_its_build(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert "leanops/py.typed" in names
    assert f"Requires-Dist: torch=={torch.__version__.partition('+')[0]}\n" in metadata


def test_a_build_without_torch_gives_the_right_command(fresh_python, source_archive):
    # By default pip builds in an environment of its own, into which it downloads only setuptools.
    result = attempt(fresh_python, "-m", "pip", "install", source_archive)
    assert result.returncode != 0
    assert "has no torch" in result.stdout
    assert "pip install --no-build-isolation" in result.stdout
