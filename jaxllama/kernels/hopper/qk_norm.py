"""Each head's RMSNorm and then RoPE, in one pass over memory, and their gradient in another.

A block takes a few tokens through all heads, so that it reads their angles once. A head lies within one warp, so its
sums need no shared memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from jaxllama.kernels.hopper.tiles import MULTIPROCESSORS, launcher
from jaxllama.kernels.rope import Rotation

_TOGETHER = 4  # heads whose loads are under way at once
Halves = tuple[jax.Array, jax.Array]  # of a head's channels, for each of a few tokens


def _mean(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first + second).sum(axis=1) * (0.5 / first.shape[1])


def _spread(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, [0])


def _normalized(eps: float, x: Halves) -> tuple[Halves, jax.Array]:
    scale = _spread(lax.rsqrt(_mean(x[0] * x[0], x[1] * x[1]) + eps), x[0])
    return (x[0] * scale, x[1] * scale), scale


def _forward(eps: float, gain: Halves, cos: jax.Array, sin: jax.Array, x: Halves) -> tuple[Halves, tuple[()]]:
    first, second = (half * own for half, own in zip(_normalized(eps, x)[0], gain, strict=True))
    return (first * cos - second * sin, second * cos + first * sin), ()


def _backward(eps: float, gain: Halves, cos: jax.Array, sin: jax.Array, x: Halves, d_y: Halves) -> tuple[Any, Any]:
    (x, scale), back = _normalized(eps, x), (d_y[0] * cos + d_y[1] * sin, d_y[1] * cos - d_y[0] * sin)
    d_gain = (back[0] * x[0], back[1] * x[1])
    along = _spread(_mean(d_gain[0] * gain[0], d_gain[1] * gain[1]), scale)
    return tuple((back[half] * gain[half] - x[half] * along) * scale for half in range(2)), d_gain


def _for_each_head(body: Callable[..., Any], gain_E: jax.Array, rotation: Rotation, *arrays_BTHE: jax.Array) -> Any:
    """`body` gives the head's result, and with two arrays also halves to be summed. Those sums come back in parts."""
    (B, T, H, E), sum_count = arrays_BTHE[0].shape, len(arrays_BTHE) - 1
    P, tokens = E // 2, 1024 // E  # each thread has four channels of either half
    tiling = gpu.Tiling(((tokens, P), (tokens // 4, P), (4,)))
    layout = gpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    per_row, together = pl.cdiv(T, tokens), math.gcd(H, _TOGETHER)
    workers = min(B * per_row, 4 * MULTIPROCESSORS) if sum_count else B * per_row

    def load(ref: Any) -> jax.Array:
        return gpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

    def halves(ref: Any) -> list[jax.Array]:
        return [load(ref.at[:, pl.ds(start, P)]) for start in (0, P)]

    def kernel(gains: Any, cosines: Any, sines: Any, *refs: Any) -> None:
        arrays, (result, *sums) = refs[: len(arrays_BTHE)], refs[len(arrays_BTHE) :]
        worker, gain = lax.axis_index("worker"), halves(gains)

        def step(turn: jax.Array, totals: Any) -> Any:
            tile = turn * workers + worker
            row, places = lax.div(tile, per_row), pl.ds(lax.rem(tile, per_row) * tokens, tokens)
            angles = [load(table.at[row if table.shape[0] > 1 else 0, places]) for table in (cosines, sines)]

            def take(group: jax.Array, totals: Any) -> Any:
                heads = [pl.ds((group * together + number) * E, E) for number in range(together)]
                loaded = [[halves(array.at[row, places, head]) for array in arrays] for head in heads]
                for head, own in zip(heads, loaded, strict=True):
                    values, more = body(gain, *angles, *own)
                    totals = [total + one for total, one in zip(totals, more, strict=True)]
                    result[row, places, head] = jnp.concatenate(values, axis=1).astype(result.dtype)
                return totals

            return lax.fori_loop(0, H // together, take, totals)

        turns = lax.div(B * per_row - worker + workers - 1, workers)
        totals = lax.fori_loop(0, turns, step, [gain[0] * 0] * 2 * sum_count)
        for parts in sums:
            parts[worker] = jnp.concatenate(totals, axis=1)

    def padded(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(len(array), T, -1), ((0, 0), (0, -T % tokens), (0, 0)))

    kernel.__name__ = "qk_norm" + "_gradients" * sum_count
    outputs = [jax.ShapeDtypeStruct((B, per_row * tokens, H * E), arrays_BTHE[0].dtype)]
    outputs += [jax.ShapeDtypeStruct((workers, tokens, E), jnp.float32)] * sum_count
    gains = jnp.broadcast_to(gain_E, (tokens, E))
    result, *sums = launcher(kernel, outputs, {"worker": workers})(gains, *map(padded, (*rotation, *arrays_BTHE)))
    return result[:, :T].reshape(B, T, H, E), *(parts.reshape(1, -1, 1, E) for parts in sums)


@functools.partial(jax.jit, static_argnums=0)
def normalize_and_rotate(eps: float, gain_E: jax.Array, cos: jax.Array, sin: jax.Array, x_BTHE: jax.Array) -> Any:
    return _for_each_head(functools.partial(_forward, eps), gain_E, Rotation(cos, sin), x_BTHE)


@functools.partial(jax.jit, static_argnums=0)
def head_gradients(eps: float, gain_E: jax.Array, cos: jax.Array, sin: jax.Array, x_BTHE: Any, d_y_BTHE: Any) -> Any:
    """That of `x`, and that of the gain, which is still to be summed over its first three axes."""
    return _for_each_head(functools.partial(_backward, eps), gain_E, Rotation(cos, sin), x_BTHE, d_y_BTHE)
