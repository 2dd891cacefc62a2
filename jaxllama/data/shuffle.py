"""A seeded permutation that gives any one place without computing the others.

grain's is not used: it repeats an item when the largest index is a power of 4, its neighbours correlate (0.5 at a
billion rows), and stored runs need an order that no upgrade can change.
"""

from hashlib import blake2b

import numpy as np

_ROUNDS = 6


def noise(*numbers: int) -> int:
    """64 random bits that depend only on the numbers."""
    return int.from_bytes(blake2b((b"%d " * len(numbers) % numbers)[:-1], digest_size=8).digest())


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """64 random bits for each number (SplitMix64). NumPy's own generators may change between versions."""
    bits = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def shuffled(place: int, count: int, seed: int, epoch: int) -> int:
    """Where `place` falls in this epoch's order of `count` items.

    A Feistel network permutes the smallest range of 4**n that is large enough. Applying it until the result is below
    `count` permutes just those, in under four tries on average.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (noise(seed, epoch, turn, right) & mask)
        place = left << half | right
        if place < count:
            return place
