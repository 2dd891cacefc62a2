"""A hash of 32-bit words that is cheap enough for every element of an array. Stored checksums depend on it."""

import jax
import numpy as np


def mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer. It is one-to-one."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
