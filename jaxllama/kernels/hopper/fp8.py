"""Rounds a matrix to 8-bit floats and transposes it in one pass. The tensor cores cannot transpose 8-bit operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from jaxllama.kernels.hopper.tiles import launcher, tiles

_TILE = 128


@functools.partial(jax.jit, static_argnums=0)
def round_both_ways(dtype: Any, x: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x * factor` in `dtype`, and the same with its last axis first."""
    width = x.shape[-1]
    height = x.size // width
    matrix = jnp.pad(x.reshape(height, width), ((0, -height % _TILE), (0, -width % _TILE)))

    def fp8_round(x: Any, factor: Any, straight: Any, turned: Any, wide: Any, narrow: Any, arrived: Any) -> None:
        rows, columns = (pl.ds(lax.axis_index(axis) * _TILE, _TILE) for axis in ("row", "column"))
        gpu.copy_gmem_to_smem(x.at[rows, columns], wide, arrived)
        scale = factor[0]
        gpu.barrier_wait(arrived)
        narrow[0] = (gpu.load(wide, layout=gpu.Layout.WGMMA).astype(jnp.float32) * scale).astype(dtype)
        flipped = gpu.layout_cast(
            gpu.load(wide.transpose((1, 0)), layout=gpu.Layout.WGMMA_TRANSPOSED), gpu.Layout.WGMMA
        )
        narrow[1] = (flipped.astype(jnp.float32) * scale).astype(dtype)
        gpu.commit_smem()
        gpu.copy_smem_to_gmem(narrow.at[0], straight.at[rows, columns])
        gpu.copy_smem_to_gmem(narrow.at[1], turned.at[columns, rows])
        gpu.wait_smem_to_gmem(0, wait_read_only=True)

    outputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in (matrix.shape, matrix.shape[::-1])]
    scratch = [tiles((_TILE, _TILE), x.dtype), tiles((2, _TILE, _TILE), dtype), gpu.Barrier()]
    grid = {"row": matrix.shape[0] // _TILE, "column": matrix.shape[1] // _TILE}
    straight, turned = launcher(fp8_round, outputs, grid, scratch)(matrix, factor.astype(jnp.float32).reshape(1))
    return straight[:height, :width].reshape(x.shape), turned[:width, :height].reshape(width, *x.shape[:-1])
