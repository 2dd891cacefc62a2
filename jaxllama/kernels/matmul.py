"""The matrix product with a weight."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp


def full_precision_for(dtype: jnp.dtype) -> Any:
    """GPUs and TPUs round float32 operands unless told not to, and whoever picks float32 wants all of it."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    with full_precision_for(x.dtype):
        return x @ kernel.astype(x.dtype)


@jax.custom_vjp
def three_uses(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For three matmuls of one input. Added in this order, their gradients are summed inside the matmuls on a GPU."""
    return x, x, x


three_uses.defvjp(lambda x: ((x, x, x), None), lambda _, parts: (parts[0] + (parts[1] + parts[2]),))
