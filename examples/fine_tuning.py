"""What the fine-tuning examples share: the command line, training a model beside its converted copy, and the report."""

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

import leanops

Loss = Callable[[Any, Any], Tensor]
"""Of a model, on a batch."""


class FineTuning:
    """A model with its optimiser, and the loss and time of each step so far."""

    def __init__(self, model: torch.nn.Module, loss: Loss, args: argparse.Namespace) -> None:
        self.model, self.loss, self.on_gpu = model, loss, args.device == "cuda"
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.AdamW(trained, args.learning_rate, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.eval_losses: list[float] = []

    def step(self, batch: object) -> None:
        """One update, in bfloat16 autocast on a GPU."""
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.on_gpu):
            loss = self.loss(self.model, batch)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - began)

    @torch.no_grad()
    def evaluate(self, batch: object) -> None:
        """Notes the loss without dropout, and leaves the model ready to train."""
        self.eval_losses.append(self.loss(self.model.eval(), batch).item())
        self.model.train()


def compare(stock: torch.nn.Module, loss: Loss, draw_batch: Callable[[], object], args: argparse.Namespace) -> None:
    """Trains both models in turns on the same batches. Their dropout masks differ, so their losses do a little.

    With `--skip-padding` a third skips the padding. It draws the masks of the converted one.
    """
    logging.basicConfig(format="%(message)s")
    logging.getLogger("leanops").setLevel(logging.INFO)
    models = {"stock": stock.to(args.device), "converted": leanops.convert(copy.deepcopy(stock))}
    if args.skip_padding:
        models["skipping"] = leanops.convert(copy.deepcopy(stock), skip_padding=True)
    runs = {name: FineTuning(model, loss, args) for name, model in models.items()}
    eval_batch = draw_batch()
    for run in runs.values():
        run.evaluate(eval_batch)
    progress = trange(args.steps, desc="fine-tuning", unit="step")
    for step in progress:
        batch = draw_batch()
        for run in runs.values():
            torch.manual_seed(step)
            run.step(batch)
        progress.set_postfix({name: f"{run.losses[-1]:.2f}" for name, run in runs.items()}, refresh=False)
    for run in runs.values():
        run.evaluate(eval_batch)
    report(runs, args.out / "loss.png")


def report(runs: dict[str, FineTuning], path: Path) -> None:
    """A line and a curve for each model."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, nats")
    print(f"\n{'':10}{'step time':>12}{'first loss':>12}{'last loss':>12}")
    for name, run in runs.items():
        print(f"{name:10}{statistics.median(run.seconds) * 1e3:9.1f} ms{run.losses[0]:12.3f}{run.losses[-1]:12.3f}")
        axes.plot(run.losses, label=name, alpha=0.8)
    print(f"\n{'One batch without dropout':26}{'before':>8}{'after':>12}")
    for name, run in runs.items():
        print(f"{name:22}{run.eval_losses[0]:12.4f}{run.eval_losses[-1]:12.4f}")
    if "skipping" in runs:
        gap = max(abs(a - b) for a, b in zip(runs["converted"].losses, runs["skipping"].losses, strict=True))
        print(f"\nSkipping the padding moved a step's loss by at most {gap:.1e}.")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"\nLoss curves: {path}")


def make_parser(description: str, *, model: str, learning_rate: float, out: str) -> argparse.ArgumentParser:
    """The arguments that every example takes, with these defaults."""
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=model, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=50, help="updates of each model")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="AdamW's")
    parser.add_argument("--skip-padding", action="store_true", help="also train a copy that skips the padding")
    parser.add_argument("--device", choices=devices, default=devices[0], help="where to train")
    parser.add_argument("--out", type=Path, default=Path(out), help="a folder for the plot")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str] | None, **minima: int) -> argparse.Namespace:
    """Exits if an argument is below its minimum."""
    args = parser.parse_args(arguments)
    for name, least in {"steps": 1, "learning_rate": 0, **minima}.items():
        if not getattr(args, name) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {getattr(args, name)}")
    return args


def check_length(config: Any, args: argparse.Namespace) -> None:
    """Raises ValueError if a transformers model has fewer positions than `--length`. Some have no limit."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < longest < args.length:
        raise ValueError(f"--length must be at most {longest} for {args.model}, got {args.length}")
