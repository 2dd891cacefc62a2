"""The loss of each token, from hidden states and the output head."""

import jax
import jax.numpy as jnp

from jaxllama.kernels.matmul import matmul
from jaxllama.parallel.layout import constrain


@jax.named_scope("cross_entropy")
def cross_entropy(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also returns the logarithm of each softmax's denominator, which z-loss penalizes."""
    logits_BTV = constrain(matmul(hidden_BTD, head_VD.T), "batch", "length", "vocab").astype(jnp.float32)
    # A masked sum, unlike a gather, stays local when the vocabulary is sharded, and its gradient needs no scatter.
    is_target_BTV = jnp.arange(head_VD.shape[0]) == targets_BT[..., None]
    log_normalizer_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    return log_normalizer_BT - jnp.where(is_target_BTV, logits_BTV, 0).sum(axis=-1), log_normalizer_BT
