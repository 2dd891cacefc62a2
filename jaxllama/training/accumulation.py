"""Sums gradients over microbatches and devices, with no more traffic than the ZeRO stage calls for."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint

from jaxllama.common.batch import Batch
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.parallel.layout import Layout, constrain, is_sharded, map_over


def working_copy(blueprint: Blueprint, layout: Layout, weights: Weights) -> dict[str, Any]:
    """The weights in the compute precision. ZeRO 1 and 2 gather them here, after the cast has halved them."""
    copy = blueprint.compute_copy(weights)
    stored = _laid_out(blueprint, layout.storage, carriers(copy))
    return with_carriers(copy, _laid_out(blueprint, layout.working_copy, stored))


def carriers(copy: dict[str, Any]) -> Weights:
    """The arrays that take the gradients of a working copy."""
    return {name: getattr(weight, "carrier", weight) for name, weight in copy.items()}


def with_carriers(copy: dict[str, Any], arrays: Weights) -> dict[str, Any]:
    return {name: copy[name]._replace(carrier=x) if hasattr(copy[name], "carrier") else x for name, x in arrays.items()}


def sum_over_passes(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Sums a function of one microbatch over the batch's leading axis, in float32."""
    return _over_passes(lambda rows: (function(rows), None), batch, None)[0]


def _over_passes(function: Callable[[Batch], tuple[Any, Any]], batch: Batch, passes: Any) -> tuple[Any, Any]:
    """Sums the first result. The second has a number for each token, and comes back in the batch's shape."""

    def of_pass(index: Any) -> tuple[Any, Any]:
        return optax.tree.cast(function(jax.tree.map(lambda array: array[index], batch)), jnp.float32)

    def add(index: Any, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
        (total, kept), (amount, of_tokens) = so_far, of_pass(index)
        kept = jax.tree.map(
            lambda old, new: constrain(old.at[index].set(new), None, "batch", "length"), kept, of_tokens
        )
        return optax.tree.add(total, amount), kept

    if len(batch.inputs) == 1:  # no accumulator, which is a copy of the model in size
        amount, of_tokens = of_pass(0)
        return amount, jax.tree.map(lambda array: array[None], of_tokens)
    amount, of_tokens = jax.eval_shape(of_pass, 0)
    zeros = optax.tree.zeros_like(amount), jax.tree.map(lambda _: jnp.zeros(batch.inputs.shape), of_tokens)
    return jax.lax.fori_loop(0, len(batch.inputs) if passes is None else passes, add, zeros)


def sum_gradients(
    blueprint: Blueprint,
    layout: Layout,
    apart: Collection[str],
    gradient: Callable[[Batch], tuple[Weights, Any]],
    batch: Batch,
    passes: Any,
) -> tuple[Weights, Any, jax.Array]:
    """`gradient` also gives figures of its rows, and each token's loss. Returns the sums, and all the tokens' losses.

    Those stay on their devices. Summing each row's here would take a collective in every pass, if rows are split.
    On one device, each layer of a weight that is `apart` has a sum of its own, which its matmul adds to directly.
    """
    apart = () if is_sharded() else apart

    def of_rows(rows: Batch) -> tuple[tuple[dict[str, Any], jax.Array], jax.Array]:
        gradients, (loss, of_tokens) = gradient(rows)
        gradients = _laid_out(blueprint, layout.gradient_sum, gradients)
        return (gradients | {name: jnp.unstack(gradients[name]) for name in apart}, loss), of_tokens

    def of_replicas(rows: Batch) -> tuple[tuple[Weights, jax.Array], jax.Array]:
        split = jax.tree.map(lambda array: array.reshape(layout.size(axes), -1, *array.shape[1:]), rows)
        sums, of_tokens = map_over(axes, of_rows)(split)
        return sums, of_tokens.reshape(rows.inputs.shape)

    # Left to itself, the compiler would add up the replicas' gradients after every microbatch.
    if axes := layout.replica_axes(len(batch.inputs)):
        of_each, of_tokens = _over_passes(of_replicas, batch, passes)
        gradients, loss = jax.tree.map(lambda sums: sums.sum(axis=0), of_each)
    else:
        (gradients, loss), of_tokens = _over_passes(of_rows, batch, passes)
    gradients |= {name: _stacked(gradients[name]) for name in apart}
    return _laid_out(blueprint, layout.storage, gradients), loss, of_tokens


def _stacked(layers: Sequence[jax.Array]) -> jax.Array:
    """XLA would build the update around a concatenation of up to four arrays, and then could not do it in place."""
    if len(layers) > 4:
        return jnp.stack(layers)
    spaces = ([(place, len(layers) - 1 - place)] + [(0, 0)] * layers[0].ndim for place in range(len(layers)))
    return functools.reduce(jnp.add, map(jnp.pad, (layer[None] for layer in layers), spaces))


def _laid_out(blueprint: Blueprint, sharding_of: Callable[..., Any], weights: Weights) -> Weights:
    def constrained(name: str, weight: jax.Array) -> jax.Array:
        return with_sharding_constraint(weight, sharding_of(blueprint.specs[name].axes, weight.shape).spec)

    return {name: constrained(name, weight) for name, weight in weights.items()} if is_sharded() else weights
