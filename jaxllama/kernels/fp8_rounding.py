"""Rounds tensors to 8-bit floats. Each has one scale, taken from its values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxllama.parallel.layout import Axes, per_device

# Gradients get the format with more range, and the rest that with more precision.
VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
_SAMPLED = 32  # one token in so many
_HEADROOM = {VALUES: 2, GRADIENTS: 32}  # over the sample's peak. It comes out of a range of 2**15, and of 2**30


class Rounded(NamedTuple):
    """The tensor cores want the axis that is summed over to be the last, so a tensor is needed both ways."""

    straight: Any
    turned: Any  # with its last axis first
    scale: Any


def _scale(peak: jax.Array, dtype: Any) -> jax.Array:
    """A power of two, which bfloat16 applies exactly. It is NaN if `peak` is not finite, so the step is skipped."""
    least = jnp.maximum(peak.astype(jnp.float32), 1e-20) / float(jnp.finfo(dtype).max)
    # `frexp` and `ldexp` would take ten times the operations, in each of a thousand kernels to compile.
    next_power = (((least.view(jnp.uint32) >> 23) + 1) << 23).view(jnp.float32)
    return jnp.where(jnp.isfinite(peak), next_power, jnp.nan).astype(jnp.bfloat16)


def _expected_peak(sample: jax.Array, dtype: Any) -> jax.Array:
    """With no headroom if that would cost ordinary values their precision, as it would beside a huge activation."""
    sizes, limits = jnp.abs(sample), jnp.finfo(dtype)
    peak, usable_range = sizes.max(), float(limits.max) / float(limits.smallest_normal) / 32
    return jnp.where(_HEADROOM[dtype] * peak < usable_range * sizes.mean(), _HEADROOM[dtype] * peak, peak)


def _plain(dtype: Any, x: jax.Array) -> Rounded:
    scale = _scale(jnp.abs(x).max(), dtype)
    straight = (x * (1 / scale)).astype(dtype)
    return Rounded(straight, jnp.moveaxis(straight, -1, 0), scale)


def _itself(x: jax.Array) -> tuple[jax.Array]:
    return (x,)


def round_kernel(kernel_IO: jax.Array, axes: Axes, *, fused: bool) -> Rounded:
    if not fused:
        return _plain(VALUES, kernel_IO.astype(jnp.bfloat16))
    scale = _scale(jnp.abs(kernel_IO).max().astype(jnp.bfloat16), VALUES)
    straight_IO, turned_OI, _ = _launch(_itself, VALUES, axes, [1 / scale], [kernel_IO])
    return Rounded(straight_IO, turned_OI, scale)


def round_rows(dtype: Any, x_BTW: jax.Array, axis: str, *, fused: bool) -> Rounded:
    return round_results(_itself, dtype, axis, x_BTW)[0] if fused else _plain(dtype, x_BTW)


def round_results(finish: Callable[..., Any], dtype: Any, axis: str, *inputs_BTW: jax.Array) -> list[Rounded]:
    """Rounds the results of an element-wise function, which are never written in bfloat16.

    Finding their peaks would take a trip through memory of its own. So the kernel is given scales from a sample, finds
    the peaks as it rounds, and starts again if one was too high. No value is ever clipped.
    """
    launch = functools.partial(_launch, finish, dtype, ("batch", "length", axis), inputs=inputs_BTW)
    sample = finish(*(x_BTW[:, ::_SAMPLED].astype(jnp.float32) for x_BTW in inputs_BTW))
    # Each a scalar by itself: XLA would not hand an element of a vector to cuBLAS as a scale.
    expected = [_expected_peak(result, dtype) for result in sample]
    guesses = [_scale(peak, dtype) for peak in expected]
    first = launch([1 / guess for guess in guesses])
    scales = [_scale(jnp.maximum(peak, found.max()), dtype) for peak, found in zip(expected, first[2::3], strict=True)]
    were_right = jnp.array_equal(jnp.stack(scales), jnp.stack(guesses))
    final = launch([jnp.where(were_right, 0, 1 / scale) for scale in scales], earlier=first)
    return list(map(Rounded, final[::3], final[1::3], scales))


def _launch(
    finish: Callable[..., Any], dtype: Any, axes: Axes, factors: Any, inputs: Sequence[Any], earlier: Sequence[Any] = ()
) -> tuple[jax.Array, ...]:
    """For each result in turn: its values, those turned, and the peaks of its parts."""
    from jaxllama.kernels.hopper.fp8 import round_both_ways  # takes a second, and only GPUs need it

    @sequential_vmap  # a mesh maps over one item a device
    def run(factors_R: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        (*rows, W), own, before = arrays[0].shape, arrays[: len(inputs)], arrays[len(inputs) :]
        pairs = [(x.reshape(-1, W), y.reshape(W, -1)) for x, y in zip(before[::3], before[1::3], strict=True)]
        results = round_both_ways(finish, dtype, factors_R, [x.reshape(-1, W) for x in own], pairs or None)
        shapes = ((*rows, W), (W, *rows), (*[1] * len(rows), -1))
        return tuple(array.reshape(shape) for result in results for array, shape in zip(result, shapes, strict=True))

    out_axes = [axes, (axes[-1], *axes[:-1]), axes] * len(factors)
    in_axes = [(None,), *[axes] * len(inputs), *out_axes[: len(earlier)]]
    return per_device(run, in_axes, out_axes, jnp.stack(factors), *inputs, *earlier)
