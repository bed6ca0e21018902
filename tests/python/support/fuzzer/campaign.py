"""Runs many seeds, and words their failures."""

import gc

import torch

from fuzzer.cases import case_of
from fuzzer.comparison import compare

_SEEDS_BETWEEN_RESETS = 50
_MOST_LINES = 8


def outcomes(seeds, device):
    """Yields each seed's case and outcome."""
    for count, seed in enumerate(seeds, 1):
        case = case_of(seed, device)
        yield case, compare(case)
        if count % _SEEDS_BETWEEN_RESETS == 0:
            torch.compiler.reset()
            gc.collect()


def report(case, outcome):
    lines = [line[:400] for line in outcome.differences[:_MOST_LINES]]
    source = case.source[case.source.index("class Block") :]
    return "\n".join([f"seed {case.seed} differs:", *(f"  {line}" for line in lines), repr(case), source])


def tally(seeds, device):
    """Prints each failure. Returns the failing seeds, how many blocks stock ran, and how many of those were fused."""
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    failures, valid, fused = [], 0, 0
    for case, outcome in outcomes(seeds, device):
        valid += outcome.stock_ran
        fused += outcome.stock_ran and outcome.is_fused
        if outcome.differences:
            failures.append(case.seed)
            print(report(case, outcome), flush=True)
    return failures, valid, fused
