"""Reads the text that an example trains on."""

from pathlib import Path


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with any line ends as "\\n". Raises ValueError, naming the file, if there is none."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty{' but for white space' if text else ''}")
    return text
