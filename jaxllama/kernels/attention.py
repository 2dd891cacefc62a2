"""Causal attention. Each kernel states what it cannot do, so that a mask is never dropped."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from jaxllama.common.errors import UserError
from jaxllama.kernels.matmul import full_precision_for
from jaxllama.parallel.layout import compute_spec, is_sharded


@dataclass(frozen=True)
class Workload:
    device: jax.Device
    dtype: str
    head_size: int
    seq_len: int


def _attend(
    implementation: Literal["xla", "cudnn"],
    q_BTHE: jax.Array,
    k_BSKE: jax.Array,
    v_BSKE: jax.Array,
    segments_BT: jax.Array | None,
) -> jax.Array:
    mask_B1TS = None if segments_BT is None else jnp.equal(segments_BT[:, None, :, None], segments_BT[:, None, None, :])
    with full_precision_for(q_BTHE.dtype):
        return jax.nn.dot_product_attention(
            q_BTHE, k_BSKE, v_BSKE, mask=mask_B1TS, is_causal=True, implementation=implementation
        )


def _cudnn_obstacle(work: Workload) -> str | None:
    if work.device.platform != "gpu" or "NVIDIA" not in work.device.device_kind:
        return "it needs an NVIDIA GPU"
    if float(work.device.compute_capability) < 8:
        return "it needs an Ampere GPU or newer"
    if work.dtype == "float32":
        return "it does not compute in train.dtype=float32"
    if work.head_size % 8 or work.head_size > 128:
        return f"it needs a head size that is a multiple of 8 up to 128, not {work.head_size}"
    if work.seq_len % 2:
        return f"it needs an even data.seq_len, not {work.seq_len}"
    return None


@dataclass(frozen=True)
class Kernel:
    run: Callable[..., jax.Array]
    obstacle: Callable[[Workload], str | None]


# Fastest first. The reference holds all T x S scores, and is the specification of the others.
KERNELS = {
    "cudnn": Kernel(functools.partial(_attend, "cudnn"), _cudnn_obstacle),
    "reference": Kernel(functools.partial(_attend, "xla"), lambda work: None),
}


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
    kernel: str, q_BTHE: jax.Array, k_BSKE: jax.Array, v_BSKE: jax.Array, segments_BT: jax.Array | None
) -> jax.Array:
    run = KERNELS[kernel].run
    if is_sharded():
        # Rows and heads are independent, so each device runs the kernel on its own share.
        heads, rows = compute_spec("batch", None, "heads", None), compute_spec("batch", None)
        run = jax.shard_map(run, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)
    return run(q_BTHE, k_BSKE, v_BSKE, segments_BT)
