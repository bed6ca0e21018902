"""A model's rows and contenders, as the runner sees them."""

import contextlib
import gc
import importlib
import itertools
import math
import statistics
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.memory import cpu_bytes, gpu_bytes, saved_bytes
from benchmarks.harness.results import Label, Result
from benchmarks.harness.rows import Row
from benchmarks.models import peers
from benchmarks.models.batches import bucketed, even_batch, ragged_batch
from benchmarks.models.hand_tuned import flattened
from benchmarks.models.jobs import COMPILED, LIGER, LIGER_MODELS, Job
from benchmarks.models.loops import Loop, Step, TrainerLoop, now
from benchmarks.models.networks import blocks

TURN_SECONDS, MOST_STEPS_A_TURN = 0.15, 8
RAGGED_ROUNDS = 4
GRAPH_PASSES = 3
"""A CUDA graph's first pass is eager and its second records. The third records what was eager beside a new shape."""
PROFILED_STEPS, PROFILE_ROWS = 2, 30


def row(job: Job, profiled: Collection[str] = (), backend: str = "inductor") -> Row:
    """The job as a row of the report."""
    dtype = f"{job.dtype} autocast" if job.autocast else job.dtype
    label = Label(job.section, job.name, job.device, dtype, job.shape, torch.get_num_threads())
    make = partial(StepContender, job, profiled=profiled, backend=backend)
    obstacle = "Liger needs a GPU" if job.network.model_type in LIGER_MODELS else "Liger has no patch for this model"
    unsupported = (
        {} if job.network.model_type in LIGER_MODELS and job.device == "cuda" else dict.fromkeys(LIGER, obstacle)
    )
    rounds = (RAGGED_ROUNDS, RAGGED_ROUNDS) if job.lengths else Row.rounds
    return Row(label, make, job.contenders, job.targets, COMPILED, unsupported, rounds, job.gib)


def stock_steps(job: Job, config: Any) -> list[Step]:
    """The same steps for every contender, on the CPU. Of ragged ones the largest is first, to size the allocator."""
    head = job.network.head
    if not job.lengths:
        distances = range(1, job.length - 1) if job.new_lengths else []
        lengths = [job.length, *(job.length + sign * distance for distance in distances for sign in (1, -1))]
        return [[even_batch(head, config, job.batch, length, padded=job.padded)] for length in lengths]
    draws = [each.draw(job.steps * job.accumulation, job.batch).view(job.steps, -1, job.batch) for each in job.lengths]
    steps: list[Step] = [[ragged_batch(head, config, lengths) for lengths in step] for step in torch.cat(draws, 1)]
    largest = max(range(len(steps)), key=lambda index: _size(steps[index]))
    return steps[largest:] + steps[:largest]


class StepContender:
    """One contender's model and optimiser. It takes its first step when made."""

    def __init__(self, job: Job, name: str, profiled: Collection[str] = (), backend: str = "inductor") -> None:
        job = self.job = job.as_run_by(name)
        self.name, self._profiled, self._on_gpu = name, name in profiled, job.device == "cuda"
        if name in LIGER:
            importlib.import_module("liger_kernel.transformers.monkey_patch")
        model = job.network.build(job.device, getattr(torch, job.weights_dtype)).train(job.training)
        stock = stock_steps(job, model.config)
        self._tokens = [
            sum(int(batch["attention_mask"].sum()) for batch in step if "input_ids" in batch) for step in stock
        ]
        self.steps = [self._prepare(step) for step in stock]
        self._turns: list[tuple[float, list[int]]] = []
        self._order = iter(range(3, len(stock))) if job.new_lengths else itertools.cycle(range(len(stock)))

        began = now(job.device)
        parts = peers.install(model, job, name, backend), job, job.has_graphs(name)
        self.loop = TrainerLoop(*parts, lead=self.steps[0]) if job.accumulation > 1 else Loop(*parts)
        # Inductor tunes for the first sizes that it sees, and takes a length for dynamic once it has seen two. Those
        # of the lower quartile are near enough to the usual ones, and leave room for others that compile meanwhile.
        by_size = list({_size(step): step for step in sorted(self.steps, key=_size)}.values())
        first, *second = by_size[len(by_size) // 4 :][:2] if job.lengths else self.steps[:2]
        with _without_recording() if job.has_graphs(name) else contextlib.nullcontext():
            self.loop.run([first])
            self._figures = {"first step": now(job.device) - began}
            self._figures |= {"first held": gpu_bytes()[1]} if self._on_gpu and not job.has_graphs(name) else {}
            if second and name in COMPILED:
                self.park()
                self.loop.run(second)

    def park(self) -> None:
        """Frees the optimiser's state, which the next step makes anew, and the allocator's cache."""
        self.loop.optimizer.state.clear()
        gc.collect()
        if self._on_gpu:
            torch._C._cuda_clearCublasWorkspaces()  # One of these can pin the gigabytes of the block that it lies in.
            torch.cuda.empty_cache()

    def warm_up(self) -> None:
        """Runs every shape, since cuDNN plans and CUDA graphs are made for each. New lengths stay unseen."""
        self.park()
        graphs = self.job.has_graphs(self.name)
        steps = self.steps[1:3] if self.job.new_lengths and not graphs else self.steps
        # A batch without padding takes another path, in which transformers builds no mask.
        shapes = {tuple((*map(Tensor.size, batch.values()), _is_full(batch)) for batch in step): step for step in steps}
        self.loop.run([*shapes.values()] * (GRAPH_PASSES if graphs else 1) + steps[:1])
        gc.collect()
        gc.freeze()
        if self._on_gpu:
            self._held = [gpu_bytes()[1]]
            self._figures.setdefault("first held", self._held[0])
            torch.cuda.reset_peak_memory_stats()

    def turn(self) -> None:
        """A quarter of a ragged job's steps, or of another job's as many as take about `TURN_SECONDS`."""
        unit = 2 if self._on_gpu or self.job.new_lengths else 1  # On a GPU the host works ahead. Lengths come in pairs.
        seconds = self._turns[-1][0] / len(self._turns[-1][1]) if self._turns else math.inf
        count = min(unit * max(1, math.ceil(TURN_SECONDS / seconds / unit)), MOST_STEPS_A_TURN)
        indices = self._next(len(self.steps) // RAGGED_ROUNDS if self.job.lengths else count)
        self._turns.append((self.loop.run([self.steps[index] for index in indices]), indices))
        if self._on_gpu:
            self._held.append(gpu_bytes()[1])

    def finish(self, result: Result) -> Result:
        """Ragged steps differ, so their time is the mean. Otherwise it is the median over turns."""
        steps = [index for _, indices in self._turns for index in indices]
        mean = sum(seconds for seconds, _ in self._turns) / len(steps)
        wall = mean if self.job.lengths else statistics.median(seconds / len(each) for seconds, each in self._turns)
        result.figures = {**self._figures, "wall": wall, "steps": len(steps), **self._memory()}
        if tokens := statistics.mean(self._tokens[index] for index in steps):
            result.figures["tokens a second"] = tokens / wall
        if self.name not in COMPILED and any(target.measure == "nodes" for target in self.job.targets):
            with torch.autocast(self.job.device, torch.bfloat16, self.job.autocast):
                output = blocks(self.loop.model)[0](self.steps[0][0]["x"].detach().requires_grad_())
            result.figures["nodes"] = autograd_nodes(output)
        if self._profiled:
            self._profile(result)
        result.changes = peers.changes(self.job, self.name)
        return result

    def _prepare(self, step: Step) -> Step:
        job, graphs = self.job, self.job.has_graphs(self.name)
        if self.name == "hand_tuned":
            step = [flattened(batch, in_buckets=graphs) for batch in step]
        elif graphs and job.varies:
            step = [bucketed(batch) for batch in step]
        step = [{key: x.to(job.device) for key, x in each.items() if job.training or key != "labels"} for each in step]
        if job.varies and job.compiled_as(self.name) in ("compile", "compile_graphs"):
            for tensor in (tensor for batch in step for tensor in batch.values() if tensor.dim() == 2):
                torch._dynamo.maybe_mark_dynamic(tensor, 1)  # This saves compiling for one length first.
        return step

    def _next(self, count: int) -> list[int]:
        if len(indices := list(itertools.islice(self._order, count))) < count:
            raise RuntimeError(f"every length around {self.job.length} has been seen; ask for fewer --repeats")
        return indices

    def _memory(self) -> dict[str, float]:
        """`growth` is in bytes a step. A cache that fills once is not growth, so most intervals must show it."""
        if self._on_gpu:
            changes = zip(itertools.pairwise(self._held), self._turns, strict=True)
            growth = statistics.median_low((after - before) / len(turn[1]) for (before, after), turn in changes)
            return {"peak": gpu_bytes()[0], "last held": self._held[-1], "growth": growth}
        states = (value for state in self.loop.optimizer.state.values() for value in state.values())
        held = sum(tensor.nbytes for tensor in (*self.loop.model.parameters(), *states))
        # The profiler sees a tensor freed only if it saw it made, so the first step cannot tell growth.
        (peak, _), (_, growth) = (cpu_bytes(partial(self.loop.run, self.steps[:1])) for _ in range(2))
        return {"peak": held + peak, "growth": growth}

    def _profile(self, result: Result) -> None:
        """The costliest kernels, and the bytes saved for backward. The profiler slows every later launch."""
        steps = [self.steps[index] for index in self._next(PROFILED_STEPS)]
        unprofiled = self.loop.run(steps * PROFILED_STEPS) / PROFILED_STEPS
        count = len(steps) + isinstance(self.loop, TrainerLoop)
        activity = torch.profiler.ProfilerActivity.CUDA if self._on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
            self.loop.run(steps)
        clock = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        lines = [(each.key, each.count / count, getattr(each, clock) / 1e6 / count) for each in profile.key_averages()]
        lines = sorted((line for line in lines if line[2] > 0), key=lambda line: -line[2])
        rest = lines[PROFILE_ROWS:]
        result.profile = [*lines[:PROFILE_ROWS], ("the rest", sum(x[1] for x in rest), sum(x[2] for x in rest))]
        result.figures["saved"] = saved_bytes(self.loop.model, partial(self.loop.forward, steps[0]))
        if self._on_gpu:
            kernels = sum(line[2] for line in lines)
            # Ragged steps differ, so these very ones are timed.
            result.figures |= {"kernels": kernels, "wall over kernels": unprofiled / len(steps) / kernels}


def autograd_nodes(output: Tensor) -> int:
    """How many nodes backward would run, apart from those that accumulate a leaf's gradient."""
    nodes, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return len(nodes)


def _size(step: Step) -> int:
    return sum(tensor.numel() for batch in step for tensor in batch.values())


def _is_full(batch: dict[str, Tensor]) -> bool:
    return "attention_mask" not in batch or bool(batch["attention_mask"].all())


def _without_recording() -> Any:
    """A graph's pool cannot be freed, so a contender records none until its row's turn has come."""
    return importlib.import_module("torch._inductor.config").patch({"triton.cudagraph_capture_sizes": ()})
