"""What the converter's tests share."""

import logging

import pytest

from leanops._convert import rules


@pytest.fixture
def report(caplog):
    caplog.set_level(logging.INFO, "leanops")
    return lambda: "\n".join(f"{r.levelname} {r.message}" for r in caplog.records if r.name == "leanops")


@pytest.fixture(autouse=True)
def _own_rules(monkeypatch):
    monkeypatch.setattr(rules, "_registered", dict(rules._registered))
