"""Skips, devices and seeding, shared by every test."""

import gc
import os

import hypothesis
import pytest
import torch

import torchscript_names

torchscript_names.restore()

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores. Two threads still split the kernels' work.
    torch.set_num_threads(2)


def pytest_configure():
    if os.environ.get("LEANOPS_REQUIRE_GPU") == "1" and not torch.cuda.is_available():
        raise pytest.UsageError(f"LEANOPS_REQUIRE_GPU is set, but torch {torch.__version__} sees no GPU.")


def pytest_collection_finish():
    """The collector would go through every test and imported module again and again, for a fifth of the run."""
    gc.freeze()
    gc.set_threshold(50_000)


# Before a test's own skip marks, so that the summary has one line for all that need a GPU.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("large") and "large" not in item.config.getoption("markexpr"):
        pytest.skip("needs tens of gigabytes: run with -m large")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The name of each kind of device."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
