"""What the tests of installed copies share."""

import os

import pytest
import torch

from environments import build_wheel
from leanops._loader import BUILD


@pytest.fixture(scope="session", autouse=True)
def _outside_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.chdir(tmp_path_factory.mktemp("outside"))
        yield


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """What `make wheel` writes, but only for the devices of the build under test, whose objects ccache has."""
    gpus = os.environ.get("TORCH_CUDA_ARCH_LIST", "native" if torch.cuda.is_available() else "")
    return build_wheel(tmp_path_factory.mktemp("wheel"), "--cpu" if BUILD["no_cuda_reason"] else f"--gpus={gpus}")
