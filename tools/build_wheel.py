"""Builds the wheel that a maintainer publishes, for this interpreter's torch. `make wheel` runs it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]

# A second copy of any of these could not share torch's handles or threads, so the wheel must not hold one.
LOADED_BY_TORCH = ["libc10*.so", "libtorch*.so", "libgomp.so.*", "libcublas*.so.*", "libcudart.so.*", "libcudnn.so.*"]


def label(with_cuda: bool) -> str:
    """The version's local label, such as torch2.11.0.cu130."""
    if with_cuda and not torch.version.cuda:
        sys.exit(f"torch {torch.__version__} has no CUDA. For a CPU wheel, run: make wheel PRESET=cpu")
    device = f"cu{str(torch.version.cuda).replace('.', '')}" if with_cuda else "cpu"
    return f"torch{torch.__version__.partition('+')[0]}.{device}"


def run_for_wheel(folder: Path, *arguments: str | Path, **variables: str) -> Path:
    """Runs a Python module that writes one wheel into `folder`, and returns that."""
    if subprocess.run([sys.executable, "-m", *arguments], env=os.environ | variables, check=False).returncode != 0:
        sys.exit("No wheel was written. The cause is above.")
    (wheel,) = folder.glob("*.whl")
    return wheel


def build(folder: Path, with_cuda: bool, gpus: str) -> Path:
    """By way of the source archive, so that nothing from an earlier build gets in."""
    options = [
        "-DLEANOPS_WERROR=ON",
        os.environ.get("CMAKE_ARGS", ""),
        f"-DLEANOPS_WITH_CUDA={'ON' if with_cuda else 'OFF'} -DLEANOPS_RELOCATABLE=ON -UCMAKE_CUDA_ARCHITECTURES",
    ]
    # The GPUs that this machine has, or that its shell names, are not those of the wheel's users.
    targets = {"CUDAARCHS": "", "TORCH_CUDA_ARCH_LIST": gpus} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    settings = {"CMAKE_ARGS": " ".join(options), "LEANOPS_LABEL": label(with_cuda), **targets}
    return run_for_wheel(folder, "build", "--no-isolation", "--outdir", folder, ROOT, **settings)


def audit(wheel: Path, folder: Path) -> Path:
    """Gives the wheel the oldest manylinux tag that its symbols allow."""
    excluded = [f"--exclude={name}" for name in LOADED_BY_TORCH]
    audited = run_for_wheel(folder, "auditwheel", "repair", *excluded, "--wheel-dir", folder, wheel)
    with zipfile.ZipFile(audited) as archive:
        if strays := [name for name in archive.namelist() if name.startswith("leanops.libs/lib")]:
            sys.exit(f"No wheel was written: it would need {', '.join(strays)}. Build against torch's own wheel.")
    return audited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="leave out CUDA")
    parser.add_argument("--gpus", default="", help="as in TORCH_CUDA_ARCH_LIST; the default is T4 to Blackwell")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the wheel")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        wheel = audit(build(Path(scratch, "built"), not options.cpu, options.gpus), Path(scratch, "audited"))
        print(shutil.move(wheel, options.out / wheel.name))


if __name__ == "__main__":
    main()
