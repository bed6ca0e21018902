"""Whether a test can get real weights from the Hugging Face Hub."""

import functools

import pytest


@functools.cache
def why_unreachable():
    """One request without retries, which would take half a minute for each file."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url("distilbert/distilgpt2", "config.json"), timeout=30)
    except Exception as error:  # The types are those of whichever HTTP library this release of the client uses.
        return f"cannot reach the Hugging Face Hub: {error}"
    return None
