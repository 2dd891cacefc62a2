"""Runs the layers as a GPipe pipeline (Huang et al., 2019).

At each tick every stage works on its own microbatch, and then hands it to the next. The stages are a `vmap` that is
split over the mesh, so the hand-over is a `roll`, and the backward pass is plain differentiation.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.kernels.carrier import in_place_of
from jaxllama.parallel.layout import constrain, map_over, shards


def run_pipeline(
    stage: Callable[..., tuple[Any, Any]], layers: Any, stream: Any, rows: Any, cache: Any, microbatches: int
) -> tuple[Any, Any]:
    """Gives what `stage(layers, stream, rows, cache)` would. P counts stages, and M microbatches.

    The arrays in `layers` and `cache` lead with the layer axis, and those in `stream` and `rows` with the batch axis.
    With `microbatches` at 0, each has one row of every shard.
    """
    P, B = shards("layers"), len(stream[0])
    if P == 1:
        return stage(layers, stream, rows, cache)
    M = 1 if cache else microbatches or B // shards("batch")
    layers, cache = jax.tree.map(lambda array: array.reshape(P, -1, *array.shape[1:]), (layers, cache))
    # Every M-th row goes into one microbatch, so that no row leaves its device.
    stream_M, rows = jax.tree.map(lambda array: array.reshape(-1, M, *array.shape[1:]).swapaxes(0, 1), (stream, rows))
    wide_layers = jax.tree.map(lambda array: array.astype(jnp.float32), layers)

    def tick(carry: tuple[Any, Any], inputs: tuple[jax.Array, Any]) -> tuple[Any, Any]:
        (handed_P, cache), (time, entering) = carry, inputs
        turn_P = time - jnp.arange(P)
        taken_P = jax.tree.map(lambda new, old: _where(jnp.arange(P) == 0, new[None], old), entering, handed_P)
        taken_P = _placed(taken_P, "layers")
        own_rows = jax.tree.map(lambda array: array[turn_P.clip(0, M - 1)], rows)
        own_layers = jax.tree.map(_summed_wide, layers, wide_layers)
        done_P, new_cache = map_over(("pipeline",), stage)(own_layers, taken_P, own_rows, cache)
        cache = jax.tree.map(lambda new, old: _where(turn_P == 0, new, old), new_cache, cache)
        handed_P = jax.tree.map(lambda array: jnp.roll(array, 1, axis=0), done_P)
        return (_placed(handed_P, "layers"), cache), _placed(done_P, "layers")

    # Idle stages work on zeros. Those stay zeros, so they cannot overflow into the gradients.
    idle_P = jax.tree.map(lambda array: jnp.zeros((P, *array.shape[1:]), array.dtype), stream_M)
    feed = _placed(jax.tree.map(lambda own, idle: jnp.concatenate([own, idle[1:]]), stream_M, idle_P), None)
    (_, cache), outputs = jax.lax.scan(tick, (_placed(idle_P, "layers"), cache), (jnp.arange(M + P - 1), feed))
    stream = jax.tree.map(lambda array: array[P - 1 :, -1].swapaxes(0, 1).reshape(B, *array.shape[3:]), outputs)
    cache = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), cache)
    return _placed(stream), cache


def _placed(stream: Any, *leading: str | None) -> Any:
    x_BTD, sums = stream
    x_BTD = constrain(x_BTD, *leading, "batch", "sequence", "width")
    return x_BTD, jax.tree.map(lambda array: constrain(array, *leading, "batch"), sums)


def _where(condition_P: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(condition_P, range(1, other.ndim)), chosen, other)


def _summed_wide(weight: jax.Array, wide: jax.Array) -> jax.Array:
    """`weight`, but its gradient goes to the float32 twin: summed over ticks in bfloat16, the later ones would fade."""
    return in_place_of(wide, jax.lax.stop_gradient(weight)) if weight.dtype.itemsize < 4 else weight
