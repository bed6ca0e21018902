"""Writes tests/fixtures/<version>/: a small file in each stored format, which every later release must open.

Run it once for a release that adds a module or changes a format:

    PYTHONPATH=python python tests/python/make_fixtures.py

A cuDNN state that has met a GPU takes megabytes, so test_stored_formats.py makes that one as it runs.
"""

import io
import math
import zipfile
from pathlib import Path

import torch

import leanops
from module_table import MODULES, batch

FIXTURES = Path(__file__).parents[1] / "fixtures"
VALUE = [[0.1, -0.0, math.inf], [-math.inf, math.nan, 1000.0]]


def seeded_call(model, x):
    torch.manual_seed(5)
    return model(x).detach()


def save_without_source_paths(script, path):
    """TorchScript's debug records hold the paths of the machine that saved the file. It loads without them."""
    with (
        zipfile.ZipFile(io.BytesIO(script.save_to_buffer())) as whole,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as kept,
    ):
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))


def main():
    folder = FIXTURES / leanops.__version__
    folder.mkdir(parents=True)
    x = batch(rows=1)
    models = torch.nn.ModuleDict({row.name: row.build() for row in MODULES})
    for model in models.values():
        model(x)  # so that a cuDNN state is saved in mid-stream

    save_without_source_paths(torch.jit.script(models), folder / "scripted_modules.pt")
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "state_dicts.pt")
    state = models["cudnn_dropout_seeded"].layer.state
    (folder / "cudnn_state.bin").write_bytes(bytes(state.get_state().tolist()))
    outputs = {name: seeded_call(model, x) for name, model in models.items()}
    torch.save({"input": x, "outputs": outputs}, folder / "expected.pt")
    value = leanops.nn.Value(VALUE, dtype=torch.bfloat16, frozen=False)
    (folder / "value.json").write_text(value.to_json() + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
