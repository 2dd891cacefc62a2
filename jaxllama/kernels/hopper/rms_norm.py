"""RMSNorm and its gradient, each in one pass over memory. XLA reads every input twice: to reduce, then to scale.

The gradient is worked out from the output, which the next matmul keeps anyway, and each row's scale. So the input
is not kept, and the residual can be added to it in place.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllama.kernels.hopper.tiles import launcher, load_vector

_PARTS = 528  # four for each multiprocessor
_SMALLEST_GAIN = 1e-18  # a gain of zero would erase what its own gradient needs


def _rows(x_BTD: jax.Array) -> jax.Array:
    return x_BTD.reshape(-1, x_BTD.shape[-1])


def _invertible(gain_D: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(gain_D) < _SMALLEST_GAIN, _SMALLEST_GAIN, gain_D)


@functools.partial(jax.jit, static_argnums=0)
def normalize(eps: float, x_BTD: jax.Array, gain_D: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also returns the scales."""
    B, T, D = x_BTD.shape

    def rms_norm(x: Any, gain: Any, y: Any, scales: Any) -> None:
        row = lax.axis_index("row")
        x_D = load_vector(x.at[row])
        scale = lax.rsqrt(jnp.sum(x_D * x_D) * (1 / D) + eps)
        y[row] = (x_D * scale * _invertible(load_vector(gain))).astype(y.dtype)
        scales[row] = scale

    outputs = [jax.ShapeDtypeStruct((B * T, D), x_BTD.dtype), jax.ShapeDtypeStruct((B * T,), jnp.float32)]
    y_ND, scales_N = launcher(rms_norm, outputs, {"row": B * T})(_rows(x_BTD), gain_D)
    return y_ND.reshape(B, T, D), scales_N.reshape(B, T, 1)


@jax.jit
def gradients(
    y_BTD: jax.Array, scales_BT1: jax.Array, gain_D: jax.Array, d_residual_BTD: jax.Array, d_y_BTD: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """That of the input includes the residual's. That of the gain is still to be summed over its first two axes."""
    N, D = _rows(y_BTD).shape
    parts = min(N, _PARTS)

    def rms_norm_gradients(y: Any, d_residual: Any, d_y: Any, scales: Any, gain: Any, d_x: Any, d_gain: Any) -> None:
        part, gain_D = lax.axis_index("part"), _invertible(load_vector(gain))
        inverse_D = 1 / gain_D

        def step(turn: jax.Array, total_D: jax.Array) -> jax.Array:
            row = turn * parts + part
            y_D, d_residual_D, d_y_D = (load_vector(array.at[row]) for array in (y, d_residual, d_y))
            scale, along = scales[row], jnp.sum(d_y_D * y_D) * (1 / D)
            d_x[row] = (d_residual_D + (d_y_D * gain_D - y_D * inverse_D * along) * scale).astype(d_x.dtype)
            return total_D + d_y_D * y_D

        d_gain[part] = lax.fori_loop(0, lax.div(N - part + parts - 1, parts), step, gain_D * 0) * inverse_D

    outputs = [jax.ShapeDtypeStruct((N, D), y_BTD.dtype), jax.ShapeDtypeStruct((parts, D), jnp.float32)]
    inputs = (*map(_rows, (y_BTD, d_residual_BTD, d_y_BTD)), scales_BT1.reshape(N), gain_D)
    d_x_ND, d_gain_parts = launcher(rms_norm_gradients, outputs, {"part": parts})(*inputs)
    return d_x_ND.reshape(y_BTD.shape), d_gain_parts[None]
