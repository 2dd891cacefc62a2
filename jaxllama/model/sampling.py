"""Continues rows of tokens, for the samples shown during training."""

import jax
import jax.numpy as jnp

from jaxllama.kernels.matmul import matmul
from jaxllama.model.llama import Llama

_TEMPERATURE = 0.7
_TOP_K = 40


def continue_rows(
    model: Llama, tokens_BT: jax.Array, lengths_B: jax.Array, known_ids: int, key: jax.Array
) -> jax.Array:
    """Fills each row beyond its length with sampled ids below `known_ids`, the tokenizer's size."""

    def fill(position: jax.Array, tokens_BT: jax.Array) -> jax.Array:
        logits_BV = matmul(model(tokens_BT)[:, position - 1], model.head_VD.T)[:, :known_ids].astype(jnp.float32)
        threshold_B1 = jax.lax.top_k(logits_BV, min(_TOP_K, known_ids))[0][:, -1:]
        logits_BV = jnp.where(logits_BV >= threshold_B1, logits_BV / _TEMPERATURE, -jnp.inf)
        drawn_B = jax.random.categorical(jax.random.fold_in(key, position), logits_BV)
        return tokens_BT.at[:, position].set(jnp.where(position < lengths_B, tokens_BT[:, position], drawn_B))

    return jax.lax.fori_loop(lengths_B.min(), tokens_BT.shape[1], fill, tokens_BT)
