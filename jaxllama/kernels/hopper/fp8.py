"""Rounds matrices to 8-bit floats and transposes them in one pass. The tensor cores cannot transpose 8-bit operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu

from jaxllama.kernels.hopper.tiles import MULTIPROCESSORS, launcher, load_vector, tiles

_ROWS, _COLUMNS = 128, 64
_WORKERS = 24 * MULTIPROCESSORS  # few enough that a launch with nothing to do is over at once


def _padded(array: jax.Array, rows: int, columns: int) -> jax.Array:
    return jnp.pad(array, ((0, -len(array) % rows), (0, -array.shape[1] % columns)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def round_both_ways(
    finish: Callable[..., Any], dtype: Any, factors_R: jax.Array, inputs_NW: Sequence[jax.Array], earlier: Any = None
) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """`finish` takes the inputs' elements in float32, makes R results of them, and must leave zeros as they are.

    For each result: itself times its factor in `dtype`, the transpose of that, and the largest magnitudes of its parts.
    Given the first two from an `earlier` call, it writes over them, unless the factors are zero.
    """
    count, (N, W) = len(factors_R), inputs_NW[0].shape
    inputs = [_padded(array, _ROWS, _COLUMNS) for array in inputs_NW]
    height, width = inputs[0].shape
    across = width // _COLUMNS
    total = height // _ROWS * across
    workers = min(_WORKERS, total)

    def fp8_round(factors: Any, sources: Any, results: Any, peaks: Any, given: Any, *scratch: Any) -> None:
        (half, straight, turned, found, arrived), worker = scratch, lax.axis_index("worker")
        turns = jnp.where(factors[0] == 0, 0, lax.div(total - worker + workers - 1, workers))

        def place(turn: Any) -> tuple[Any, Any]:
            number = turn * workers + worker
            return pl.ds(lax.div(number, across) * _ROWS, _ROWS), pl.ds(lax.rem(number, across) * _COLUMNS, _COLUMNS)

        def fetch(turn: Any) -> None:
            @pl.when(turn < turns)
            def _() -> None:
                for number, source in enumerate(sources):
                    gpu.copy_gmem_to_smem(source.at[place(turn)], given.at[number], arrived)

        def round_tile(turn: jax.Array, largest: list[jax.Array]) -> list[jax.Array]:
            rows, columns = place(turn)
            gpu.barrier_wait(arrived)
            loaded = [gpu.load(given.at[number], layout=gpu.Layout.WGMMA) for number in range(len(sources))]
            values = [value.astype(jnp.bfloat16) for value in finish(*(tile.astype(jnp.float32) for tile in loaded))]
            gpu.commit_smem()
            fetch(turn + 1)
            gpu.wait_smem_to_gmem(0, wait_read_only=True)
            for number, value in enumerate(values):
                half[...], factor = value, factors[number]
                straight[number] = (value.astype(jnp.float32) * factor).astype(dtype)
                flipped = gpu.load(half.transpose((1, 0)), layout=gpu.Layout.WGMMA_TRANSPOSED)
                turned[number] = (gpu.layout_cast(flipped, gpu.Layout.WGMMA).astype(jnp.float32) * factor).astype(dtype)
            gpu.commit_smem()
            for number, (own_straight, own_turned) in enumerate(results):
                gpu.copy_smem_to_gmem(straight.at[number], own_straight.at[rows, columns])
                gpu.copy_smem_to_gmem(turned.at[number], own_turned.at[columns, rows])
            return list(map(jnp.maximum, largest, [jnp.abs(x.astype(jnp.float32)).max(axis=1) for x in values]))

        fetch(0)
        zeros = gpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), gpu.Layout.WGMMA.reduce(1))
        for number, by_row in enumerate(lax.fori_loop(0, turns, round_tile, [zeros] * count)):
            found[number] = by_row
            peaks[number, worker] = load_vector(found.at[number]).max()
        gpu.wait_smem_to_gmem(0, wait_read_only=True)

    scratch = [
        tiles((len(inputs), _ROWS, _COLUMNS), inputs[0].dtype),
        tiles((_ROWS, _COLUMNS), jnp.bfloat16),
        tiles((count, _ROWS, _COLUMNS), dtype),
        tiles((count, _COLUMNS, _ROWS), dtype),
        gpu.SMEM((count, _ROWS), jnp.float32),
        gpu.Barrier(num_arrivals=len(inputs)),
    ]
    parts, factors = jax.ShapeDtypeStruct((count, workers), jnp.float32), factors_R.astype(jnp.float32)
    if earlier is None:
        pair = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((height, width), (width, height))]
        results, peaks = launcher(fp8_round, ([pair] * count, parts), {"worker": workers}, scratch)(factors, inputs)
    else:
        # XLA would join a slice to the kernel, and forget that the results take the earlier ones' place.
        pairs = [(_padded(first, _ROWS, _COLUMNS), _padded(second, _COLUMNS, _ROWS)) for first, second in earlier]
        inputs, pairs = lax.optimization_barrier((inputs, pairs))
        refs = jax.tree.map(jax.new_ref, pairs)
        peaks = launcher(fp8_round, parts, {"worker": workers}, scratch)(factors, inputs, refs)
        results = jax.tree.map(jax.freeze, refs)
    return [(first[:N, :W], second[:W, :N], peaks[number]) for number, (first, second) in enumerate(results)]
