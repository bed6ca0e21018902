"""Trains a converted model with the installed leanops, on the GPU if there is one. It needs nothing but torch.

It fails if a compiler is on the PATH, if the model is not fused, or if it does not learn.
"""

import shutil
import sys

import torch
from torch import nn
from torch.nn import functional as F

import leanops

WIDTH, VOCABULARY = 64, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.heads, self.gates = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.heads(self.first_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True).transpose(1, 2).flatten(2)
        gate, up = self.gates(self.second_norm(x)).chunk(2, -1)
        return x + F.dropout(self.down(F.silu(gate) * up), 0.1, self.training)


def main():
    assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "nvcc", "ptxas"]))
    device = "cuda" if torch.cuda.is_available() and not leanops._loader.BUILD["no_cuda_reason"] else "cpu"
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
    model = leanops.convert(nn.Sequential(*layers).to(device))
    tokens = (torch.arange(8)[:, None] + torch.arange(33)).remainder(VOCABULARY).to(device)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        report = leanops.explain(model, tokens[:, :-1])
    for _ in range(30):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = leanops.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"{leanops.__file__} on {device}, Python {sys.version}\n{report}\nloss {losses[0]:.3f} to {losses[-1]:.3f}")
    for op in ("attention", "dropout", "gate", "norm"):
        assert any(op in line.what for line in report.fused), op
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
