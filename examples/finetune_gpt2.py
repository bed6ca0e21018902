"""Fine-tunes distilgpt2 on a text file, stock and after `leanops.convert`, and plots both losses."""

import argparse
import copy
import logging
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from text_file import read_text
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import leanops


class FineTuning:
    """A model with its optimiser, and the loss and time of each step so far."""

    def __init__(self, model: torch.nn.Module, learning_rate: float) -> None:
        self.model = model.train()
        self.optimiser = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> None:
        """One update, in bfloat16 autocast on a GPU."""
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - began)


def fine_tune(stock: torch.nn.Module, tokens: Tensor, args: argparse.Namespace) -> dict[str, FineTuning]:
    """Trains both models in turns on the same batches. Their dropout masks differ, so their losses do a little."""
    converted = leanops.convert(copy.deepcopy(stock))
    runs = {"stock": FineTuning(stock, args.learning_rate), "converted": FineTuning(converted, args.learning_rate)}
    windows = tokens.unfold(0, args.length, 1)
    progress = trange(args.steps, desc="fine-tuning", unit="step")
    for _ in progress:
        batch = windows[torch.randint(len(windows), (args.batch,))].to(args.device)
        for run in runs.values():
            run.step(batch)
        progress.set_postfix({name: f"{run.losses[-1]:.2f}" for name, run in runs.items()}, refresh=False)
    return runs


def report(runs: dict[str, FineTuning], path: Path) -> None:
    """A line and a curve for each model."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, nats a token")
    print(f"\n{'':10}{'step time':>12}{'first loss':>12}{'last loss':>12}")
    for name, run in runs.items():
        print(f"{name:10}{statistics.median(run.seconds) * 1e3:9.1f} ms{run.losses[0]:12.3f}{run.losses[-1]:12.3f}")
        axes.plot(run.losses, label=name, alpha=0.8)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"\nLoss curves: {path}")


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=50, help="updates of each model")
    parser.add_argument("--batch", type=int, default=4, help="windows of the text in each step")
    parser.add_argument("--length", type=int, default=128, help="tokens in each window")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="AdamW's")
    parser.add_argument("--device", choices=devices, default=devices[0], help="where to train")
    parser.add_argument("--out", type=Path, default=Path("out/finetune"), help="a folder for the plot")
    return parser


def main(arguments: list[str] | None = None) -> None:
    """Checks the arguments, then trains and reports."""
    parser = make_parser()
    args = parser.parse_args(arguments)
    for name, least in (("steps", 1), ("batch", 1), ("length", 2), ("learning_rate", 0)):
        if not getattr(args, name) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {getattr(args, name)}")
    try:
        text = read_text(args.text)
        tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
        if args.length > len(tokens):
            parser.error(f"{args.text} has {len(tokens)} tokens, but --length is {args.length}")
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        if args.length > (longest := model.config.max_position_embeddings):
            parser.error(f"--length must be at most {longest} for {args.model}, got {args.length}")
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    logging.basicConfig(format="%(message)s")
    logging.getLogger("leanops").setLevel(logging.INFO)
    torch.manual_seed(0)
    report(fine_tune(model.to(args.device), tokens, args), args.out / "loss.png")


if __name__ == "__main__":
    main()
