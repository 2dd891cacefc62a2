"""Dropout with a key for each row, or for each head of each row, so that no mask depends on the mesh."""

import jax
import jax.numpy as jnp


def dropout(x: jax.Array, rate: float, keys: jax.Array | None) -> jax.Array:
    """`keys` has the leading axes of `x`. Without them, as in evaluation, nothing is dropped."""
    if keys is None or not rate:
        return x

    def mask(keys: jax.Array) -> jax.Array:
        return jax.vmap(mask)(keys) if keys.ndim else jax.random.bernoulli(keys, 1 - rate, inner_shape)

    inner_shape = x.shape[keys.ndim :]
    return jnp.where(mask(keys), x / (1 - rate), 0)


def split_each(keys: jax.Array | None, count: int) -> jax.Array | None:
    """Adds a last axis of `count` independent keys to one axis of keys."""
    return None if keys is None else jax.vmap(lambda key: jax.random.split(key, count))(keys)


def fold_each(keys: jax.Array | None, number: jax.Array | int) -> jax.Array | None:
    """Derives from each of one axis of keys the one with this number."""
    return None if keys is None else jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)
