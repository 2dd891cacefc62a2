"""The norm of all gradients together, and clipping by it."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax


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


def clip_to(limit: float) -> optax.GradientTransformationExtraArgs:
    """`optax.clip_by_global_norm`, given the `grad_norm` that the step has worked out already."""

    def clip(gradients: Any, state: Any, weights: Any = None, *, grad_norm: jax.Array) -> tuple[Any, Any]:
        return jax.tree.map(lambda g: jnp.where(grad_norm < limit, g, g / grad_norm * limit), gradients), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, clip)  # type: ignore[arg-type]
