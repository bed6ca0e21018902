"""The build fetches what it can from a package index, and names the rest in one line."""

import importlib.util
import os
import shutil
import sys
import zipfile

import pytest

from doc_samples import ROOT
from programs import attempt, run
from stand_ins import CMAKE, MODULES, configure, printed, refusal, write_program

USE_JSON = """
include(third_party)
get_target_property(headers nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
message("<<${headers}>>")
"""

needs_no_json_package = pytest.mark.skipif(
    bool(importlib.util.find_spec("nlohmann_json")), reason="needs an environment without nlohmann-json"
)


@pytest.fixture
def bare(tmp_path):
    """CMake's options for a machine that has neither library, and cannot reach their makers."""
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("nlohmann_json", "GTest")]
    return [*hidden, f"-DLEANOPS_RELEASES_URL={tmp_path.as_uri()}/absent", f"-DPython_EXECUTABLE={sys.executable}"]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A folder at the front of the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path / "bin"


@pytest.fixture
def _offline(tmp_path, programs, monkeypatch):
    """pip finds only the wheels in `tmp_path`, and apt nothing."""
    write_program(programs / "apt-get", "exit 100")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


@pytest.fixture
def _apt_has_lists():
    if not shutil.which("apt-cache") or "Filename:" not in attempt("apt-cache", "show", "googletest").stdout:
        pytest.skip("needs apt, after apt-get update")


@pytest.fixture
def installed_json(tmp_path, monkeypatch):
    """The headers' folder of a Python package like nlohmann-json."""
    headers = tmp_path / "site" / "nlohmann_json" / "include"
    (headers / "nlohmann").mkdir(parents=True)
    (headers / "nlohmann" / "json.hpp").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return headers


@needs_no_json_package
def test_json_comes_through_pip_once(tmp_path, bare):
    assert printed(configure(tmp_path, USE_JSON, *bare)).rstrip("/").endswith("nlohmann_json/include")
    assert "no download" not in configure(tmp_path, USE_JSON, *bare, PIP_NO_INDEX=1).stdout


@pytest.mark.usefixtures("_apt_has_lists")
def test_without_python_both_libraries_come_through_apt_and_work(tmp_path, bare, programs):
    python = write_program(programs / "python3", "exit 127")
    (tmp_path / "test.cpp").write_text("""
#include <gtest/gtest.h>
#include <nlohmann/json_fwd.hpp>
TEST(Json, IsNewEnough) { EXPECT_GE(NLOHMANN_JSON_VERSION_MINOR, 10); }
""")
    code = "add_executable(tests test.cpp)\ntarget_link_libraries(tests GTest::gtest_main nlohmann_json::nlohmann_json)"
    result = configure(tmp_path, USE_JSON + code, *bare, f"-DPython_EXECUTABLE={python}", "-DLEANOPS_BUILD_TESTS=ON")
    assert "leanops_downloads/json/usr/include" in printed(result)
    run(CMAKE, "--build", tmp_path / "build")
    assert "[  PASSED  ] 1 test" in run(tmp_path / "build" / "tests")


@pytest.mark.usefixtures("_offline")
def test_the_pip_package_that_the_message_names_is_enough_without_tests(tmp_path, bare, installed_json):
    result = configure(tmp_path, USE_JSON, *bare)
    assert printed(result).rstrip("/") == str(installed_json)
    assert "no download" not in result.stdout


@pytest.mark.usefixtures("_offline")
def test_a_release_archive_is_unpacked_only_if_its_hash_is_right(tmp_path):
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr("header.h", "text")
    code = """
include(downloads)
file(SHA256 "${CMAKE_SOURCE_DIR}/release.zip" sha256)
leanops_fetch_release("${CMAKE_BINARY_DIR}/got/wrong" release.zip 0)
leanops_fetch_release("${CMAKE_BINARY_DIR}/got/right" release.zip ${sha256})
"""
    printed(configure(tmp_path, code, f"-DLEANOPS_RELEASES_URL={tmp_path.as_uri()}", languages="NONE"))
    got = tmp_path / "build" / "got"
    assert sorted(got.rglob("*")) == [got / "right", got / "right" / "header.h"]


@pytest.mark.usefixtures("_offline")
@needs_no_json_package
def test_missing_json_is_named(tmp_path, bare):
    assert "pip install nlohmann-json" in refusal(configure(tmp_path, USE_JSON, *bare))


@pytest.mark.usefixtures("_offline", "installed_json")
def test_missing_googletest_is_named(tmp_path, bare):
    assert "Install libgtest-dev" in refusal(configure(tmp_path, USE_JSON, *bare, "-DLEANOPS_BUILD_TESTS=ON"))


def test_missing_openmp_is_named(tmp_path, bare):
    compiler = write_program(tmp_path / "c++", 'case "$*" in *openmp*) exit 1;; esac\nexec c++ "$@"')
    assert "Install libomp-dev" in refusal(configure(tmp_path, USE_JSON, *bare, CXX=compiler))


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    cmake = printed(configure(tmp_path, 'message("<<${CMAKE_COMMAND}>>")', languages="NONE"))
    assert "Install g++" in refusal(attempt(cmake, "-S", ROOT, "-B", tmp_path / "leanops", PATH=tmp_path))


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Runs the Makefile in a folder where nothing is built."""
    for name in ("PYTHON", "VENV", "MAKEFLAGS", "MAKELEVEL", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "requirements-dev.txt").touch()
    return lambda *arguments: attempt("make", "-f", ROOT / "Makefile", *arguments, cwd=tmp_path)


def test_a_python_that_cannot_create_environments_is_named(make, programs):
    write_program(programs / "python3", 'case "$*" in *ensurepip*) exit 1;; esac')
    result = make("demo")
    assert result.returncode != 0
    assert result.stdout.splitlines()[0] == "python3 cannot create .venv. Install python3-venv."


@pytest.mark.parametrize(("goal", "tests"), [("demo", "OFF"), ("bench", "OFF"), ("test", "ON"), ("build", "ON")])
def test_only_the_tests_ask_for_googletest_and_before_torch_is_downloaded(make, goal, tests):
    before_torch, _, after_torch = make("--dry-run", goal).stdout.partition('pip install "torch')
    assert f"-DLEANOPS_BUILD_TESTS={tests}" in before_torch
    assert f"-DLEANOPS_BUILD_TESTS={tests}" in after_torch


@pytest.mark.parametrize(
    ("version", "reason"),
    [(None, "leanops needs torch. Pass"), ("2.4.0", "2.11 or later"), ("9.9.9", "built against torch 2.11.0")],
)
def test_an_optional_package_without_its_torch_is_not_found_and_says_why(tmp_path, programs, version, reason):
    write_program(programs / "python3", "exit 1")
    if version:
        config = tmp_path / "libtorch" / "share" / "cmake" / "Torch"
        config.mkdir(parents=True)
        (config / "TorchConfig.cmake").touch()
        (config / "TorchConfigVersion.cmake").write_text(f'set(PACKAGE_VERSION "{version}")')
    code = f"""
block()
  set(LEANOPS_TORCH_ROOT "{tmp_path}/libtorch")
  set(LEANOPS_TORCH_VERSION 2.11.0)
  configure_file("{MODULES}/leanopsConfig.cmake.in" package/leanopsConfig.cmake @ONLY)
  configure_file("{MODULES}/torch.cmake" package/torch.cmake COPYONLY)
endblock()
find_package(leanops QUIET PATHS "${{CMAKE_BINARY_DIR}}/package" NO_DEFAULT_PATH)
if(NOT leanops_FOUND AND NOT TARGET leanops::torch)
  message("<<${{leanops_NOT_FOUND_MESSAGE}}>>")
endif()
"""
    assert reason in printed(configure(tmp_path, code, languages="NONE"))
