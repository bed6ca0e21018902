"""The mask rule of docs/mask.md in NumPy. It shares no code with the library."""

import math
from fractions import Fraction

import numpy as np

LOW_32 = 2**32 - 1
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter, key):
    """Philox4x32-10 (Salmon and others, SC11). Each of the four counter words may be an array."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for round_number in range(10):
        first_key, second_key = (
            (word + round_number * step) & LOW_32 for word, step in zip(key, KEY_STEPS, strict=True)
        )
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ first_key, second & LOW_32, first >> 32 ^ d ^ second_key, first & LOW_32
    return np.stack([a, b, c, d], axis=-1).astype("<u4")


def halves(number):
    return number & LOW_32, number >> 32 & LOW_32


def draws(key, indices):
    """u(i) for each index. `key` is (seed, offset), signed or not."""
    seed, offset = key
    indices = np.asarray(indices, np.uint64)
    blocks, block_of = np.unique(indices.ravel() // 8, return_inverse=True)

    def lanes(numbers):
        words = philox((*halves(offset), *halves(numbers)), halves(seed))
        return words.view("<u2")[block_of, indices.ravel() % 8].astype(np.int64)

    return (lanes(blocks) << 16 | lanes(blocks + 2**63)).reshape(indices.shape)


def threshold(p):
    return math.floor(Fraction(p) * 2**32 + Fraction(1, 2))


def indices(size, shared_dims=(), global_size=None, global_offset=None):
    """Each element's index."""
    shared = {dim % len(size) for dim in shared_dims}
    index = np.zeros(size, np.uint64)
    for dim, coordinate in enumerate(np.indices(size, np.uint64, sparse=True)):
        if dim not in shared:
            index = index * (global_size or size)[dim] + coordinate + (global_offset[dim] if global_offset else 0)
    return index


def kept(size, p, key, **window):
    """True where an element survives."""
    return np.asarray(draws(key, indices(tuple(size), **window)) >= threshold(p))
