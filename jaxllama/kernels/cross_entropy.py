"""The loss of each token, from hidden states and the output head."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxllama.kernels.carrier import in_place_of
from jaxllama.kernels.matmul import matmul
from jaxllama.parallel.layout import constrain, per_device, shards

_ROWS, _LOGITS = ("batch", "length"), ("batch", "length", "vocab")


@jax.named_scope("cross_entropy")
def cross_entropy(
    hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array, chunks: int = 1, fused: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Also returns the logarithm of each softmax's denominator, which z-loss penalizes.

    With `chunks`, it holds the logits of one stretch of the rows at a time, and computes them again for the gradient.
    """
    whole, half_VD = _fused if fused else _plain, head_VD.astype(hidden_BTD.dtype)
    if chunks == 1:
        return whole(hidden_BTD, half_VD, targets_BT)
    B, T = targets_BT.shape
    # The head's gradient is summed over chunks, which half precision would round.
    heads_VD = (head_VD.astype(jnp.float32), constrain(jax.lax.stop_gradient(half_VD), "vocab", "width"))
    parts = math.gcd(T, shards("length"))  # a chunk takes some of each device's part of a row, so that no token moves
    rows, own = (B, parts) if parts > 1 else (B,), T // parts
    extra = [(0, 0)] * len(rows) + [(0, -own % chunks)]

    def split(array: jax.Array) -> jax.Array:
        rest = array.shape[2:]
        padded = jnp.pad(array.reshape(*rows, own, *rest), extra + [(0, 0)] * len(rest))
        return jnp.moveaxis(padded.reshape(*rows, chunks, -1, *rest), len(rows), 0).reshape(chunks, B, -1, *rest)

    def join(result: jax.Array) -> jax.Array:
        return jnp.moveaxis(result.reshape(chunks, *rows, -1), 0, -2).reshape(*rows, -1)[..., :own].reshape(B, T)

    of_chunk = jax.checkpoint(lambda chunk: whole(chunk[0], in_place_of(*heads_VD), chunk[1]), prevent_cse=False)
    results = jax.lax.map(of_chunk, (split(hidden_BTD), split(targets_BT)))
    return jax.tree.map(join, results)


def _plain(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits_BTV = constrain(matmul(hidden_BTD, head_VD.T), *_LOGITS).astype(jnp.float32)
    # A masked sum, unlike a gather, stays local when the vocabulary is sharded, and its gradient needs no scatter.
    is_target_BTV = jnp.arange(head_VD.shape[0]) == targets_BT[..., None]
    log_normalizer_BT = jax.nn.logsumexp(logits_BTV, axis=-1)
    return log_normalizer_BT - jnp.where(is_target_BTV, logits_BTV, 0).sum(axis=-1), log_normalizer_BT


def _forward(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> tuple[Any, Any]:
    from jaxllama.kernels.hopper.softmax import exponentiate  # takes a second, and only GPUs need it

    in_place = sequential_vmap(exponentiate)  # a mesh maps over one item a device
    head_VD = constrain(head_VD, "vocab", "width")  # or it would be gathered again for the backward pass
    logits_BTV = constrain(hidden_BTD @ head_VD.T, *_LOGITS)
    found = per_device(in_place, [_LOGITS, _ROWS], [_LOGITS, _ROWS, _ROWS, _ROWS], logits_BTV, targets_BT)
    exponentials_BTV, sums_BT, shifts_BT, of_targets_BT = found
    losses_BT = jnp.log(sums_BT) + (shifts_BT - of_targets_BT)
    kept = (hidden_BTD, head_VD, targets_BT, exponentials_BTV, sums_BT, losses_BT)
    return (losses_BT, jnp.log(sums_BT) + shifts_BT), kept


def _backward(kept: Any, cotangents: Any) -> tuple[jax.Array, jax.Array, None]:
    """But for the target's, a row's gradients are its exponentials times one factor, which the narrow side can take."""
    (hidden_BTD, head_VD, targets_BT, exponentials_BTV, sums_BT, losses_BT), (d_losses_BT, d_logs_BT) = kept, cotangents
    pull_BT = d_losses_BT + d_logs_BT
    pull_BT = jnp.where(pull_BT == 0, d_losses_BT * 2**-24, pull_BT)  # even then, the target has a gradient
    of_targets_BT = sums_BT * (jnp.expm1(-losses_BT) + d_logs_BT / jnp.where(pull_BT == 0, 1, pull_BT))
    put = jax.vmap(jax.vmap(lambda row_V, target, value: row_V.at[target].set(value.astype(row_V.dtype))))
    unscaled_BTV = constrain(put(exponentials_BTV, targets_BT, of_targets_BT), *_LOGITS)

    def scaled(x_BTD: jax.Array) -> jax.Array:
        return (x_BTD * (pull_BT / sums_BT)[..., None]).astype(x_BTD.dtype)

    return scaled(unscaled_BTV @ head_VD), jnp.einsum("btv,btd->vd", unscaled_BTV, scaled(hidden_BTD)), None


@jax.custom_vjp
def _fused(hidden_BTD: jax.Array, head_VD: jax.Array, targets_BT: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _plain(hidden_BTD, head_VD, targets_BT)  # with no gradient to follow, writing would gain nothing


_fused.defvjp(_forward, _backward)
