"""`torch.compile` reuses cached code only under the build of leanops that made it."""

import json
import shutil
import sys

import pytest

from programs import PACKAGE, run

# Programs set their own tags, and compile in threads other than the one that imported.
PROGRAM = """
import threading, torch, leanops
from torch._dynamo.utils import counters
from torch._inductor import config

def compile_and_run():
    torch.compiler.config.cache_key_tag = "the user's"
    config.cpp.vec_isa_ok = False
    torch.compile(lambda x: leanops.norm(x))(torch.randn(4, 16))

thread = threading.Thread(target=compile_and_run)
thread.start()
thread.join()
print(counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]["autograd_cache_miss"])
"""


@pytest.mark.slow
def test_an_upgrade_or_a_rebuild_misses_the_cache(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "leanops", ignore=shutil.ignore_patterns("include", "share"))
    record = package / "lib" / "leanops.json"

    def is_cache_hit():
        output = run(
            sys.executable, "-c", PROGRAM, cwd=tmp_path, PYTHONPATH=tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache"
        )
        return {"1 0": True, "0 1": False}[output.splitlines()[-1]]

    assert not is_cache_hit()
    assert is_cache_hit()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": "99.0.0"}))
    assert not is_cache_hit()
    with (package / "lib" / "libleanops.so").open("ab") as library:
        library.write(b"\0")
    assert not is_cache_hit()
