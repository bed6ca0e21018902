"""Turns a stock model into a contender, at its best."""

import importlib
import os
from typing import Any

import torch

import leanops
from benchmarks.models.hand_tuned import Unpadded
from benchmarks.models.jobs import FLAGS, LIGER, OURS, Job
from benchmarks.models.networks import LAYERS, blocks
from benchmarks.ops.arena import check_inductor_vectorises

COMPILE_THREADS_SHARE = 4


def install(model: Any, job: Job, name: str, backend: str) -> Any:
    """The model to call."""
    if name in OURS:
        if name == "no_replay":  # Each contender has a process of its own.
            os.environ["LEANOPS_REPLAY"] = "0"
        leanops.convert(model, **FLAGS.get(name, {}))
    elif name in LIGER:
        liger = importlib.import_module("liger_kernel.transformers")
        apply = getattr(liger, f"apply_liger_kernel_to_{job.network.model_type}")
        base = model if job.network.lora_dropout is None else model.get_base_model()
        apply(model=base, cross_entropy=name != "liger", fused_linear_cross_entropy=name == "liger")
    elif name == "hand_tuned":
        model = Unpadded(model, job.network.head, job.batch, job.length)
    elif _builds_no_mask(job, name):
        build_no_mask(model)
    if form := job.compiled_as(name):
        _configure_compiler(job.device, backend, job.has_graphs(name))
        mode = "reduce-overhead" if job.has_graphs(name) else None
        options: dict[str, Any] = {"backend": backend, "mode": mode, "dynamic": None if job.varies else False}
        for module in blocks(model) if "blocks" in form else [model]:
            if type(module).__module__.startswith("torch.nn"):  # `Module.compile` silently skips torch's own classes.
                module.forward = torch.compile(module.forward, **options)
            else:
                module.compile(**options)
    return model


def changes(job: Job, name: str) -> list[str]:
    """What a user has to change for this contender, besides the line that installs it."""
    needs = {
        "flatten each batch, and replace the attention and the pooling": name == "hand_tuned",
        "call cudagraph_mark_step_begin once for each optimiser step": job.has_graphs(name),
        "pad to buckets": job.has_graphs(name) and job.varies,
        "register an attention that has no mask function": _builds_no_mask(job, name),
    }
    return [change for change, needed in needs.items() if needed]


def build_no_mask(model: Any) -> None:
    """Keeps a traced model without padding on torch's fastest attention.

    Eager transformers sees that no mask is needed. Traced, it builds one anyway: a dense one in place of `is_causal`,
    or one of stride 0, which no fused kernel takes. It builds none for an attention that has no mask function.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unpadded", AttentionInterface()["sdpa"])
    model.set_attn_implementation("unpadded")


def _builds_no_mask(job: Job, name: str) -> bool:
    has_masks = job.network.head != LAYERS and job.network.model_type != "resnet"
    return name.startswith("compile") and has_masks and not job.padded and not job.lengths


def _configure_compiler(device: str, backend: str, graphs: bool) -> None:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch._inductor import cudagraph_trees

    if backend == "inductor":
        check_inductor_vectorises(device)
    # Unlike blocks share one code object, and past the limit Dynamo would run them eagerly without failing.
    dynamo.recompile_limit, dynamo.fail_on_recompile_limit_hit = 64, True
    inductor.compile_threads = max(1, torch.get_num_threads() // COMPILE_THREADS_SHARE)
    if graphs and device == "cuda":
        # The first steps record no graph, but a backward pass that cannot be recorded expects their manager.
        cudagraph_trees.get_manager(torch.cuda.current_device())
