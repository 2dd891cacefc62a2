"""How attention knows where tokens are. Both ways work in float32: bfloat16 cannot count beyond 256."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.model.settings import ModelSettings, RopeScaling

Rotate = Callable[[jax.Array], jax.Array]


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


def rope(positions_BT: jax.Array, settings: ModelSettings) -> tuple[Rotate, None]:
    """Rotary embeddings (Su et al., 2021), in Hugging Face's half-split form."""
    angles = positions_BT[:, :, None, None].astype(jnp.float32) * frequencies(settings).astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    @jax.named_scope("rope")
    def rotate(x_BTHE: jax.Array) -> jax.Array:
        first, second = jnp.split(x_BTHE.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x_BTHE.dtype)

    return rotate, None


def alibi_slopes(heads: int) -> np.ndarray:
    """Heads beyond a power of two take every other slope of the next one (Press et al., 2022)."""
    power = 2 ** (heads.bit_length() - 1)
    exponents = np.concatenate([8 * np.arange(1, power + 1), 4 * (2 * np.arange(heads - power) + 1)]) / power
    return 2.0**-exponents


def alibi(positions_BT: jax.Array, settings: ModelSettings) -> tuple[Rotate, jax.Array]:
    return (lambda x_BTHE: x_BTHE), jnp.asarray(alibi_slopes(settings.num_heads), jnp.float32)


# Each gives a function for queries and keys, and the slopes of a bias on distance.
ENCODINGS: dict[str, Callable[..., tuple[Rotate, jax.Array | None]]] = {"rope": rope, "alibi": alibi}
