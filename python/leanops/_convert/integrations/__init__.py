"""What the converter knows about other libraries. Each file adds itself to `capture.integration.INTEGRATIONS`."""

from leanops._convert.integrations import (
    checkpointing_layers,
    compile_checks,
    device_maps,
    foreign_kernels,
    kv_cache,
    output_recorders,
    peft_layers,
    quantised_layers,
    zero3,
)

__all__ = [
    "checkpointing_layers",
    "compile_checks",
    "device_maps",
    "foreign_kernels",
    "kv_cache",
    "output_recorders",
    "peft_layers",
    "quantised_layers",
    "zero3",
]
