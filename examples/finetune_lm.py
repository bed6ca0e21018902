"""Fine-tunes a causal language model on a text file, stock and after `leanops.convert`, and plots both losses."""

import argparse
import re
from typing import Any

import fine_tuning
import torch
from text_file import read_text
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100


def next_token_loss(model: Any, labels: Tensor) -> Tensor:
    """The model's own. Padding has the label that the loss ignores."""
    is_real = labels != IGNORED
    loss: Tensor = model(input_ids=labels * is_real, attention_mask=is_real.long(), labels=labels, use_cache=False).loss
    return loss


def texts_of(text: str, tokenizer: Any, args: argparse.Namespace) -> Tensor | list[Tensor]:
    """Every window of `--length` tokens. With `--skip-padding`, the paragraphs, which are cut to that length."""
    if args.skip_padding:
        paragraphs = tokenizer(re.split(r"\n\s*\n", text), verbose=False).input_ids
        if texts := [torch.tensor(each[: args.length]) for each in paragraphs if len(each) > 1]:
            return texts
        raise ValueError(f"{args.text} has no paragraph of two tokens or more")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if args.length > len(tokens):
        raise ValueError(f"{args.text} has {len(tokens)} tokens, but --length is {args.length}")
    return tokens.unfold(0, args.length, 1)


def with_lora(model: Any, args: argparse.Namespace) -> Any:
    """Freezes the model, and gives an adapter to each linear layer but the head."""
    try:
        from peft import LoraConfig, get_peft_model
    except ModuleNotFoundError as error:
        raise ValueError(f"--lora needs `pip install peft`: {error}") from error
    sizes = {"r": args.lora_rank, "lora_alpha": 2 * args.lora_rank}
    return get_peft_model(model, LoraConfig(**sizes, lora_dropout=args.lora_dropout, target_modules="all-linear"))


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = fine_tuning.make_parser(__doc__, model="distilbert/distilgpt2", learning_rate=1e-4, out="out/finetune")
    parser.add_argument("--batch", type=int, default=4, help="windows or paragraphs in each step")
    parser.add_argument("--length", type=int, default=128, help="tokens in each window")
    parser.add_argument("--lora", action="store_true", help="train PEFT's LoRA adapters in place of the weights")
    parser.add_argument("--lora-rank", type=int, default=16, help="of each adapter")
    parser.add_argument("--lora-dropout", type=float, default=0.05, help="on each adapter's input")
    return parser


def main(arguments: list[str] | None = None) -> None:
    """Checks the arguments, then trains and reports."""
    parser = make_parser()
    args = fine_tuning.parse(parser, arguments, batch=1, length=2, lora_rank=1, lora_dropout=0)
    if args.lora_dropout >= 1:
        parser.error(f"--lora-dropout must be less than 1, got {args.lora_dropout}")
    torch.manual_seed(0)
    try:
        text = read_text(args.text)
        texts = texts_of(text, AutoTokenizer.from_pretrained(args.model), args)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        fine_tuning.check_length(model.config, args)
        if args.lora:
            model = with_lora(model, args)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    order = torch.Generator().manual_seed(0)

    def draw_batch() -> Tensor:
        drawn = [texts[index] for index in torch.randint(len(texts), (args.batch,), generator=order).tolist()]
        return pad_sequence(drawn, batch_first=True, padding_value=IGNORED).to(args.device)

    fine_tuning.compare(model, next_token_loss, draw_batch, args)


if __name__ == "__main__":
    main()
