"""The docs' Python samples run as written. tests/consumer does the same for the C++ ones."""

import pytest

from doc_samples import PAGES, python_script
from programs import run_python


@pytest.mark.parametrize("page", [page for page in PAGES if python_script(page)], ids=lambda page: page.name)
def test_python_samples_run_in_order(page, tmp_path):
    # A real file, because TorchScript reads the source of what it compiles.
    script = tmp_path / f"{page.stem}_samples.py"
    script.write_text(python_script(page), encoding="utf-8")
    run_python(script, cwd=tmp_path)
