"""What a user meets when the build and the machine do not fit. tests/consumer covers the ways to install."""

import pytest
import torch

import leanops
from leanops import _loader
from programs import run, run_python

CUDA_13_BUILD = {"torch": "2.11.0", "cuda": "13.0", "no_cuda_reason": ""}
CPU_BUILD = {"torch": "2.11.0", "cuda": "", "no_cuda_reason": "nvcc was not found"}


@pytest.fixture
def load_under(monkeypatch):
    """Calls the loader as if the library came from one build and ran under some torch. Returns the files it opened."""

    def load(build, torch_version, torch_cuda):
        opened = []
        monkeypatch.setattr(_loader, "BUILD", build)
        monkeypatch.setattr(torch, "__version__", torch_version)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.ops, "load_library", opened.append)
        _loader.load()
        return opened

    return load


@pytest.mark.parametrize(
    ("build", "version", "cuda", "names"),
    [
        (CPU_BUILD, "2.12.0+cpu", None, r"torch 2\.11\.0, but this is torch 2\.12\.0\+cpu"),
        (CPU_BUILD, "2.11.1.post1", None, r"torch 2\.11\.0, but this is torch 2\.11\.1\.post1"),
        (CPU_BUILD, "2.11.1", None, r"torch 2\.11\.0, but this is torch 2\.11\.1"),
        (CUDA_13_BUILD, "2.11.0+cu128", "12.8", r"with CUDA 13\.0, but this is .* with CUDA 12\.8"),
        (CUDA_13_BUILD, "2.11.0+cpu", None, r"with CUDA 13\.0, but this is .* without CUDA"),
    ],
)
def test_another_torch_is_refused_with_both_versions_and_the_fix(load_under, build, version, cuda, names):
    with pytest.raises(ImportError, match=names) as refusal:
        load_under(build, version, cuda)
    assert "pip install --no-build-isolation" in str(refusal.value)


@pytest.mark.parametrize(
    ("build", "version", "cuda"),
    [
        (CUDA_13_BUILD, "2.11.0+cu132", "13.2"),
        (CPU_BUILD, "2.11.0+cu130", "13.0"),
        (CPU_BUILD, "2.11.0.dev20260101+cpu", None),
        (CPU_BUILD, "2.11.0a0+git70d99e9", None),
        (CPU_BUILD, "2.11.0.post1", None),
        (CUDA_13_BUILD, "2.11.0.post300+cu130", "13.0"),
    ],
)
def test_other_builds_of_the_same_release_are_accepted(load_under, build, version, cuda):
    assert load_under(build, version, cuda) == [str(_loader.LIBRARY)]


@pytest.mark.slow
def test_the_version_is_checked_before_the_library_is_opened():
    script = """
import torch
torch.__version__ = "9.9.9"
try:
    import leanops
except ImportError as error:
    print(error, "; opened:", "libleanops" in open("/proc/self/maps").read())
"""
    output = run_python("-c", script)
    assert "this is torch 9.9.9" in output
    assert "opened: False" in output


def test_the_library_does_not_depend_on_python():
    dependencies = run("ldd", _loader.LIBRARY)
    assert "libtorch_cpu.so" in dependencies
    assert "libpython" not in dependencies
    assert "libtorch_python" not in dependencies


@pytest.mark.slow
def test_the_report_names_versions_back_ends_and_cpu_level():
    lines = (line.partition(":") for line in run_python("-m", "leanops").splitlines())
    report = {name: text.strip() for name, _, text in lines}
    assert report["leanops"] == leanops.__version__
    assert report["torch"] == torch.__version__
    assert report["CPU level"] == torch.backends.cpu.get_cpu_capability()
    links_cudnn = "libcudnn" in run("readelf", "--dynamic", _loader.LIBRARY)
    assert report["back ends"].startswith("CPU, CUDA" if links_cudnn else "CPU only, because")


@pytest.mark.skipif(not _loader.BUILD["no_cuda_reason"], reason="needs a CPU-only build")
def test_a_cpu_only_build_says_so_when_it_meets_a_cuda_tensor():
    # Without a GPU, a fake tensor stands in: the op refuses before it reads any data.
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, device="cuda")
    if torch.cuda.is_available():
        x = torch.empty(4, device="cuda")
    with pytest.raises(ValueError, match="built without CUDA"):
        leanops.dropout(x, 0.1)
