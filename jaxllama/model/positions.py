"""How attention knows where tokens are. Both ways work in float32: bfloat16 cannot count beyond 256."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.kernels.rope import Rotation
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


def rope(positions_BT: jax.Array, settings: ModelSettings) -> tuple[Rotation, None]:
    angles_BTP = positions_BT[:, :, None].astype(jnp.float32) * frequencies(settings).astype(np.float32)
    return Rotation(jnp.cos(angles_BTP), jnp.sin(angles_BTP)), None


def alibi_slopes(heads: int) -> np.ndarray:
    """Heads beyond a power of two take every other slope of the next one (Press et al., 2022)."""
    power = 2 ** (heads.bit_length() - 1)
    exponents = np.concatenate([8 * np.arange(1, power + 1), 4 * (2 * np.arange(heads - power) + 1)]) / power
    return 2.0**-exponents


def alibi(positions_BT: jax.Array, settings: ModelSettings) -> tuple[None, jax.Array]:
    return None, jnp.asarray(alibi_slopes(settings.num_heads), jnp.float32)


# Each gives a rotation for queries and keys, and the slopes of a bias on distance.
ENCODINGS: dict[str, Callable[..., tuple[Rotation | None, jax.Array | None]]] = {"rope": rope, "alibi": alibi}
