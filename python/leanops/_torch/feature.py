"""Looks torch's private names up on first use, and says what is lost when one has gone."""

import logging
from collections.abc import Callable
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch


class MissingFromTorch(RuntimeError):
    """A feature is off, since this torch lacks a name that it needs."""


class Feature:
    """The private names that one feature needs, as attributes. Using one that torch lacks raises MissingFromTorch.

    Args:
        description: What the user loses without them.
        names: "module:name" gives that object. "Class.attribute" gives a function that reads it from an instance.
    """

    def __init__(self, description: str, **names: str) -> None:
        self.description, self.names = description, names

    def __getattr__(self, alias: str) -> Any:
        if alias not in vars(self).get("names", ()):
            raise AttributeError(alias)
        name = self.names[alias]
        found = self._imported(name) if ":" in name else self._reader(name)
        setattr(self, alias, found)
        return found

    def check(self) -> None:
        """Looks up every name that needs no instance, for a feature that would else fail late or not at all."""
        for alias in self.names:
            getattr(self, alias)

    def missing(self, name: str | None) -> MissingFromTorch:
        """The error for a name that torch lacks."""
        return MissingFromTorch(
            f"leanops: {self.description} is off, because torch {torch.__version__} has no {name}. "
            "Install a newer leanops, or an older torch"
        )

    def _imported(self, name: str) -> object:
        try:
            return resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise self.missing(name.replace(":", ".").rstrip(".")) from error

    def _reader(self, name: str) -> Callable[[object], object]:
        attribute_of = attrgetter(name.partition(".")[2])

        def read(instance: object) -> object:
            try:
                return attribute_of(instance)
            except AttributeError as error:
                raise self.missing(name) from error

        return read


def report(problem: object) -> None:
    """Tells of a feature that is off, during an import. By the log, since a warning can be set to raise."""
    logging.getLogger("leanops").warning("%s", problem)
