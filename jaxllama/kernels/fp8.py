"""The matrix product in 8-bit floats (Micikevicius et al., 2022). Each tensor has one scale, taken from its values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllama.parallel.layout import Axes, per_device


class Product(NamedTuple):
    input_axis: str
    output_axis: str
    fused: bool


class _Scaled(NamedTuple):
    values: jax.Array
    scale: jax.Array


def _round(x: jax.Array, dtype: Any, axes: Axes, fused: bool) -> tuple[_Scaled, _Scaled]:
    """`x`, and `x` with its last axis first: the tensor cores want the axis that is summed over to be the last.

    The scale is a power of two, which bfloat16 applies exactly. It is NaN if `x` is not finite, so the step is skipped.
    """
    peak = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20)
    _, exponent = jnp.frexp(peak / float(jnp.finfo(dtype).max))
    scale = jnp.where(jnp.isfinite(peak), jnp.ldexp(1.0, exponent), jnp.nan).astype(x.dtype)
    if fused:
        from jaxllama.kernels.hopper.fp8 import round_both_ways  # takes a second, and only GPUs need it

        run = functools.partial(round_both_ways, dtype)
        straight, turned = per_device(run, [axes, ()], [axes, (axes[-1], *axes[:-1])], x, 1 / scale)
    else:
        straight = (x * (1 / scale)).astype(dtype)
        turned = jnp.moveaxis(straight, -1, 0)
    return _Scaled(straight, scale), _Scaled(turned, scale)


def _multiply(subscripts: str, *operands: _Scaled) -> jax.Array:
    """XLA recognizes this form, and hands the 8-bit values and their scales to cuBLAS."""
    return jnp.einsum(subscripts, *(values.astype(scale.dtype) * scale for values, scale in operands))


def _forward(product: Product, x_BTI: jax.Array, kernel_IO: jax.Array) -> tuple[jax.Array, Any]:
    rounded_BTI, rounded_IBT = _round(x_BTI, jnp.float8_e4m3fn, ("batch", "length", product.input_axis), product.fused)
    rounded_IO, rounded_OI = _round(kernel_IO, jnp.float8_e4m3fn, product[:2], product.fused)
    return _multiply("bti,oi->bto", rounded_BTI, rounded_OI), (rounded_IBT, rounded_IO)


def _backward(product: Product, kept: Any, d_y_BTO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_IBT, kernel_IO = kept
    rounded_BTO, rounded_OBT = _round(d_y_BTO, jnp.float8_e5m2, ("batch", "length", product.output_axis), product.fused)
    return _multiply("bto,io->bti", rounded_BTO, kernel_IO), _multiply("ibt,obt->io", x_IBT, rounded_OBT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fp8_matmul(product: Product, x_BTI: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """Takes and gives bfloat16. Gradients get the format with more range, and the rest that with more precision."""
    return _forward(product, x_BTI, kernel_IO)[0]


fp8_matmul.defvjp(_forward, _backward)
