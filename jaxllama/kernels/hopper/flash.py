"""FlashAttention-2 (Dao, 2023), for any pattern in which each query sees one range of keys. Logarithms are to base 2.

Queries and keys get their gradients from separate kernels. That computes the weights twice, but needs no atomic sums.
Given a rotation, both turn their gradients back through it, which saves a pass over memory.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as gpu

from jaxllama.kernels.dropout import kept
from jaxllama.kernels.hopper.flash_blocks import Block, across, add_products, full, launch, places, products
from jaxllama.kernels.rope import Rotation, rotate, turn

_LOG2_E = math.log2(math.e)
_UNSEEN = -1e30  # finite, because a query may see nothing in its first blocks


class Pattern(NamedTuple):
    keys_B2T: Any  # the start and stop of the keys that each query sees
    queries_B2S: Any  # and of the queries that see each key
    slopes_H: Any  # ALiBi's, or None
    words_BHT: Any  # dropout's, or None
    rotation: Rotation | None


def _slope(slopes_H: Any, head: jax.Array, scale: float) -> Any:
    return None if slopes_H is None else slopes_H[head] / scale


def _dropout(rate: float, words: jax.Array | None, key_axis: int, first_key: jax.Array) -> Callable[..., jax.Array]:
    if words is None:
        return lambda weights: weights
    keep = kept(across(words, 1 - key_axis), (places(key_axis) + first_key).astype(jnp.uint32), rate)
    return lambda weights: jnp.where(keep, weights * (1 / (1 - rate)), 0.0)


def _turned_back(gradient: jax.Array, table: Any = None) -> jax.Array:
    if table is None:
        return gradient
    cos_and_sin, P = gpu.load(table, layout=gpu.Layout.WGMMA).astype(jnp.float32), gradient.shape[1] // 2
    return turn(gradient[:, :P], gradient[:, P:], cos_and_sin[:, :P], -cos_and_sin[:, P:])


def _forward(scale: float, rate: float, block: Block, *arrays: Any) -> None:
    q, k, v, slopes_H, words_BHT, mixed, log_sums = arrays
    slope, words = _slope(slopes_H, block.head, scale), None if words_BHT is None else block.read(words_BHT)
    (own_q,), E = block.fetch(q), q.shape[-1]

    def step(_: Any, column: jax.Array, k: Any, v: Any, carry: Any) -> Any:
        total, old_peak, weight_sum = carry
        scores = block.scores(products((own_q, k))[0], column, slope)
        peak = jnp.maximum(old_peak, scores.max(axis=1) * (scale * _LOG2_E))
        weights, fade = jnp.exp2(scores * (scale * _LOG2_E) - across(peak)), jnp.exp2(old_peak - peak)
        weight_sum = weight_sum * fade + weights.sum(axis=1)
        (total,) = add_products((total * across(fade, width=E),), (_dropout(rate, words, 1, column)(weights), v))
        return total, peak, weight_sum

    shared_head = lax.div(block.head, q.shape[2] // k.shape[2])
    total, peak, weight_sum = block.sweep(step, (full(0, E), full(_UNSEEN), full(0)), shared_head, 1, [k, v])
    block.write(log_sums, peak + jnp.log(weight_sum) * _LOG2_E)
    block.store([mixed], [total * across(1 / weight_sum, width=E)])


def _query_gradients(scale: float, rate: float, block: Block, *arrays: Any) -> None:
    q, k, v, slopes_H, words_BHT, tables, log_sums, d_mixed, mixed, d_q, deltas = arrays
    slope, words = _slope(slopes_H, block.head, scale), None if words_BHT is None else block.read(words_BHT)
    log_sum, (own_q, own_d_mixed, own_mixed, *table) = block.read(log_sums), block.fetch(q, d_mixed, mixed, *tables)
    first, second = (gpu.load(own, layout=gpu.Layout.WGMMA).astype(jnp.float32) for own in (own_d_mixed, own_mixed))
    delta = (first * second).sum(axis=1)
    block.write(deltas, delta)

    def step(_: Any, column: jax.Array, k: Any, v: Any, totals: Any) -> Any:
        raw, d_weights = products((own_q, k), (own_d_mixed, v))
        weights = jnp.exp2(block.scores(raw, column, slope) * (scale * _LOG2_E) - across(log_sum))
        return add_products(totals, (weights * (_dropout(rate, words, 1, column)(d_weights) - across(delta)), k))

    shared_head = lax.div(block.head, q.shape[2] // k.shape[2])
    (total,) = block.sweep(step, (full(0, q.shape[-1]),), shared_head, 1, [k, v])
    block.store([d_q], [_turned_back(total * scale, *table)])


def _key_gradients(scale: float, rate: float, block: Block, *arrays: Any) -> None:
    """Here the columns are the queries of every head that shares these keys."""
    q, k, v, slopes_H, words_BHT, tables, log_sums, d_mixed, deltas, d_k, d_v = arrays
    own_k, own_v, *table = block.fetch(k, v, *tables)

    def step(head: jax.Array, column: jax.Array, q: Any, d_mixed: Any, *rest: Any) -> Any:
        *vectors, totals = rest
        log_sum, delta, *words = (gpu.load(vector, layout=gpu.Layout.WGMMA.reduce(0)) for vector in vectors)
        gpu.commit_smem()  # orders those reads before the copy that refills their buffers
        raw, d_weights = products((own_k, q), (own_v, d_mixed))
        scores = block.scores(raw, column, _slope(slopes_H, head, -scale))
        weights = jnp.exp2(scores * (scale * _LOG2_E) - across(log_sum, 1))
        drop = _dropout(rate, words[0] if words else None, 0, block.start)
        return add_products(totals, (weights * (drop(d_weights) - across(delta, 1)), q), (drop(weights), d_mixed))

    group, zeros = q.shape[2] // k.shape[2], full(0, q.shape[-1])
    streams = [q, d_mixed, log_sums, deltas, *([] if words_BHT is None else [words_BHT])]
    of_k, of_v = block.sweep(step, (zeros, zeros), block.head * group, group, streams)
    block.store([d_k, d_v], [_turned_back(of_k * scale, *table), of_v])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(scale: float, rate: float, q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern) -> Any:
    B, T, H, _ = q.shape
    body, outputs = functools.partial(_forward, scale, rate), [q, jax.ShapeDtypeStruct((B, H, T), jnp.float32)]
    return launch(body, outputs, pattern.keys_B2T, (q, k, v, pattern.slopes_H, pattern.words_BHT), fetches=1, flip=True)


def _attend_and_keep(scale: float, rate: float, q: jax.Array, k: jax.Array, v: jax.Array, pattern: Pattern) -> Any:
    inputs = (rotate(q, pattern.rotation), rotate(k, pattern.rotation), v, pattern)
    mixed, log_sums = _attend(scale, rate, *inputs)
    return mixed, (*inputs, mixed, log_sums)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(scale: float, rate: float, residuals: Any, d_mixed: jax.Array) -> Any:
    q, k, v, pattern, mixed, log_sums = residuals
    # In half precision, as transformers keeps its tables. The forward pass uses the exact ones.
    tables = [jnp.concatenate(pattern.rotation, axis=-1)[:, :, None].astype(q.dtype)] if pattern.rotation else []
    shared, extra = (q, k, v, pattern.slopes_H, pattern.words_BHT, tables, log_sums, d_mixed), len(tables)
    of_queries, of_keys = (functools.partial(body, scale, rate) for body in (_query_gradients, _key_gradients))
    d_q, deltas = launch(of_queries, [q, log_sums], pattern.keys_B2T, (*shared, mixed), fetches=3 + extra, flip=True)
    return d_q, *launch(of_keys, [k, v], pattern.queries_B2S, (*shared, deltas), fetches=2 + extra, flip=False), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(scale: float, rate: float, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, pattern: Pattern) -> Any:
    return _attend_and_keep(scale, rate, q_BTHE, k_BSKE, v_BSKE, pattern)[0]


attend.defvjp(_attend_and_keep, _gradients)
