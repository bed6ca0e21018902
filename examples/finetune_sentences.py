"""Fine-tunes a sentence-transformers model, stock and after `leanops.convert`, and plots both losses.

The model learns to tell which line of a text file follows which, among the lines of a batch.
"""

import argparse
from typing import Any

import fine_tuning
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import batch_to_device
from text_file import read_text
from torch import Tensor

Columns = list[dict[str, Any]]
"""The tokens of some lines, and those of the lines that follow them."""


def ranking_loss(model: Any, columns: Columns) -> Tensor:
    """The model writes its embeddings into the dictionaries that it is given, so it gets copies."""
    loss: Tensor = MultipleNegativesRankingLoss(model)([dict(column) for column in columns], None)
    return loss


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    model = "sentence-transformers/all-MiniLM-L6-v2"
    parser = fine_tuning.make_parser(__doc__, model=model, learning_rate=5e-5, out="out/sentences")
    parser.add_argument("--batch", type=int, default=16, help="pairs of lines in each step")
    parser.add_argument("--length", type=int, default=64, help="the most tokens that are kept of a line")
    return parser


def main(arguments: list[str] | None = None) -> None:
    """Checks the arguments, then trains and reports."""
    parser = make_parser()
    args = fine_tuning.parse(parser, arguments, batch=2, length=3)
    torch.manual_seed(0)
    try:
        lines = [line for line in read_text(args.text).splitlines() if line.strip()]
        if len(lines) < 2 * args.batch:
            parser.error(f"{args.text} has {len(lines)} lines, but --batch {args.batch} needs {2 * args.batch}")
        model = SentenceTransformer(args.model, device=args.device).float()
        if model.transformers_model is not None:
            fine_tuning.check_length(model.transformers_model.config, args)
            model.max_seq_length = args.length
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    order = torch.Generator().manual_seed(0)

    def draw_batch() -> Columns:
        pairs = torch.randperm(len(lines) // 2, generator=order)[: args.batch].tolist()
        columns = ([lines[2 * pair + side] for pair in pairs] for side in (0, 1))
        return [batch_to_device(model.preprocess(column), args.device) for column in columns]

    fine_tuning.compare(model, ranking_loss, draw_batch, args)


if __name__ == "__main__":
    main()
