"""Rotary position embeddings, in Hugging Face's half-split form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.model.settings import ModelSettings, RopeScaling


def frequencies(settings: ModelSettings) -> np.ndarray:
    """Radians per position for each pair of channels."""
    plain = settings.rope_theta ** -(np.arange(0, settings.head_size, 2) / settings.head_size)
    scaling = RopeScaling.parse(settings.rope_scaling)
    if scaling is None:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor
    # Llama 3 slows the channels that turned only a little over the original length, and blends into those it keeps.
    turns = scaling.original_length * plain / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_frequency_factor, scaling.high_frequency_factor], [0, 1])
    return plain * (kept + (1 - kept) / scaling.factor)


class Rotation(NamedTuple):
    """Kept in float32: bfloat16 cannot tell neighbouring positions apart beyond 256."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions_BT: jax.Array, settings: ModelSettings) -> "Rotation":
        angles = positions_BT[:, :, None, None].astype(jnp.float32) * frequencies(settings).astype(np.float32)
        return cls(jnp.cos(angles), jnp.sin(angles))

    @jax.named_scope("rope")
    def apply(self, x_BTHE: jax.Array) -> jax.Array:
        first, second = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(x_BTHE.dtype)
