"""What the kernels here have in common: how tiles lie in shared memory, and how a kernel is launched."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as gpu

MULTIPROCESSORS = 132  # of an H100 or H200; a card with fewer is only slower


def swizzled(dtype: Any, line: int = 128) -> tuple[Any, ...]:
    """The arrangement that the tensor cores read. A tile's width must be a multiple of `line` bytes."""
    return gpu.TilingTransform((8, line // jnp.dtype(dtype).itemsize)), gpu.SwizzleTransform(line)


def tiles(shape: tuple[int, ...], dtype: Any) -> Any:
    return gpu.SMEM(shape, dtype, transforms=swizzled(dtype, min(128, shape[-1] * jnp.dtype(dtype).itemsize)))


def load_vector(vector: Any, most: int = 4) -> jax.Array:
    """As float32. Its length is a multiple of 128. A thread takes up to `most` neighbours, and at most 16 bytes."""
    (width,) = vector.shape
    layout = gpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // 128, most))
    return gpu.load(vector, layout=layout, optimized=False).astype(jnp.float32)


def launcher(body: Callable[..., None], outputs: Any, grid: dict[str, int], scratch: Any = (), **options: Any) -> Any:
    """`body` gets the inputs, the outputs and the scratch space. Neighbours on the last grid axis run together."""
    return gpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=gpu.CompilerParams(approx_math=True),
        **options,
    )
