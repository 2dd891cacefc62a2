"""Arrays that are kept in the host's memory, and visit the device only while they are used."""

from collections.abc import Callable, Mapping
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
    return _copy(array, array.sharding.with_memory_kind("device")) if is_on_host(array) else array


def snapshot(array: jax.Array) -> jax.Array:
    """What a background save may read. It copies a device's arrays itself, but not those that are already here."""
    return _copy(array, array.sharding) if is_on_host(array) else array


def converted(array: jax.Array, dtype: Any) -> jax.Array:
    """`astype`, computed on the device wherever the array is kept."""
    if array.dtype == dtype:
        return array
    return jax.jit(lambda kept: fetch(kept).astype(dtype), out_shardings=array.sharding)(array)


def is_traced_on_host(array: jax.Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetch(array: jax.Array) -> jax.Array:
    """This and the rest are for use inside `jit`, and also take arrays that are on the device."""
    return jax.device_put(array, jax.memory.Space.Device) if is_traced_on_host(array) else array


def placed_like(values: jax.Array, array: jax.Array) -> jax.Array:
    return jax.device_put(values, jax.memory.Space.Host) if is_traced_on_host(array) else values


def read(stack: jax.Array, first: Any, count: int) -> jax.Array:
    """Some layers. The compiler makes a plain copy of this, which runs beside other work."""
    return fetch(jax.lax.dynamic_slice_in_dim(stack, first, count, allow_negative_indices=False))


def write(stack: jax.Array, first: int, layers: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, placed_like(layers, stack), first, 0)


def map_fetched(function: Callable[[str, jax.Array], Any], arrays: Mapping[str, jax.Array]) -> dict[str, Any]:
    """`function(name, array)` for each. Those on the host come in one after another, since all might not fit."""
    results: dict[str, Any] = {}
    last = ""
    for name, array in arrays.items():
        if is_traced_on_host(array):
            if last:
                array, results[last] = jax.lax.optimization_barrier((array, results[last]))
            last = name
        results[name] = function(name, fetch(array))
    return results
