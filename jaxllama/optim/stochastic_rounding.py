"""Keeps weights and moments in bfloat16, whose nearest value would lose every change of less than about 0.3%.

An update is computed in float32, and then rounded up or down at random, so that it is right on average (Zamirai et al.,
2020).
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.kernels.hashing import mix

PERIOD = 128  # rows. Those so far apart share their draws, as layers do, which biases no weight


def widened(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array, arrays)


def rounded_like(old: Any, new: Any, seed: Any) -> Any:
    def narrowed(path: tuple[Any, ...], before: jax.Array, after: jax.Array) -> jax.Array:
        salt = np.uint32(zlib.crc32(jax.tree_util.keystr(path).encode()))
        return to_bfloat16(after, mix(jnp.uint32(seed) + salt)) if before.dtype == jnp.bfloat16 else after

    return jax.tree.map_with_path(narrowed, old, new)


def to_bfloat16(x: jax.Array, seed: jax.Array) -> jax.Array:
    """A draw depends on the place in a matrix alone: not on the mesh, nor on the pieces in which it is updated."""
    rows, columns = jnp.indices((1, 1, *x.shape)[-2:], jnp.uint32, sparse=True)
    noise = mix(mix(seed + rows % PERIOD) + columns).reshape(x.shape[-2:])
    upper_half = (jax.lax.bitcast_convert_type(x, jnp.uint32) + (noise >> 16)) >> 16
    rounded = jax.lax.bitcast_convert_type(upper_half.astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(x), jnp.nan, rounded)  # the sum could carry a NaN round to zero
