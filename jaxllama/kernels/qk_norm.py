"""Each head's RMSNorm and RoPE together, for queries or keys. The twin is `rotate` after `rms_norm`."""

import functools
from typing import Any

import jax

from jaxllama.kernels.rope import Rotation
from jaxllama.parallel.layout import per_device

_HEADS = ("batch", "length", "heads", None)


def _run(kernel: Any, eps: float, gain_E: jax.Array, rotation: Rotation, *arrays_BTHE: jax.Array) -> Any:
    table, own = ("batch" if len(rotation.cos_BTP) > 1 else None, "length", None), [_HEADS] * len(arrays_BTHE)
    run = functools.partial(kernel, eps)
    return per_device(run, [(None,), table, table, *own], own, gain_E, *rotation, *arrays_BTHE)


def _forward(eps: float, x_BTHE: jax.Array, gain_E: jax.Array, rotation: Rotation) -> tuple[jax.Array, Any]:
    from jaxllama.kernels.hopper.qk_norm import normalize_and_rotate  # takes a second, and only GPUs need it

    return _run(normalize_and_rotate, eps, gain_E, rotation, x_BTHE)[0], (gain_E, rotation, x_BTHE)


def _backward(eps: float, kept: Any, d_y_BTHE: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    from jaxllama.kernels.hopper.qk_norm import head_gradients

    d_x_BTHE, d_gain_parts = _run(head_gradients, eps, *kept, d_y_BTHE)
    return d_x_BTHE, d_gain_parts.sum(axis=(0, 1, 2)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused_qk_norm(eps: float, x_BTHE: jax.Array, gain_E: jax.Array, rotation: Rotation) -> jax.Array:
    return _forward(eps, x_BTHE, gain_E, rotation)[0]


fused_qk_norm.defvjp(_forward, _backward)
