"""What the converter knows about transformers and PEFT. Each file adds itself to `capture.integration.INTEGRATIONS`."""

from leanops._convert.integrations import compile_checks, kv_cache, peft_layers

__all__ = ["compile_checks", "kv_cache", "peft_layers"]
