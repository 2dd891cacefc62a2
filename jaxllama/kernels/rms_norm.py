"""RMSNorm. Both versions hand `x` back for the residual, so that the fused one can add up its two gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.parallel.layout import per_device

_AXES = ("batch", "sequence", "width")  # each device normalizes its part of the sequence


def rms_norm(eps: float, x_BTD: jax.Array, gain_D: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide_BTD = x_BTD.astype(jnp.float32)
    scale_BT1 = jax.lax.rsqrt(jnp.mean(wide_BTD**2, axis=-1, keepdims=True) + eps)
    return x_BTD, (wide_BTD * scale_BT1 * gain_D).astype(x_BTD.dtype)


def _forward(eps: float, x_BTD: jax.Array, gain_D: jax.Array) -> tuple[Any, Any]:
    from jaxllama.kernels.hopper.rms_norm import normalize  # takes a second, and only GPUs need it

    y_BTD, scales_BT1 = per_device(functools.partial(normalize, eps), [_AXES, (None,)], [_AXES, _AXES], x_BTD, gain_D)
    return (x_BTD, y_BTD), (y_BTD, scales_BT1, gain_D)


def _backward(eps: float, kept: Any, cotangents: Any) -> tuple[jax.Array, jax.Array]:
    from jaxllama.kernels.hopper.rms_norm import gradients

    d_x_BTD, d_gain_parts = per_device(
        gradients, [_AXES, _AXES, (None,), _AXES, _AXES], [_AXES, _AXES], *kept, *cotangents
    )
    return d_x_BTD, d_gain_parts.sum(axis=(0, 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused_rms_norm(eps: float, x_BTD: jax.Array, gain_D: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _forward(eps, x_BTD, gain_D)[0]


fused_rms_norm.defvjp(_forward, _backward)
