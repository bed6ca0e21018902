"""`python -m leanops` prints what a bug report needs."""

import platform

import torch

from leanops._loader import BUILD, LIBRARY


def _target_name(target: str) -> str:
    """CMake's "90" is machine code and PTX, "90-real" the first and "90-virtual" the second."""
    number, _, kind = target.partition("-")
    return {"real": f"sm_{number}", "virtual": f"compute_{number}"}.get(kind, f"sm_{number}+PTX")


def _back_ends() -> str:
    if BUILD["no_cuda_reason"]:
        return f"CPU only, because {BUILD['no_cuda_reason']}"
    names = map(_target_name, BUILD["gpu_targets"].split(";"))
    return f"CPU, CUDA {BUILD['cuda']} ({', '.join(names)}), cuBLAS, cuDNN {torch.backends.cudnn.version()}"


def _gpus() -> str:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus) or "none"


def _main() -> None:
    report = {
        "leanops": BUILD["version"],
        "library": str(LIBRARY),
        "built with": f"torch {BUILD['torch']}, {BUILD['compiler']}",
        "back ends": _back_ends(),
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "CPU level": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        "GPUs": _gpus(),
    }
    for name, text in report.items():
        print(f"{name + ':':<12}{text}")


if __name__ == "__main__":
    _main()
