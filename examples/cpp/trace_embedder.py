"""Converts all-MiniLM-L6-v2, traces it with its fused ops, and saves it for `embed`."""

import argparse

import torch
import transformers
from torch import Tensor

import leanops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


class Embedder(torch.nn.Module):
    """What sentence-transformers computes: the mean of a text's token vectors, scaled to a length of 1."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        """Takes token ids and a bool mask, both `[batch, length]`. Returns float32 `[batch, 384]`."""
        # transformers takes a mask of four dimensions as it is. To build one would take it a dozen kernels.
        vectors = self.encoder(tokens, attention_mask=is_real[:, None, None]).last_hidden_state
        total = is_real[:, None].to(vectors.dtype) @ vectors
        return torch.nn.functional.normalize(total.squeeze(1).float())


def main() -> None:
    """Writes the file. It serves any batch size, and any length up to 512."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file to write")
    parser.add_argument("--device", default="cpu", help="where it will run")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--stock", action="store_true", help="do not convert the model, to compare")
    parser.add_argument("--random", action="store_true", help="take random weights, and download nothing")
    options = parser.parse_args()

    if options.random:
        torch.manual_seed(0)
        encoder = transformers.BertModel(transformers.BertConfig(**SIZES))
    else:
        encoder = transformers.BertModel.from_pretrained(NAME)
    encoder.pooler = None
    model = Embedder(encoder).to(options.device, getattr(torch, options.dtype)).eval()
    if not options.stock:
        leanops.convert(model)

    tokens = torch.randint(1000, (2, 16), device=options.device)
    with leanops.fused_tracing():
        traced = torch.jit.trace(model, (tokens, tokens >= 0))
    torch.jit.freeze(traced).save(options.path)


if __name__ == "__main__":
    main()
