"""Holds the collectives and transfers of unrolled layers to the layer that they belong to.

Left free, XLA's GPU scheduler gathers weights far ahead and puts off gradients until memory is full, and from there on
it overlaps nothing. With these barriers, a layer's weights are gathered or fetched while the layer before it computes,
and its gradients are scattered while the next one of the backward pass does.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.lax import optimization_barrier

from jaxllama.parallel.layout import is_sharded


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def run_paced(layers: Sequence[Any], gathers: bool, stream: Any, own: list[Any], context: Any) -> Any:
    """Applies each `layer(context, stream, its own)` in turn. `gathers` says that they bring in their weights."""
    own = list(own)
    for index, layer in enumerate(layers):
        stream = _release(own, index + 1, stream) if gathers else stream
        stream, _ = layer(context, stream, own[index])
    return stream


def _release(waiting: list[Any], index: int, after: Any) -> Any:
    """Nothing may start on `waiting[index]` before `after` is known, and nothing on `after` before that is."""
    if 0 <= index < len(waiting):
        # A layer's number must stay a constant, or its weights would be fetched by a kernel and not by a plain copy.
        arrays, structure = jax.tree.flatten(waiting[index])
        after, held = optimization_barrier((after, [array if jnp.ndim(array) else None for array in arrays]))
        released = [old if new is None else new for old, new in zip(arrays, held, strict=True)]
        waiting[index] = jax.tree.unflatten(structure, released)
    return after


def _forward(layers: Sequence[Any], gathers: bool, *arguments: Any) -> Any:
    stream, own, context = custom_vjp_primal_tree_values(arguments)
    # The barriers would keep alive what only the gradients of frozen weights need.
    is_trained = jax.tree.map(lambda primal: primal.perturbed, arguments[1])
    pullbacks = []
    for index, layer in enumerate(layers):
        stream = _release(own, index + 1, stream) if gathers else stream

        def apply(stream: Any, trained: Any, layer: Any = layer, given: Any = own[index]) -> Any:
            return layer(context, stream, jax.tree.map(lambda old, new: old if new is None else new, given, trained))[0]

        trained = jax.tree.map(lambda wanted, array: array if wanted else None, is_trained[index], own[index])
        stream, pullback = jax.vjp(apply, stream, trained)
        pullbacks.append(pullback)
    return stream, pullbacks


def _backward(layers: Sequence[Any], gathers: bool, pullbacks: list[Any], d_stream: Any) -> Any:
    pullbacks, d_own = list(pullbacks), [None] * len(layers)
    d_stream = jax.tree.map(lambda d: jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d, d_stream)
    for index in reversed(range(len(layers))):
        d_stream = _release(pullbacks, index - 1, d_stream) if gathers else d_stream
        d_stream, d_own[index] = pullbacks[index](d_stream)
        # One device scatters nothing, and a barrier would keep its matmuls from adding to the sums.
        d_stream = _release(d_own, index + 1, d_stream) if is_sharded() else d_stream
    return d_stream, d_own, None


run_paced.defvjp(_forward, _backward, symbolic_zeros=True)
