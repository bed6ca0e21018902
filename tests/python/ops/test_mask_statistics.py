"""Masks look like independent coin tosses: every figure is within five standard deviations."""

import math

import pytest
import torch

import leanops
from op_table import P, each, each_dtype, named

DROPOUTS = named("dropout", "cudnn_dropout")
SIDE = 512


def kept_by(row, device, dtype=torch.float32):
    return row(torch.ones(SIDE, SIDE, device=device, dtype=dtype))[0] != 0


def standardised(kept, p=P):
    """With mean 0 and variance 1, if the rate is right."""
    return (kept.double() - (1 - p)) / math.sqrt(p * (1 - p))


def assert_mean_is_noise(values, dim=None):
    count = values.numel() if dim is None else values.shape[dim]
    assert values.mean(dim).abs().max() * math.sqrt(count) < 5


@each(DROPOUTS)
@each_dtype
@pytest.mark.parametrize("p", [0.0001, 0.1, 0.999])
def test_the_rate_is_right_in_every_dtype(row, dtype, p, device):
    assert_mean_is_noise(standardised(kept_by(row.but(p=p), device, dtype), p))


@each(DROPOUTS)
def test_the_rate_is_right_in_every_row_column_and_lane(row, device):
    values = standardised(kept_by(row, device))
    assert_mean_is_noise(values, 0)
    assert_mean_is_noise(values, 1)
    assert_mean_is_noise(values.view(-1, 8), 0)


@each(DROPOUTS)
def test_elements_are_uncorrelated_at_every_power_of_two_lag(row, device):
    values = standardised(kept_by(row, device)).flatten()
    for lag in (2**power for power in range(18)):
        assert_mean_is_noise(values[lag:] * values[:-lag])


def assert_unrelated(first, second):
    """Also when one is shifted by a block or two, as overlapping streams would be."""
    first, second = standardised(first).flatten(), standardised(second).flatten()
    for shift in (-16, -8, -4, 0, 4, 8, 16):
        assert_mean_is_noise(first * second.roll(shift))


@each(DROPOUTS)
def test_successive_calls_are_uncorrelated(row, device):
    assert_unrelated(kept_by(row, device), kept_by(row, device))


@pytest.mark.parametrize("neighbour", [(1, 0), (0, 1), (2**32, 0), (0, 2**32), (0, -(2**63))], ids=str)
def test_neighbouring_keys_are_uncorrelated(neighbour, device):
    keys = (torch.tensor(key, device=device) for key in [(0, 0), neighbour])
    assert_unrelated(*(leanops.dropout_mask([SIDE, SIDE], P, key) for key in keys))
