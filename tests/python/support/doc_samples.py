"""The code samples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def samples(page, language):
    """Each block of `language` in the page, as (the number of its first line, its code)."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, block.start(1)) + 1, block[1]) for block in blocks]


def python_script(page):
    """The page's Python blocks as one script, in which each line has the number that it has in the page."""
    script = ""
    for line, code in samples(page, "python"):
        script += "\n" * (line - 1 - script.count("\n")) + code
    return script
