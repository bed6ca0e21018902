"""The docs' links resolve, and their Python samples run as written. tests/consumer runs the C++ ones."""

import re

import pytest

from doc_samples import PAGES, python_script
from programs import run_python
from torchscript_names import needs_public_names

CASES = [
    pytest.param(page, id=page.name, marks=[needs_public_names] if "torch.jit." in script else [])
    for page in PAGES
    if (script := python_script(page))
]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """GitHub's anchor for a heading is in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!\w+://)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(page, link)] == []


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
