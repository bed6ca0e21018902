"""Keeps `torch.compile` from reusing code that it cached under another build of leanops.

The cache knows a graph by its public ops. The code that it holds calls the private ops that those became at the time.
"""

import zlib

from leanops._loader import LIBRARY, __version__
from leanops._torch import compile_cache

_SETTING = "unsafe_marked_cacheable_functions"
"""Torch's place for the versions of other libraries' functions. Unlike `cache_key_tag`, programs seldom replace it."""


def register() -> None:
    """Makes this build part of every cache key."""
    entry = {"leanops": f"{__version__} {zlib.crc32(LIBRARY.read_bytes()):08x}"}
    config = compile_cache.config
    # In newer releases of torch an assignment holds only for this thread, and other threads get the default.
    compile_cache.settings[_SETTING].default.update(entry)
    setattr(config, _SETTING, getattr(config, _SETTING) | entry)
