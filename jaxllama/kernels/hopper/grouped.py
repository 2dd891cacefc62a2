"""The grouped matmuls for Hopper that come with JAX. The rows and both sizes of a matrix are multiples of 128."""

import functools

import jax
from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

ROWS = 128
# On an H100 these give 460 to 560 TFLOP/s. Larger tiles and deeper pipelines were no faster over all shapes.
_TILING = {"block_m": ROWS, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 8}


@functools.partial(jax.jit, static_argnums=3)
def apply(x_MK: jax.Array, matrices: jax.Array, sizes_E: jax.Array, transposed: bool) -> jax.Array:
    return ragged_dot(x_MK, matrices, group_sizes=sizes_E, transpose_rhs=transposed, **_TILING)  # type: ignore[arg-type]


@jax.jit
def over_rows(x_MK: jax.Array, y_MN: jax.Array, sizes_E: jax.Array) -> jax.Array:
    return transposed_ragged_dot(x_MK, y_MN, group_sizes=sizes_E, **_TILING)
