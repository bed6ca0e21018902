"""Trains the demo's model, with dropout on, on 1, 2, 4... processes, and shows that the loss curves agree.

torchrun --standalone --nproc-per-node 4 examples/sharded_training.py
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from char_transformer import CharTransformer
from demo import BATCH, CONTEXT, Corpus
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import leanops

# Rounding stays far below this, though its effect grows with the steps. Another mask does not.
TOLERANCE = 1e-3


def train(group: dist.ProcessGroup, device: str, wrapper: str, steps: int) -> Tensor:
    """Trains on the processes of `group`, and returns each step's loss over the whole batch."""
    rank, count = group.rank(), group.size()
    corpus = Corpus("\n".join(topics.values()), device)
    torch.manual_seed(0)  # The same on every rank.
    # Portable layers draw their keys on the CPU, so a GPU drops what a CPU drops.
    model: nn.Module = CharTransformer(corpus.vocabulary, context=CONTEXT, portable=True).to(device)
    if count > 1 and wrapper == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif count > 1:
        fully_shard(model, mesh=DeviceMesh.from_group(group, device))
    leanops.distributed.shard_batch(model, rank, count)

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = torch.empty(steps, device=device)
    for step in range(steps):
        windows = corpus.batch().chunk(count)[rank]
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()
    dist.all_reduce(losses, group=group)
    return losses.cpu() / count


def train_each_way(device: str, wrapper: str, steps: int) -> dict[str, Tensor]:
    """The losses of one process on the CPU, then of the first 1, 2, 4... ranks on `device`. Rank 0 gets them all."""
    counts = [count for count in range(1, dist.get_world_size() + 1) if BATCH % count == 0]
    curves = {}
    for where, count in dict.fromkeys([("cpu", 1), *((device, count) for count in counts)]):
        group = dist.new_group(list(range(count)))
        if dist.get_rank() < count:
            name = f"{count} x {where}"
            if dist.get_rank() == 0:
                print(f"Training on {name}...", flush=True)
            curves[name] = train(group, where, wrapper, steps)
    return curves


def report(curves: dict[str, Tensor], path: Path) -> float:
    """Prints and plots the curves, and returns the largest difference from the first."""
    first = next(iter(curves.values()))
    differences = {name: (losses - first).abs().max() for name, losses in curves.items()}
    print(f"\n{'processes':12}{'first loss':>12}{'last loss':>12}{'largest difference':>21}")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, nats a character")
    for order, (name, losses) in enumerate(curves.items()):
        print(f"{name:12}{losses[0]:12.6f}{losses[-1]:12.6f}{differences[name]:21.1e}")
        # Ever thinner, since the curves lie on one another.
        axes.plot(losses, label=name, linewidth=2 * (len(curves) - order) - 1)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nLoss curves: {path}")
    return torch.stack(list(differences.values())).max().item()


def main() -> None:
    """The command line."""
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50, metavar="N", help="default: %(default)s")
    parser.add_argument("--wrapper", choices=["ddp", "fsdp"], default="ddp", help="default: %(default)s")
    parser.add_argument("--device", choices=devices, default=devices[0], help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("out/sharded"), metavar="DIR", help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if not dist.is_torchelastic_launched():
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 4 {sys.argv[0]}")

    backend = "gloo"
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        # NCCL needs a GPU for each process.
        if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend)
    curves = train_each_way(args.device, args.wrapper, args.steps)
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first and not report(curves, args.out / "loss.png") <= TOLERANCE:
        sys.exit(f"The curves differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
