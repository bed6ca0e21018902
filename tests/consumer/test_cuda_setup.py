"""Whether the build takes CUDA, and for which GPUs."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from doc_samples import ROOT
from programs import attempt, run
from stand_ins import CMAKE, configure, printed, refusal, write_program

CUDA_12_4 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"

CHOOSE_TARGETS = """
include(gpu_targets)
leanops_gpu_targets(targets "${CMAKE_SOURCE_DIR}/nvcc")
list(JOIN targets " " targets)
message("<<${targets}>>")
"""

# The devices are the capabilities in the variable GPUS. The numbers come from cuda.h.
DRIVER = """
#include <cstdlib>
#include <sstream>
extern "C" int cuInit(unsigned) { return *std::getenv("GPUS") ? 0 : 100; }
extern "C" int cuDeviceGet(int* device, int index) {
  std::istringstream gpus(std::getenv("GPUS"));
  while (gpus >> *device) if (index-- == 0) return 0;
  return 101;
}
extern "C" int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? device / 10 : device % 10;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "driver.cpp").write_text(DRIVER)
    run("c++", "-shared", "-fPIC", folder / "driver.cpp", "-o", folder / "libcuda.so.1")
    return folder


@pytest.fixture
def choose(tmp_path, driver, monkeypatch):
    """Chooses targets with an nvcc that knows `known`, where CUDA shows `gpus`."""
    for name in ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver), prepend=os.pathsep)

    def choose(*options, known=CUDA_13, gpus="", code=CHOOSE_TARGETS, **variables):
        write_program(tmp_path / "nvcc", f"printf 'compute_%s\\n' {known}")
        return configure(tmp_path, code, *options, GPUS=gpus, **variables)

    return choose


@pytest.mark.parametrize(
    ("known", "gpus", "targets"),
    [
        pytest.param(CUDA_13, "", "75-real 80-real 90-real 100-real 120", id="none"),
        pytest.param(CUDA_12_4, "", "75-real 80-real 90", id="none-with-an-older-nvcc"),
        pytest.param(CUDA_13, "100 86 86 100", "86-real 100", id="mixed"),
        pytest.param(CUDA_12_4, "120", "90", id="newer-than-nvcc"),
        pytest.param(CUDA_13, "107 120", "120 103", id="between-two-that-nvcc-knows"),
        pytest.param(CUDA_12_4, "61 80", "80", id="one-too-old"),
    ],
)
def test_the_default_serves_the_visible_gpus(choose, known, gpus, targets):
    assert printed(choose(known=known, gpus=gpus)) == targets


@pytest.mark.parametrize("arch_list", ["9.0", "7.5;9.0a 12.0+PTX", "Turing Ampere;Ada", "Hopper 9.0", "Blackwell"])
def test_an_arch_list_means_what_it_does_to_torch(choose, arch_list, monkeypatch):
    extension = pytest.importorskip("torch.utils.cpp_extension")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    code = set()
    for target in printed(choose(gpus="80")).split():
        code |= (
            {f"sm_{target.removesuffix('-real')}"}
            if target.endswith("-real")
            else {f"sm_{target}", f"compute_{target}"}
        )
    assert code == {flag.partition("code=")[2].rpartition("=")[2] for flag in extension._get_cuda_arch_flags()}


@pytest.mark.parametrize(
    ("option", "variables", "targets"),
    [
        ("89-real;90-virtual", {"CUDAARCHS": "75", "TORCH_CUDA_ARCH_LIST": "8.0"}, "89-real 90-virtual"),
        ("", {"CUDAARCHS": "75", "TORCH_CUDA_ARCH_LIST": "8.0"}, "75"),
        ("OFF", {"TORCH_CUDA_ARCH_LIST": "native"}, "86"),
        ("native", {}, "86"),
        ("all-major", {}, "75-real 80-real 90-real 100-real 110-real 120"),
    ],
)
def test_cmakes_settings_come_before_torchs(choose, option, variables, targets):
    assert printed(choose(f"-DCMAKE_CUDA_ARCHITECTURES={option}", gpus="86", **variables)) == targets


def test_the_default_that_cmake_gives_a_parent_project_is_no_request(choose):
    parent = 'set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "CUDA architectures")\nset(PROJECT_IS_TOP_LEVEL OFF)'
    assert printed(choose(code=parent + CHOOSE_TARGETS, gpus="90")) == "90"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TORCH_CUDA_ARCH_LIST", "8.0 12.0", 'has "12.0", but with this nvcc leanops compiles for: 7.0 7.2 7.5 8.0'),
        ("TORCH_CUDA_ARCH_LIST", "Blackwell", 'has "Blackwell"'),
        ("TORCH_CUDA_ARCH_LIST", "native", "is native, but no GPU"),
        ("CUDAARCHS", "8.0", 'has "8.0", but with this nvcc leanops compiles for: 70 72 75 80'),
    ],
)
def test_a_target_that_cannot_be_had_is_named(choose, name, value, message):
    assert refusal(choose(known=CUDA_12_4, **{name: value})).startswith(f"{name} {message}")


def test_a_rocm_torch_builds_for_the_cpu_and_says_why(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libtorch_hip.so").touch()
    code = 'include(cuda)\nmessage("<<${LEANOPS_WITH_CUDA}: ${LEANOPS_NO_CUDA_REASON}>>")'
    result = configure(tmp_path, code, f"-DLEANOPS_TORCH_ROOT={tmp_path}", "-DLEANOPS_WITH_CUDA=AUTO", languages="NONE")
    assert printed(result).startswith("OFF: this torch is built for ROCm")


@pytest.fixture
def toolkit_without(tmp_path):
    """Makes an nvcc that preprocesses with this machine's CUDA headers, but for one."""
    nvcc = shutil.which("nvcc")
    headers = Path(nvcc or "").resolve().parent.parent / "include"
    if not torch.version.cuda or not nvcc or not (headers / "cuda.h").exists() or Path("/usr/include/cuda.h").exists():
        pytest.skip("needs a torch with CUDA, and a CUDA toolkit in a folder of its own")

    listing = run("c++", "-x", "c++", "-E", "-v", os.devnull, LC_ALL="C")
    system = listing.partition("<...> search starts here:")[2].partition("End of search list")[0].split()
    folders = [tmp_path / "include", *(folder for folder in system if not Path(folder, "cuda.h").exists())]

    def make(missing):
        (tmp_path / "include").mkdir()
        for path in headers.iterdir():
            if path.name != missing:
                (tmp_path / "include" / path.name).symlink_to(path)
        preprocess = f'exec c++ -x c++ -nostdinc {" ".join(f"-isystem {folder}" for folder in folders)} "$@"'
        return write_program(tmp_path / "bin" / "nvcc", f'[ "$1" = -M ] && {preprocess}\nexec "{nvcc}" "$@"')

    return make


@pytest.mark.parametrize(
    ("header", "package"),
    [
        ("cuda_bf16.h", "cuda-cudart-dev"),
        ("curand_philox4x32_x.h", "libcurand-dev"),
        # Only other headers include these.
        ("cusolverDn.h", "libcusolver-dev"),
        ("nv/target", "cuda-cccl"),
    ],
)
def test_a_toolkit_that_lacks_a_header_is_not_taken(tmp_path, toolkit_without, header, package):
    nvcc = toolkit_without(header.partition("/")[0])
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_CUDA_COMPILER={nvcc}", "-DLEANOPS_WITH_CUDA=ON"]
    result = attempt(CMAKE, "-S", ROOT, "-B", tmp_path / "build", *options, "-DFETCHCONTENT_FULLY_DISCONNECTED=ON")
    assert f"lacks {header}; install {package}-" in refusal(result)
