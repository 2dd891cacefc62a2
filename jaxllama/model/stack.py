"""Runs identical blocks whose weights are stacked along a leading layer axis."""

from collections.abc import Callable
from typing import Any

import jax

_policies = jax.checkpoint_policies
# What each policy keeps of a block for the backward pass; the rest is computed again.
_KEPT = {
    "keep_matmuls": _policies.save_only_these_names("matmul"),
    "keep_qkv": _policies.save_only_these_names("qkv", "attention_output"),
    "full": _policies.nothing_saveable,
}


def run_stack(
    blocks: Any, x_BTD: jax.Array, context: Any, per_layer: tuple[Any, ...], *, remat: str, unroll: bool
) -> tuple[jax.Array, Any]:
    """Applies `block(x, context, *its slice of per_layer)` for each layer in turn, and stacks their second results."""

    def layer(x_BTD: jax.Array, inputs: tuple[Callable[..., Any], tuple[Any, ...]]) -> tuple[jax.Array, Any]:
        block, own = inputs
        return block(x_BTD, context, *own)

    # A rolled loop already stops the compiler from merging the recomputation with the original.
    body = layer if remat == "none" else jax.checkpoint(layer, policy=_KEPT[remat], prevent_cse=unroll)
    return jax.lax.scan(body, x_BTD, (blocks, per_layer), unroll=unroll)
