"""A whole step of 8-bit AdamW for one weight, in place and in one pass over memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from jaxllama.kernels.codes import BLOCK, BLOCKS_TOGETHER, decode, encode, trusted_momentum
from jaxllama.kernels.hopper.tiles import launcher

# A warp holds a whole block, so that finding its largest value needs no shared memory.
_BY_BLOCK = gpu.Layout.TILED(gpu.Tiling(((4, 128), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


@functools.partial(jax.jit, static_argnums=0)
def update(adam: Any, numbers: Any, gradient: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """`arrays` are the weight, then the codes and scales of each moment. Returns their new values.

    `adam` holds the settings, and `numbers` what changes from step to step.
    """
    count, together = gradient.size // BLOCK, BLOCKS_TOGETHER
    flat = [array.reshape(count, BLOCK) if array.size > count else array.reshape(count) for array in arrays]

    def adam8bit(given: Any, gradient: Any, weight: Any, *refs: Any) -> None:
        moments = [(refs[0], refs[1], refs[4], True), (refs[2], refs[3], refs[5], False)]
        rows = pl.ds(lax.axis_index("rows") * together, together)
        step = type(numbers)(*(given[index] for index in range(len(numbers))))

        def load(array: Any) -> jax.Array:
            layout = _BY_BLOCK if array.ndim == 2 else _BY_BLOCK.reduce(1)
            return gpu.load(array.at[rows], layout=layout, optimized=False)

        def spread(values: jax.Array) -> jax.Array:
            return lax.broadcast_in_dim(values, (together, BLOCK), [0])

        @pl.when(step.applies > 0)
        def apply() -> None:
            g, w = load(gradient).astype(jnp.float32) * step.clipping, load(weight)
            mu, nu = (decode(load(codes), signed) * spread(load(scales)) for codes, scales, _, signed in moments)
            mu = trusted_momentum(mu, nu)
            mu, nu = adam.beta1 * mu + (1 - adam.beta1) * g, adam.beta2 * nu + (1 - adam.beta2) * g * g
            direction = mu * step.mu_correction / (jnp.sqrt(nu * step.nu_correction) + adam.eps)
            weight[rows] = w - step.learning_rate * (direction + adam.weight_decay * w)
            for moment, (codes, _, buffer, signed) in zip((mu, nu), moments, strict=True):
                buffer[...] = peaks = jnp.abs(moment).max(axis=1)
                codes[rows] = encode(moment * spread(1 / jnp.maximum(peaks, 1e-37)), signed)
            gpu.commit_smem()
            for _, scales, buffer, _ in moments:  # a warp's few scales are too little for a store of their own
                gpu.copy_smem_to_gmem(buffer, scales.at[rows])
            gpu.wait_smem_to_gmem(0, wait_read_only=True)

    refs = [jax.new_ref(array) for array in flat]
    launch = launcher(adam8bit, (), {"rows": count // together}, [gpu.SMEM((together,), jnp.float32)] * 2)
    launch(jnp.stack(numbers), gradient.reshape(count, BLOCK), *refs)
    return tuple(jax.freeze(ref).reshape(array.shape) for ref, array in zip(refs, arrays, strict=True))
