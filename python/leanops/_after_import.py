"""Runs code once another module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from leanops import _torch


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` now if the module `name` is loaded, and else as the last step of its import.

    The import is somebody else's, so an error in `action` is logged and goes no further.
    """

    def act() -> None:
        try:
            action()
        except _torch.MissingFromTorch as error:
            _torch.report(error)
        except Exception as error:
            _torch.report(f"leanops: its ops do not work with this torch's {name} ({type(error).__name__}: {error})")

    if name in sys.modules:
        act()
    else:
        sys.meta_path.insert(0, _Watcher(name, act))


class _Watcher:
    """A finder that leaves the finding to the others, and adds a step to the loader of one module."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too.
            if module.__name__ == name:
                self._action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
