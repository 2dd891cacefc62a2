"""Replaces logits by their exponentials and sums each row, in one pass over memory. XLA takes three.

A softmax first looks for a row's largest logit, so that nothing overflows. But bfloat16 has float32's range, so any
shift that is near enough will do. This starts from the target's logit, and moves only on meeting a far larger one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxllama.kernels.hopper.tiles import launcher, load_vector

_CHUNK, _PIECE = 8192, 1024
_HEADROOM = 22  # the gradient is divided by a row's sum, and must not underflow


@jax.jit
def exponentiate(logits_BTV: jax.Array, targets_BT: jax.Array) -> tuple[jax.Array, ...]:
    """`exp(logits - shift)`, in the logits' place; and of each row the sum, the shift and the target's logit."""
    N, V = targets_BT.size, logits_BTV.shape[-1]

    def exponentiate(targets: Any, logits: Any, sums: Any, shifts: Any, of_targets: Any) -> None:
        row = lax.axis_index("row")

        def part(start: Any, size: int) -> Any:
            return logits.at[row, pl.ds(start, size)]

        def take(start: Any, size: int, old: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = load_vector(part(start, size), 8)
            peak = jnp.max(values)
            shift = jnp.where(peak > old + _HEADROOM, peak, old)
            fade = jnp.exp(old - shift)

            @pl.loop(0, jnp.where(shift > old, lax.div(start, _PIECE), 0))
            def _(number: jax.Array) -> None:
                done = part(number * _PIECE, _PIECE)
                done[...] = (load_vector(done) * fade).astype(done.dtype)

            values = jnp.exp(values - shift)
            part(start, size)[...] = values.astype(logits.dtype)
            return shift, total * fade + jnp.sum(values)

        of_target = logits[row, targets[row]].astype(jnp.float32)
        carry = (of_target, jnp.float32(0))
        if V >= _CHUNK:
            carry = lax.fori_loop(0, V // _CHUNK, lambda number, carry: take(number * _CHUNK, _CHUNK, *carry), carry)
        for start, stop in ((V - V % _CHUNK, V - V % _PIECE), (V - V % _PIECE, V)):
            carry = take(start, stop - start, *carry) if stop > start else carry
        (shifts[row], sums[row]), of_targets[row] = carry, of_target

    # If the logits are a slice, XLA would join that to the kernel, and forget that the result takes their place.
    logits = jax.new_ref(lax.optimization_barrier(logits_BTV.reshape(N, V)))
    launch = launcher(exponentiate, [jax.ShapeDtypeStruct((N,), jnp.float32)] * 3, {"row": N})
    of_rows = launch(targets_BT.reshape(N).clip(0, V - 1), logits)
    return jax.freeze(logits).reshape(logits_BTV.shape), *(figure.reshape(targets_BT.shape) for figure in of_rows)
