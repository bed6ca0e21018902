"""What the converter's tests share."""

import logging
from unittest import mock

import pytest

from leanops._convert import rules
from leanops._convert.padding import skipping
from leanops._torch.capture import Tracer
from plans import watching_plans


@pytest.fixture
def report(caplog):
    caplog.set_level(logging.INFO, "leanops")
    return lambda: "\n".join(f"{r.levelname} {r.message}" for r in caplog.records if r.name == "leanops")


@pytest.fixture(autouse=True)
def _own_rules(monkeypatch):
    monkeypatch.setattr(rules, "_registered", dict(rules._registered))


@pytest.fixture
def _skipping_at_any_size(monkeypatch):
    """On a GPU, a test's model is too small for skipping its padding to pay."""
    monkeypatch.setattr(skipping, "LEAST_ON_TENSOR_CORES", 0)


@pytest.fixture
def plans():
    """The steps of each plan that has run."""
    with watching_plans() as ran:
        yield ran


@pytest.fixture
def captures():
    """Counts the attempts at a capture."""
    with mock.patch.object(Tracer, "capture", autospec=True, side_effect=Tracer.capture) as spy:
        yield spy
        spy.reset_mock()
