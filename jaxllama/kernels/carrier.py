"""Lets one array give a weight's values while another takes its gradient."""

import jax


@jax.custom_jvp
def in_place_of(carrier: jax.Array, values: jax.Array) -> jax.Array:
    """`carrier` is never read, but takes the gradient, in its own precision."""
    return values


in_place_of.defjvps(lambda tangent, values, *_: tangent.astype(values.dtype), None)
