"""Attention. Each kernel states what it cannot do, so that a mask is never dropped."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllama.common.errors import UserError
from jaxllama.kernels.dropout import dropout
from jaxllama.kernels.matmul import full_precision_for
from jaxllama.parallel.layout import compute_spec, is_sharded


class Pattern(NamedTuple):
    """Query t sees key s when both are in one segment, and s <= t or s is in the prefix. Unused fields are None."""

    segments_BT: Any = None
    in_prefix_BT: Any = None
    alibi_slopes_H: Any = None
    dropout_keys_BH: Any = None


@dataclass(frozen=True)
class Workload:
    device: jax.Device
    dtype: str
    head_size: int
    seq_len: int
    alibi: bool = False
    dropout: bool = False


def _visible(pattern: Pattern, length: int) -> jax.Array:
    visible_BTS = jnp.tri(length, dtype=bool)[None]
    if pattern.in_prefix_BT is not None:
        visible_BTS |= pattern.in_prefix_BT[:, None, :]
    if pattern.segments_BT is not None:
        visible_BTS &= pattern.segments_BT[:, :, None] == pattern.segments_BT[:, None, :]
    return visible_BTS


def _weigh(
    q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, bias_BHTS: jax.Array, drop: Callable[..., jax.Array]
) -> jax.Array:
    _, _, H, E = q_BTHE.shape
    k_BSHE, v_BSHE = (jnp.repeat(x, H // x.shape[2], axis=2) for x in (k_BSKE, v_BSKE))
    with full_precision_for(q_BTHE.dtype):
        scores_BHTS = jnp.einsum("bthe,bshe->bhts", q_BTHE, k_BSHE, preferred_element_type=jnp.float32) * E**-0.5
        return jnp.einsum("bhts,bshe->bthe", drop(jax.nn.softmax(scores_BHTS + bias_BHTS)).astype(v_BSHE.dtype), v_BSHE)


def _bias(visible_BTS: jax.Array, offsets_BTS: jax.Array, slopes_H: jax.Array | None) -> jax.Array:
    alibi_BHTS = 0.0 if slopes_H is None else slopes_H[:, None, None] * offsets_BTS[:, None]
    return jnp.where(visible_BTS[:, None], alibi_BHTS, -jnp.inf)


def _reference(rate: float, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, pattern: Pattern) -> jax.Array:
    places = jnp.arange(q_BTHE.shape[1])
    bias_BHTS = _bias(_visible(pattern, len(places)), (places - places[:, None])[None], pattern.alibi_slopes_H)
    return _weigh(q_BTHE, k_BSKE, v_BSKE, bias_BHTS, lambda weights: dropout(weights, rate, pattern.dropout_keys_BH))


def attend_to_cache(
    q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, places_BT: jax.Array, prefix_lengths_B: Any, slopes_H: Any
) -> jax.Array:
    """For generation: the queries are at `places_BT` among the keys."""
    places_S = jnp.arange(k_BSKE.shape[1])
    offsets_BTS = places_S - places_BT[:, :, None]
    visible_BTS = (offsets_BTS <= 0) | (places_S < prefix_lengths_B[:, None, None])
    return _weigh(q_BTHE, k_BSKE, v_BSKE, _bias(visible_BTS, offsets_BTS, slopes_H), lambda weights: weights)


def _cudnn(rate: float, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, pattern: Pattern) -> jax.Array:
    is_causal = pattern.in_prefix_BT is None
    mask_B1TS = None if is_causal and pattern.segments_BT is None else _visible(pattern, q_BTHE.shape[1])[:, None]
    return jax.nn.dot_product_attention(
        q_BTHE, k_BSKE, v_BSKE, mask=mask_B1TS, is_causal=is_causal, implementation="cudnn"
    )


def _cudnn_obstacle(work: Workload) -> str | None:
    if work.device.platform != "gpu" or "NVIDIA" not in work.device.device_kind:
        return "it needs an NVIDIA GPU"
    obstacles = {
        "it needs an Ampere GPU or newer": float(work.device.compute_capability) < 8,
        "it does not compute in train.dtype=float32": work.dtype == "float32",
        "it needs a head size that is a multiple of 8, up to 128": work.head_size % 8 or work.head_size > 128,
        "it needs an even data.seq_len": work.seq_len % 2,
        "it does not apply model.position=alibi": work.alibi,
        "with model.attention_dropout it would drop the same weights at every step": work.dropout,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


@dataclass(frozen=True)
class Kernel:
    run: Callable[..., jax.Array]
    obstacle: Callable[[Workload], str | None]


# Fastest first. The reference holds all T x S scores, and is the specification of the others.
KERNELS = {"cudnn": Kernel(_cudnn, _cudnn_obstacle), "reference": Kernel(_reference, lambda work: None)}


def choose(requested: str, work: Workload) -> tuple[str, str]:
    """The kernel's name, and a description for the log that says why faster ones were passed over."""
    obstacles = {name: kernel.obstacle(work) for name, kernel in KERNELS.items()}
    if requested == "auto":
        name = next(name for name, obstacle in obstacles.items() if not obstacle)
        faster = list(KERNELS)[: list(KERNELS).index(name)]
        return name, name + "".join(f" (not {other}: {obstacles[other]})" for other in faster)
    if obstacles[requested]:
        raise UserError(f"model.attention={requested} cannot run here: {obstacles[requested]}; use auto")
    return requested, requested


def attend(
    kernel: str, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, pattern: Pattern, dropout_rate: float = 0
) -> jax.Array:
    run: Callable[..., jax.Array] = functools.partial(KERNELS[kernel].run, dropout_rate)
    if is_sharded():
        # Rows and heads are independent, so each device runs the kernel on its own share.
        heads, rows = compute_spec("batch", None, "heads", None), compute_spec("batch", None)
        shares = Pattern(rows, rows, compute_spec("heads"), compute_spec("batch", "heads"))
        run = jax.shard_map(run, in_specs=(heads, heads, heads, shares), out_specs=heads, check_vma=False)
    return run(q_BTHE, k_BSKE, v_BSKE, pattern)
