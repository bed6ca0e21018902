"""Each way to install with pip works in a fresh environment, outside the checkout."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.metadata import Metadata
from packaging.utils import parse_wheel_filename
from packaging.version import Version

import leanops
from doc_samples import ROOT
from environments import build_wheel, create_environment, install
from leanops._loader import BUILD
from programs import attempt, run

TRAIN = Path(__file__).with_name("train_installed.py")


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


@pytest.mark.parametrize("route", ["source_archive", "git_url"])
def test_the_demo_runs_after_install(route, request, fresh_python, tmp_path):
    install(fresh_python, request.getfixturevalue(route))
    imported = run(fresh_python, "-c", "import leanops; print(leanops.__file__)").splitlines()[-1]
    assert Path(imported).is_relative_to(tmp_path)

    run(fresh_python, ROOT / "examples" / "demo.py", "--steps", "3", "--out", tmp_path / "out")
    assert any((tmp_path / "out").glob("*.png"))


def test_the_wheel_is_typed_and_asks_for_the_torch_of_its_build(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = Metadata.from_email(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    assert "leanops/py.typed" in names
    ((name, allowed),) = ((each.name, each.specifier) for each in metadata.requires_dist)
    major, minor, patch = Version(torch.__version__).release
    served = [f"{major}.{minor}.{patch}{suffix}" for suffix in ("", "+cpu", ".post1")]
    others = [f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0"]
    assert (name, list(allowed.filter(served + others))) == ("torch", served)


def test_the_wheel_serves_any_python_on_manylinux_and_names_its_torch_and_cuda(wheel):
    _, version, _, tags = parse_wheel_filename(wheel.name)
    device = "cpu" if BUILD["no_cuda_reason"] else f"cu{torch.version.cuda.replace('.', '')}"
    assert (version.public, version.local) == (leanops.__version__, f"torch{BUILD['torch']}.{device}")
    assert {(tag.interpreter, tag.abi, tag.platform.partition("_")[0]) for tag in tags} == {
        ("py3", "none", "manylinux")
    }


def test_the_wheel_holds_one_library_and_looks_for_others_only_beside_itself(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    (library,) = tmp_path.rglob("*.so*")
    entries = re.findall(r"\((NEEDED|RPATH|RUNPATH)\).*\[(.*)\]", run("readelf", "--dynamic", library))
    assert not any("/" in name for kind, name in entries if kind == "NEEDED")
    folders = [folder for kind, path in entries if kind != "NEEDED" for folder in path.split(":")]
    assert {folder.partition("/")[0] for folder in folders} == {"$ORIGIN"}
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".cmake", ".json")]
    assert not any(place in text for text in texts for place in (str(Path(torch.__file__).parent), str(ROOT)))


def test_the_wheel_installs_and_trains_a_converted_model_with_no_compiler(wheel, fresh_python):
    only_python = {"PATH": fresh_python.parent, "CC": "", "CXX": "", "CUDA_HOME": ""}
    install(fresh_python, wheel, **only_python)
    output = run(fresh_python, TRAIN, **only_python)
    assert str(fresh_python.parents[1]) in output


@pytest.mark.skipif(bool(BUILD["no_cuda_reason"]), reason="the other tests' wheel is a CPU one")
def test_a_cpu_wheel_trains_too_and_says_why_it_refuses_a_gpu(fresh_python, tmp_path):
    quickly = "-DCMAKE_UNITY_BUILD=ON -DCMAKE_BUILD_TYPE=None -DLEANOPS_WERROR=ON"
    wheel = build_wheel(tmp_path / "dist", "--cpu", CMAKE_ARGS=quickly)
    assert parse_wheel_filename(wheel.name)[1].local == f"torch{BUILD['torch']}.cpu"
    install(fresh_python, wheel)
    assert "on cpu" in run(fresh_python, TRAIN, PATH=fresh_python.parent)
    assert "CPU only, because" in run(fresh_python, "-m", "leanops")
    # Without a GPU, a fake tensor stands in: the op refuses before it reads any data.
    on_a_gpu = """
import torch, leanops
with torch._subclasses.FakeTensorMode():
    x = torch.empty(4, device="cuda")
leanops.dropout(torch.empty(4, device="cuda") if torch.cuda.is_available() else x, 0.1)
"""
    assert "built without CUDA" in attempt(fresh_python, "-c", on_a_gpu).stdout


def test_a_build_without_torch_gives_the_right_command(fresh_python, source_archive):
    # By default pip builds in an environment of its own, into which it downloads only setuptools.
    result = attempt(fresh_python, "-m", "pip", "install", source_archive)
    assert result.returncode != 0
    assert "has no torch" in result.stdout
    assert "pip install --no-build-isolation" in result.stdout
