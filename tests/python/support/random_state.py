"""The default generators that a call on some device could draw from."""

import contextlib

import torch

from agreement import assert_identical


def generator_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def set_generator_states(states):
    for module, state in zip([torch, torch.cuda], states, strict=False):
        module.set_rng_state(state)


@contextlib.contextmanager
def untouched_generators(device):
    before = generator_states(device)
    yield
    assert_identical(generator_states(device), before)
