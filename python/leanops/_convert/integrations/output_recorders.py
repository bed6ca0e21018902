"""The hooks by which transformers collects hidden states, attention weights and router logits.

A model gets all of them the first time that it is asked for one, and keeps them. Each does nothing unless the present
forward pass has been asked for its kind of output.
"""

from collections.abc import Callable
from typing import Any

from leanops._convert.capture.integration import INTEGRATIONS, Integration
from leanops._patches import home_of

_HOME = "transformers.utils.output_capturing"


class OutputRecorders(Integration):
    """Tells those hooks from others."""

    def is_watching(self, hook: Callable[..., Any]) -> bool | None:
        """True also if transformers has moved what says which outputs are wanted."""
        if home_of(hook) != _HOME or getattr(hook, "__name__", "") != "output_capturing_hook":
            return None
        try:
            wanted = hook.__globals__["_active_collector"].get()
            key = (hook.__closure__ or ())[hook.__code__.co_freevars.index("key")].cell_contents
        except (KeyError, ValueError):
            return True
        return wanted is not None and key in wanted


INTEGRATIONS.append(OutputRecorders())
