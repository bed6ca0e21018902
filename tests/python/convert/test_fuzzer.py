"""Generated blocks compute what they did before `convert`, and the fuzzer notices when they do not."""

import dataclasses
import re

import pytest
import torch

import leanops
from fuzzer import campaign, rounding, runs
from fuzzer.cases import Call, Case, case_of
from fuzzer.comparison import Unfused, compare

SEEDS_PER_TEST = 50


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 400, SEEDS_PER_TEST))
def test_generated_blocks_match_stock(first, device):
    results = list(campaign.outcomes(range(first, first + SEEDS_PER_TEST), device))
    reports = [campaign.report(case, outcome) for case, outcome in results if outcome.differences]
    assert not reports, "\n".join(reports)
    assert sum(outcome.is_fused for _, outcome in results) > 0.7 * SEEDS_PER_TEST


def test_a_seed_always_gives_the_same_case():
    assert case_of(1) == case_of(1)
    assert len({case_of(seed).source for seed in range(20)}) == 20


SOURCE = """
import torch


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        y = self.a(x)
        return torch.nn.functional.dropout(self.b(y).tanh(), RATE), y, y[:, 0]


def inputs(batch, length, call):
    return dict(x=torch.randn(batch, length, 8))
"""
CASE = Case(0, SOURCE.replace("RATE", "0.0"), (Call(2, 3), Call(2, 3, bad_input=True), Call(2, 3, backward="twice")))


def differences_with(forward, case=CASE):
    """What the fuzzer reports of a `convert` that gives the block this forward, which also gets the stock one."""

    def convert(block):
        stock = block.forward
        block.forward = lambda x: forward(block, stock, x)
        return block

    return "\n".join(compare(case, convert).differences)


def with_first(change):
    def forward(block, stock, x):
        first, *others = stock(x)
        return change(block, first), *others

    return forward


def fail(*_):
    raise RuntimeError("planted")


PLANTED = {
    "output 0 is .* from float64's": with_first(lambda _, y: y * 1.00002),
    "gradient of x is .* from float64's": with_first(lambda _, y: y + 1e-4 * (y - y.detach())),
    "second gradient of x is": with_first(lambda _, y: y + 1e-3 * (y - y.detach()).square()),
    "gradient of unused.bias is a tensor": with_first(lambda block, y: y + 0 * block.unused.bias),
    "output 0 has NaNs": with_first(lambda _, y: y / 0),
    "output 0 has dtype": with_first(lambda _, y: y.double()),
    "output 0 has shape": with_first(lambda _, y: y[None]),
    "output 0 has strides": with_first(lambda _, y: y.mT.contiguous().mT),
    "output 0 has requires_grad": with_first(lambda _, y: y.detach()),
    "aliases is": lambda _, stock, x: (*stock(x)[:2], stock(x)[2]),
    "gradient of output 1 is": lambda _, stock, x: (stock(x)[0], *stock(x)[1:]),
    "ours raises": fail,
    "stock raises": lambda _, stock, x: stock(x[..., :8]),
}


@pytest.mark.parametrize(("message", "forward"), PLANTED.items(), ids=list(PLANTED))
def test_a_planted_difference_is_reported(message, forward):
    assert re.search(message, differences_with(forward))


@pytest.mark.parametrize(("factor", "is_reported"), [(1, False), (1 + 2**-7, False), (1.1, True)])
def test_16_bit_results_may_differ_only_by_rounding(factor, is_reported):
    case = dataclasses.replace(CASE, autocast="torch.bfloat16")
    assert bool(differences_with(with_first(lambda _, y: y * factor), case)) == is_reported


def test_the_run_in_float64_draws_the_same_masks():
    """With other masks, stock's error would be so large that any result passed."""
    case = dataclasses.replace(CASE, source=SOURCE.replace("RATE", "0.5"), drops=True)
    with runs.loaded(case.source) as module:
        stock = runs.run(case, module, leanops.convert(runs.block_of(case, module)), Unfused)
    exact = rounding.run_in_float64(case, leanops.convert, Unfused)
    torch.testing.assert_close(*(each[0].seen["output 0"].values.float() for each in (stock, exact)))
