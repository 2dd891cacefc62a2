"""A seeded permutation that gives any one place without computing the others.

grain's is not used: it repeats an item when the largest index is a power of 4, its neighbours correlate (0.5 at a
billion rows), and stored runs need an order that no upgrade can change.
"""

from hashlib import blake2b

_ROUNDS = 6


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
            noise = int.from_bytes(blake2b(b"%d %d %d %d" % (seed, epoch, turn, right), digest_size=8).digest())
            left, right = right, left ^ (noise & mask)
        place = left << half | right
        if place < count:
            return place
