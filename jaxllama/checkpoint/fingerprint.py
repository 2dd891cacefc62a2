"""Checksums of arrays, computed where the arrays are. Orbax keeps none, and restores a flipped bit as it finds it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.kernels.hashing import mix
from jaxllama.parallel import offload


@jax.jit
def checksum(array: jax.Array, *firsts: Any) -> jax.Array:
    """A sum modulo 2**32 over elements hashed with their indices, so it is the same on any mesh.

    The hash is one-to-one, so a change to any single element changes the sum. The checksums of slices add up to the
    whole's, when `firsts` say where each starts along the leading axes.
    """
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).astype(jnp.uint32)
    place = jnp.uint32(0x9E3779B9)
    for axis, index in enumerate(jnp.indices(array.shape, jnp.uint32, sparse=True)):
        place = mix(place + index + (jnp.uint32(firsts[axis]) if axis < len(firsts) else 0))
    return jnp.sum(mix(bits ^ place), dtype=jnp.uint32)


@jax.jit
def _survey(arrays: Any) -> Any:
    return jax.tree.map(lambda array: (checksum(array), jnp.isfinite(array).all()), arrays)


def describe(groups: Mapping[str, Mapping[str, jax.Array]]) -> dict[str, dict[str, dict[str, Any]]]:
    """What a checkpoint records about each array."""
    at_hand = _survey(jax.tree.map(lambda array: None if offload.is_on_host(array) else array, groups))
    # One at a time, because the devices may have no room for all that is offloaded.
    survey = jax.tree.map(
        lambda array, found: jax.device_get(found or _survey(offload.to_device(array))), groups, jax.device_get(at_hand)
    )
    return {
        group: {
            name: {
                "shape": list(array.shape),
                "dtype": str(array.dtype),
                "checksum": int(survey[group][name][0]),
                "finite": bool(survey[group][name][1]),
            }
            for name, array in arrays.items()
        }
        for group, arrays in groups.items()
    }
