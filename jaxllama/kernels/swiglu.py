"""The rest of an MLP after its gate, with SwiGLU and its gradient computed inside the neighbouring matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxllama.parallel.layout import constrain, per_device

_NARROW, _WIDE = ("batch", "length", "width"), ("batch", "length", "mlp")


def glu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def _activate(up: jax.Array, gate: jax.Array) -> tuple[jax.Array, jax.Array]:
    return up, glu(gate, up)


def glu_gradients(d_hidden: jax.Array, gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
    opening = jax.nn.sigmoid(gate)
    active = gate * opening
    return d_hidden * up * (opening + active * (1 - opening)), d_hidden * active


def _matmul_then(
    finish: Callable[..., Any], x_BTD: jax.Array, kernel: jax.Array, *extras: Any, transposed: bool
) -> Any:
    from jaxllama.kernels.hopper.matmul import matmul_then  # takes a second, and only GPUs need it

    run = functools.partial(matmul_then, finish, transposed=transposed)
    in_axes = [_NARROW, ("mlp", "width") if transposed else ("width", "mlp"), *[_WIDE] * len(extras)]
    return per_device(run, in_axes, [_WIDE, _WIDE], x_BTD, kernel, *extras)


def _forward(keeps_matmuls: bool, x_BTD: jax.Array, gate_BTF: jax.Array, up_DF: jax.Array, down_FD: jax.Array) -> Any:
    up_BTF, hidden_BTF = _matmul_then(_activate, x_BTD, up_DF, gate_BTF, transposed=False)
    y_BTD = constrain(hidden_BTF @ down_FD, "batch", "sequence", "width")
    if keeps_matmuls:  # or the backward pass would repeat the matmul to get the hidden values
        up_BTF, hidden_BTF = _activate(checkpoint_name(up_BTF, "matmul"), gate_BTF)
    return y_BTD, (x_BTD, gate_BTF, up_BTF, hidden_BTF, up_DF, down_FD)


def _backward(keeps_matmuls: bool, residuals: Any, d_y_BTD: jax.Array) -> tuple[jax.Array, ...]:
    x_BTD, gate_BTF, up_BTF, hidden_BTF, up_DF, down_FD = residuals
    d_y_BTD = constrain(d_y_BTD, *_NARROW)
    d_gate_BTF, d_up_BTF = _matmul_then(glu_gradients, d_y_BTD, down_FD, gate_BTF, up_BTF, transposed=True)
    over_tokens = functools.partial(jnp.einsum, "bti,bto->io")
    return d_up_BTF @ up_DF.T, d_gate_BTF, over_tokens(x_BTD, d_up_BTF), over_tokens(hidden_BTF, d_y_BTD)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused_swiglu(keeps_matmuls: bool, x_BTD: jax.Array, gate_BTF: jax.Array, up_DF: jax.Array, down_FD: Any) -> Any:
    """`(silu(gate) * (x @ up)) @ down`. `keeps_matmuls` says whether that is the remat policy."""
    return _forward(keeps_matmuls, x_BTD, gate_BTF, up_DF, down_FD)[0]


fused_swiglu.defvjp(_forward, _backward)
