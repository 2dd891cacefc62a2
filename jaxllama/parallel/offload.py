"""Arrays that are kept in the host's memory, and visit the device only while they are used."""

from typing import Any

import jax
import jax.numpy as jnp

HOST = "pinned_host"


def is_on_host(array: Any) -> bool:
    return array.sharding.memory_kind == HOST


def _copy(array: jax.Array, sharding: Any) -> jax.Array:
    if jax.default_backend() == "cpu":  # where JAX 0.12.1 cannot `device_put` what a program has left on the host
        return jax.jit(jnp.copy, out_shardings=sharding)(array)
    return jax.device_put(array, sharding, may_alias=False)


def to_device(array: jax.Array) -> jax.Array:
    return _copy(array, array.sharding.with_memory_kind("device"))


def snapshot(array: jax.Array) -> jax.Array:
    """What a background save may read. It copies a device's arrays itself, but not those that are already here."""
    return _copy(array, array.sharding) if is_on_host(array) else array


def fetch(arrays: Any, after: jax.Array) -> Any:
    """Inside `jit`, brings those of `arrays` that are on the host to the device, once `after` has been computed."""

    def fetched(array: jax.Array) -> jax.Array:
        if jax.typeof(array).memory_space != jax.memory.Space.Host:
            return array
        return jax.device_put(jax.lax.optimization_barrier((array, after))[0], jax.memory.Space.Device)

    return jax.tree.map(fetched, arrays)
