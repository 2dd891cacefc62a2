"""Rotary embeddings (Su et al., 2021), in Hugging Face's half-split form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rotation(NamedTuple):
    """Of each place's angle for each of the P pairs of channels. B is 1 if all rows have the same places."""

    cos_BTP: jax.Array
    sin_BTP: jax.Array


def turn(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@jax.named_scope("rope")
def rotate(x_BTHE: jax.Array, rotation: Rotation | None) -> jax.Array:
    if rotation is None:
        return x_BTHE
    halves = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
    return turn(*halves, *(table_BTP[:, :, None] for table_BTP in rotation)).astype(x_BTHE.dtype)
