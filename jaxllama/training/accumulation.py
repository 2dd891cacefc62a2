"""Sums gradients over microbatches and devices, with no more traffic than the ZeRO stage calls for."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint

from jaxllama.common.batch import Batch
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.parallel.layout import Layout, is_sharded, map_over


def working_copy(blueprint: Blueprint, layout: Layout, weights: Weights) -> Weights:
    """The weights in the compute precision. ZeRO 1 and 2 gather them here, after the cast has halved them."""
    stored = _laid_out(blueprint, layout.storage, blueprint.compute_copy(weights))
    return _laid_out(blueprint, layout.working_copy, stored)


def sum_over_passes(function: Callable[[Batch], Any], batch: Batch, passes: jax.Array | None = None) -> Any:
    """Sums a function of one microbatch over the batch's leading axis, in float32."""

    def of_pass(index: Any) -> Any:
        return optax.tree.cast(function(jax.tree.map(lambda array: array[index], batch)), jnp.float32)

    if len(batch.inputs) == 1:  # no accumulator, which is a copy of the model in size
        return of_pass(0)
    zeros = optax.tree.zeros_like(jax.eval_shape(of_pass, 0))
    count = len(batch.inputs) if passes is None else passes
    return jax.lax.fori_loop(0, count, lambda index, total: optax.tree.add(total, of_pass(index)), zeros)


def sum_gradients(
    blueprint: Blueprint, layout: Layout, gradient: Callable[[Batch], tuple[Weights, Any]], batch: Batch, passes: Any
) -> tuple[Weights, jax.Array]:
    """Sums `gradient`'s two results over the batch, and shards the first as the weights are stored."""

    def of_rows(rows: Batch) -> tuple[Weights, jax.Array]:
        gradients, loss = gradient(rows)
        return _laid_out(blueprint, layout.gradient_sum, gradients), loss

    def of_replicas(rows: Batch) -> tuple[Weights, jax.Array]:
        split = jax.tree.map(lambda array: array.reshape(layout.size(axes), -1, *array.shape[1:]), rows)
        return map_over(axes, of_rows)(split)

    # Left to itself, the compiler would add up the replicas' gradients after every microbatch.
    if axes := layout.replica_axes(len(batch.inputs)):
        gradients, loss = jax.tree.map(lambda sums: sums.sum(axis=0), sum_over_passes(of_replicas, batch, passes))
    else:
        gradients, loss = sum_over_passes(of_rows, batch, passes)
    return _laid_out(blueprint, layout.storage, gradients), loss


def _laid_out(blueprint: Blueprint, sharding_of: Callable[..., Any], weights: Weights) -> Weights:
    def constrained(name: str, weight: jax.Array) -> jax.Array:
        return with_sharding_constraint(weight, sharding_of(blueprint.specs[name].axes, weight.shape).spec)

    return {name: constrained(name, weight) for name, weight in weights.items()} if is_sharded() else weights
