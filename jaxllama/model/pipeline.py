"""Runs the layers as a GPipe pipeline (Huang et al., 2019).

At each tick every stage works on its own microbatch, and then hands it to the next. The stages are a `vmap` that is
split over the mesh, so the hand-over is a `roll`, and the backward pass is plain differentiation.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.parallel.layout import constrain, map_over, shards


def run_pipeline(
    stage: Callable[..., tuple[jax.Array, Any]], layers: Any, x_BTD: jax.Array, rows: Any, cache: Any, microbatches: int
) -> tuple[jax.Array, Any]:
    """Gives what `stage(layers, x_BTD, rows, cache)` would. P counts stages, and M microbatches.

    The arrays in `layers` and `cache` lead with the layer axis, and those in `rows` with the batch axis.
    With `microbatches` at 0, each has one row of every shard.
    """
    P = shards("layers")
    if P == 1:
        return stage(layers, x_BTD, rows, cache)
    M = 1 if cache else microbatches or len(x_BTD) // shards("batch")
    layers, cache = jax.tree.map(lambda array: array.reshape(P, -1, *array.shape[1:]), (layers, cache))
    # Every M-th row goes into one microbatch, so that no row leaves its device.
    x_MBTD, rows = jax.tree.map(lambda array: array.reshape(-1, M, *array.shape[1:]).swapaxes(0, 1), (x_BTD, rows))
    wide_layers = jax.tree.map(lambda array: array.astype(jnp.float32), layers)

    def tick(carry: tuple[jax.Array, Any], inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        (handed_PBTD, cache), (time, entering_BTD) = carry, inputs
        turn_P = time - jnp.arange(P)
        x_PBTD = _by_stage(_where(jnp.arange(P) == 0, entering_BTD[None], handed_PBTD))
        own_rows = jax.tree.map(lambda array: array[turn_P.clip(0, M - 1)], rows)
        own_layers = jax.tree.map(_summed_wide, layers, wide_layers)
        y_PBTD, new_cache = map_over(("pipeline",), stage)(own_layers, x_PBTD, own_rows, cache)
        cache = jax.tree.map(lambda new, old: _where(turn_P == 0, new, old), new_cache, cache)
        return (_by_stage(jnp.roll(y_PBTD, 1, axis=0)), cache), _by_stage(y_PBTD)

    # Idle stages work on zeros. Those stay zeros, so they cannot overflow into the gradients.
    idle_PBTD = jnp.zeros((P, *x_MBTD.shape[1:]), x_MBTD.dtype)
    feed = constrain(jnp.concatenate([x_MBTD, idle_PBTD[1:]]), None, "batch", "sequence", "width")
    (_, cache), outputs = jax.lax.scan(tick, (_by_stage(idle_PBTD), cache), (jnp.arange(len(feed)), feed))
    y_BTD = outputs[P - 1 :, -1].swapaxes(0, 1).reshape(x_BTD.shape)
    cache = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), cache)
    return constrain(y_BTD, "batch", "sequence", "width"), cache


def _by_stage(x_PBTD: jax.Array) -> jax.Array:
    return constrain(x_PBTD, "layers", "batch", "sequence", "width")


def _where(condition_P: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(condition_P, range(1, other.ndim)), chosen, other)


def _summed_wide(weight: jax.Array, wide: jax.Array) -> jax.Array:
    """`weight`, but its gradient goes to the float32 twin: summed over ticks in bfloat16, the later ones would fade."""
    return _lend_gradient(jax.lax.stop_gradient(weight), wide) if weight.dtype.itemsize < 4 else weight


@jax.custom_jvp
def _lend_gradient(weight: jax.Array, wide: jax.Array) -> jax.Array:
    return weight


_lend_gradient.defjvps(None, lambda wide_tangent, weight, *_: wide_tangent.astype(weight.dtype))
