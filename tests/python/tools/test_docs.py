"""The docs' Python samples run as written. tests/consumer does the same for the C++ ones."""

import pytest

from doc_samples import PAGES, python_script
from programs import run_python
from torchscript_names import needs_public_names

CASES = [
    pytest.param(page, id=page.name, marks=[needs_public_names] if "torch.jit." in script else [])
    for page in PAGES
    if (script := python_script(page))
]


@pytest.mark.parametrize("page", CASES)
@pytest.mark.slow
def test_python_samples_run_in_order(page, tmp_path):
    # A real file, because TorchScript reads the source of what it compiles.
    script = tmp_path / f"{page.stem}_samples.py"
    text = python_script(page)
    if "init_device_mesh" in text:
        # After a DTensor, gloo's threads outlive their group. One that frees a tensor while Python exits aborts it.
        text += "import os\nos._exit(0)\n"
    script.write_text(text, encoding="utf-8")
    run_python(script, cwd=tmp_path)
