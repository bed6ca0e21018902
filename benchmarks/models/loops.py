"""The two ways to run steps: a loop of one's own, and transformers' `Trainer`."""

import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.models.batches import Batch
from benchmarks.models.jobs import Job
from benchmarks.models.networks import ENCODER

Step = Sequence[Batch]
"""The batches of one step of the optimiser: one, a bi-encoder's queries and documents, or those that accumulate."""

SIMILARITY_SCALE = 20


def now(device: str) -> float:
    """The time once the device has finished its work."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Loop:
    """Forward, and in training backward and a fused AdamW step."""

    def __init__(self, model: Any, job: Job, graphs: bool) -> None:
        self.model, self.job, self.graphs = model, job, graphs
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def forward(self, step: Step) -> Any:
        """The loss, or in eval the outputs."""
        job = self.job
        with torch.autocast(job.device, torch.bfloat16, job.autocast), torch.set_grad_enabled(job.training):
            outputs = [self.model(**batch) for batch in step]
            if not job.training:
                return outputs
            if job.network.head != ENCODER:
                return outputs[0]["loss"]
            queries, documents = (F.normalize(embeddings) for embeddings in outputs)
            return F.cross_entropy(SIMILARITY_SCALE * queries @ documents.T, torch.arange(job.batch, device=job.device))

    def run(self, steps: Sequence[Step]) -> float:
        """Takes the steps, and returns their seconds by the wall clock."""
        began = now(self.job.device)
        for step in steps:
            self._begin_step()
            if self.job.training:
                self.forward(step).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            else:
                self.forward(step)
        return now(self.job.device) - began

    def _begin_step(self) -> None:
        if self.graphs:  # Otherwise each compiled call may overwrite the outputs and gradients of the one before.
            torch.compiler.cudagraph_mark_step_begin()


class TrainerLoop(Loop):
    """A real `Trainer`, with accumulation and clipping. Each `train` empties the allocator, so `lead` refills it."""

    def __init__(self, model: Any, job: Job, graphs: bool, lead: Step) -> None:
        from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

        super().__init__(model, job, graphs)
        arguments = TrainingArguments(
            tempfile.gettempdir(),
            per_device_train_batch_size=1,
            gradient_accumulation_steps=job.accumulation,
            max_grad_norm=1.0,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            bf16=job.autocast,
            use_cpu=job.device == "cpu",
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Or it would spread the model over every GPU.
        self._lead, self._ends, clock = lead, list[float](), TrainerCallback()
        clock.on_step_begin = lambda *_, **__: self._begin_step()
        clock.on_step_end = lambda _, state, *__, **___: (
            self._ends.append(now(self.job.device)) if state.global_step in (1, state.max_steps) else None
        )
        # The data set's items are whole batches.
        self._trainer = Trainer(model, arguments, lambda items: items[0], optimizers=(self.optimizer, None))
        self._trainer.remove_callback(PrinterCallback)
        self._trainer.add_callback(clock)

    def run(self, steps: Sequence[Step]) -> float:
        """Takes the steps after an untimed one, and returns their seconds by the wall clock."""
        self._trainer.train_dataset = [batch for step in (self._lead, *steps) for batch in step]
        self._trainer.train()
        return self._ends[-1] - self._ends[-2]
