"""Runs identical blocks whose weights are stacked along a leading layer axis."""

from collections.abc import Callable
from typing import Any

import jax

_policies = jax.checkpoint_policies
# What each policy keeps of a block for the backward pass; the rest is computed again.
_KEPT = {
    "keep_matmuls": _policies.dots_with_no_batch_dims_saveable,
    "keep_qkv": _policies.save_only_these_names("qkv", "attention_output"),
    "full": _policies.nothing_saveable,
}


def run_stack(
    blocks: Any, x_BTD: jax.Array, context: Any, keys_BL: jax.Array | None, *, remat: str, unroll: bool
) -> jax.Array:
    """Applies `block(x, context, dropout keys)` for each layer in turn."""

    def layer(x_BTD: jax.Array, inputs: tuple[Callable[..., jax.Array], jax.Array | None]) -> tuple[jax.Array, None]:
        block, keys_B = inputs
        return block(x_BTD, context, keys_B), None

    # A rolled loop already stops the compiler from merging the recomputation with the original.
    body = layer if remat == "none" else jax.checkpoint(layer, policy=_KEPT[remat], prevent_cse=unroll)
    return jax.lax.scan(body, x_BTD, (blocks, None if keys_BL is None else keys_BL.T), unroll=unroll)[0]
