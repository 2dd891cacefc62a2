"""The norm of all gradients together, and clipping by it."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

Norm = Callable[[Any], jax.Array]


def norm_over_layers(stacked: Collection[str], gradients: dict[str, jax.Array]) -> jax.Array:
    """`optax.tree.norm`, but a stack's layers are added to each other first.

    Unrolled layers leave their gradients in separate buffers. A GPU reads those at under half its speed if it has to
    treat them as one array.
    """
    squares = (
        sum(map(jnp.square, jnp.unstack(gradient))) if name in stacked else jnp.square(gradient)
        for name, gradient in gradients.items()
    )
    return jnp.sqrt(sum(map(jnp.sum, squares)))


def clip_by(norm: Norm, limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` with the step's own `norm`, so that the compiler works it out only once."""

    def clip(gradients: Any, _: Any) -> Any:
        length = norm(gradients)
        return jax.tree.map(lambda gradient: jnp.where(length < limit, gradient, gradient / length * limit), gradients)

    return optax.stateless(clip)
