"""Scripts a small model made of leanops layers, and saves it for `serve`."""

import argparse

import torch
from torch import Tensor

import leanops


class FeedForward(torch.nn.Module):
    """A transformer's feed-forward block. `serve` reads `features` to shape its requests."""

    def __init__(self, features: int, p: float) -> None:
        super().__init__()
        self.features = features
        self.widen = torch.nn.Linear(features, 4 * features, bias=False)
        self.activate = leanops.nn.BiasDropoutAdd(4 * features, p, activation="gelu")
        self.narrow = torch.nn.Linear(4 * features, features, bias=False)
        self.add_and_norm = leanops.nn.BiasDropoutAddNorm(features, p)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[batch, features]` to the same shape."""
        normed: Tensor = self.add_and_norm(self.narrow(self.activate(self.widen(x))), x)[0]
        return normed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file to write")
    torch.jit.script(FeedForward(features=64, p=0.1)).save(parser.parse_args().path)
