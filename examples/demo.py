"""Trains a character-level transformer on leanops and on stock PyTorch, then scripts, saves and loads it."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from char_transformer import CharTransformer, copy_weights
from matplotlib.figure import Figure
from text_file import read_text
from torch import Tensor
from tqdm import trange

CONTEXT = 64
BATCH = 32
HELD_OUT_WINDOWS = 256
# The last tenth is held out, and must fill a window of the context and the character after it.
MIN_CHARACTERS = 10 * (CONTEXT + 1)


def read_corpus(path: Path) -> str:
    """The text of a file. Raises ValueError, naming the file and the cause, if there is too little to train on."""
    text = read_text(path)
    if len(text) < MIN_CHARACTERS:
        raise ValueError(f"{path} has {len(text)} characters, but training needs at least {MIN_CHARACTERS}")
    return text


class Corpus:
    """A text as character numbers, in windows of the context and the character after it."""

    def __init__(self, text: str, device: str) -> None:
        numbers = {character: number for number, character in enumerate(sorted(set(text)))}
        data = torch.tensor([numbers[character] for character in text], device=device)
        split = len(text) - len(text) // 10
        self.vocabulary = len(numbers)
        self._training = data[:split].unfold(0, CONTEXT + 1, 1)
        self.held_out = data[split:].unfold(0, CONTEXT + 1, max(CONTEXT, (len(text) - split) // HELD_OUT_WINDOWS))
        self._generator = torch.Generator().manual_seed(0)

    def batch(self) -> Tensor:
        """Random training windows."""
        return self._training[torch.randint(len(self._training), (BATCH,), generator=self._generator)]


class Trainer:
    """Trains one model, and keeps each step's loss and time."""

    def __init__(self, model: CharTransformer, steps: int) -> None:
        self.model = model
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
        )

    def step(self, windows: Tensor) -> None:
        """One update."""
        began = time.perf_counter()
        loss = self._loss(windows)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        self._schedule.step()
        self.losses.append(loss.item())  # Waits for the GPU.
        self.seconds.append(time.perf_counter() - began)

    def saved_bytes(self, windows: Tensor) -> int:
        """The memory that a training step holds from forward to backward, parameters apart."""
        parameters = {parameter.data_ptr() for parameter in self.model.parameters()}
        sizes: dict[int, int] = {}

        def record(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = 0 if storage.data_ptr() in parameters else storage.nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self._loss(windows, training=True)
        return sum(sizes.values())

    def held_out_loss(self, windows: Tensor) -> float:
        """The loss without dropout, in nats a character."""
        with torch.no_grad():
            return self._loss(windows, training=False).item()

    def _loss(self, windows: Tensor, training: bool = True) -> Tensor:
        if self.model.training != training:
            self.model.train(training)
        return F.cross_entropy(self.model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(corpus: Corpus, steps: int, device: str) -> dict[str, Trainer]:
    """Trains both builds in turns, from the same weights and on the same batches."""
    torch.manual_seed(0)
    lean, stock = (CharTransformer(corpus.vocabulary, lean=ours, context=CONTEXT).to(device) for ours in (True, False))
    copy_weights(lean, stock)
    trainers = {"leanops": Trainer(lean, steps), "stock PyTorch": Trainer(stock, steps)}
    progress = trange(steps, desc="training", unit="step", mininterval=0.5)
    for _ in progress:
        windows = corpus.batch()
        for trainer in trainers.values():
            trainer.step(windows)
        progress.set_postfix({name: f"{trainer.losses[-1]:.2f}" for name, trainer in trainers.items()}, refresh=False)
    return trainers


def print_comparison(trainers: dict[str, Trainer], corpus: Corpus) -> None:
    """A line for each build."""
    windows = corpus.batch()
    print(f"\n{'':14}{'step time':>12}{'saved for backward':>21}{'held-out loss':>16}")
    for name, trainer in trainers.items():
        milliseconds, megabytes = statistics.median(trainer.seconds) * 1e3, trainer.saved_bytes(windows) / 1e6
        print(f"{name:14}{milliseconds:9.1f} ms{megabytes:18.1f} MB{trainer.held_out_loss(corpus.held_out):16.3f}")


def plot_losses(trainers: dict[str, Trainer], path: Path) -> None:
    """Both training curves in one picture."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, nats a character")
    for name, trainer in trainers.items():
        axes.plot(trainer.losses, label=name, linewidth=1, alpha=0.8)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def survives_saving(model: CharTransformer, text: Tensor, path: Path) -> bool:
    """Whether the model gives the same bits once it is scripted, saved and loaded."""
    torch.jit.save(torch.jit.script(model.eval()), path)
    with torch.no_grad():
        return torch.equal(torch.jit.load(path)(text), model(text))


def main(arguments: list[str] | None = None) -> None:
    """The command line."""
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own help topics)")
    parser.add_argument("--steps", type=int, default=350, metavar="N", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("out/demo"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--device", choices=devices, default=devices[0], help="default: %(default)s")
    args = parser.parse_args(arguments)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        text = read_corpus(args.text) if args.text else "\n".join(topics.values())
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    corpus = Corpus(text, args.device)
    print(f"Training on {len(text):,} characters of {corpus.vocabulary} kinds, on {args.device}.", flush=True)
    trainers = train(corpus, args.steps, args.device)
    print_comparison(trainers, corpus)
    plot_path, model_path = args.out / "loss.png", args.out / "model.pt"
    plot_losses(trainers, plot_path)
    print(f"\nLoss curves: {plot_path}")
    if not hasattr(torch.jit, "script"):
        print(f"The model was not saved, as torch {torch.__version__} has no torch.jit.script.")
        return
    if not survives_saving(trainers["leanops"].model, corpus.held_out[:BATCH, :-1], model_path):
        sys.exit(f"The model loaded from {model_path} gives another output than the one that was saved.")
    print(f"Scripted, saved and loaded, with the same output: {model_path}")


if __name__ == "__main__":
    main()
