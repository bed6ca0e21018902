"""A long run of the benchmark's jobs, with both flags, accumulation and evaluation, takes no more memory as it goes."""

import gc
import itertools
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import leanops
from benchmarks.models import jobs
from benchmarks.models.batches import ragged_batch
from benchmarks.models.loops import Loop

pytestmark = [pytest.mark.large, pytest.mark.cuda]

STEPS, STEPS_BETWEEN_EVALUATIONS, EVALUATION_BATCHES = 2000, 100, 4
MIB = 2**20


def ragged_steps(job, config, count):
    """No batch repeats, so new shapes and counts of tokens keep coming."""
    for lengths in zip(*(each.draw(count, job.batch) for each in job.lengths), strict=True):
        batches = [ragged_batch(job.network.head, config, each) for each in lengths]
        yield [{name: x.to(job.device) for name, x in batch.items()} for batch in batches]


def held():
    """MiB of tensors on the GPU, of its allocator's cache, and of the host's memory."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return [
        x / MIB for x in (torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), pages * resource.getpagesize())
    ]


def train(job):
    """Yields the mean loss since the last evaluation, and what is held after it. Every other step has two batches."""
    model = job.network.build(job.device, getattr(torch, job.weights_dtype))
    loop = Loop(leanops.convert(model, skip_padding=True, lazy_logits=True), job, graphs=False)
    evaluation = Loop(model, replace(job, training=False), graphs=False)
    steps = ragged_steps(job, model.config, 2 * STEPS)
    for _ in range(STEPS // STEPS_BETWEEN_EVALUATIONS):
        model.train()
        losses = []
        for index in range(STEPS_BETWEEN_EVALUATIONS):
            for step in itertools.islice(steps, 1 + index % 2):
                loss = loop.forward(step)
                loss.backward()
                losses.append(loss.detach())
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        model.eval()
        evaluation.run([*itertools.islice(steps, EVALUATION_BATCHES)])
        yield torch.stack(losses).mean().item(), *held()


@pytest.mark.parametrize("job", [jobs.LORA, jobs.EMBED], ids=["lora", "embed"])
def test_memory_is_flat_over_two_thousand_ragged_steps(job):
    pytest.importorskip("peft")
    rows = []
    for row in train(job):
        rows.append(row)
        print("loss {:.4f}; MiB allocated {:.1f}, reserved {:.0f}, on the host {:.1f}".format(*row), flush=True)
    losses, allocated, reserved, host = torch.tensor(rows).T
    half = len(rows) // 2
    assert losses.isfinite().all()
    # Caches fill in the first half. Later, a longer batch than any before may still need a segment of its own.
    assert allocated[half:].max() <= allocated[:half].max() + 4
    assert reserved[-1] <= 1.25 * reserved[half]
    assert host[-1] <= host[half] + 32
