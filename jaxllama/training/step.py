"""The training state and the one step that advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxllama.common.batch import Batch
from jaxllama.kernels.cross_entropy import cross_entropy
from jaxllama.model.blueprint import Blueprint, Weights


class TrainState(NamedTuple):
    weights: Weights  # the float32 master copy
    optimizer: Any
    skipped: jax.Array  # updates left out because they were not finite
    skipped_in_a_row: jax.Array


class Stats(NamedTuple):
    loss: Any
    grad_norm: Any
    skipped: Any
    skipped_in_a_row: Any


def initial_state(blueprint: Blueprint, optimizer: optax.GradientTransformation, seed: jax.Array) -> TrainState:
    weights = blueprint.initialize(seed)
    return TrainState(weights, optimizer.init(weights), jnp.int32(0), jnp.int32(0))


def weighted_loss(blueprint: Blueprint, weights: Weights, rows: Batch) -> jax.Array:
    model = blueprint.assemble(weights)
    hidden = model(rows.inputs, rows.positions, rows.segments)
    return jnp.sum(rows.weights * cross_entropy(hidden, model.head_VD, rows.targets))


def sum_over_passes(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Sums a function of one microbatch over the batch's leading axis, in float32."""

    def widened(rows: Batch) -> Any:
        return optax.tree.cast(function(rows), jnp.float32)

    first = jax.tree.map(lambda array: array[0], batch)
    if len(batch.inputs) == 1:  # no accumulator, which is a copy of the model in size
        return widened(first)
    zeros = optax.tree.zeros_like(jax.eval_shape(widened, first))
    return jax.lax.scan(lambda total, rows: (optax.tree.add(total, widened(rows)), None), zeros, batch)[0]


def loss_and_gradients(blueprint: Blueprint, weights: Weights, batch: Batch) -> tuple[jax.Array, Weights]:
    # One division by the whole batch's weight: a mean of microbatch means is wrong once their weights differ.
    total = batch.weights.sum()
    batch = batch._replace(weights=batch.weights / jnp.where(total > 0, total, 1))
    # Cast outside `grad`, so that it happens once per step and each pass's gradients stay half the size.
    compute_weights = blueprint.compute_copy(weights)
    gradient = jax.value_and_grad(functools.partial(weighted_loss, blueprint))
    return sum_over_passes(functools.partial(gradient, compute_weights), batch)


def train_step(
    blueprint: Blueprint,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Batch,
    learning_rate: jax.Array,
) -> tuple[TrainState, Stats]:
    loss, gradients = loss_and_gradients(blueprint, state.weights, batch)
    with jax.named_scope("optimizer"):
        grad_norm = optax.tree.norm(gradients)
        direction, moments = optimizer.update(gradients, state.optimizer, state.weights)
        weights = optax.tree.add_scale(state.weights, -learning_rate, direction)
        finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
        weights, moments = optax.tree.where(finite, (weights, moments), (state.weights, state.optimizer))
    skipped, in_a_row = state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1)
    return TrainState(weights, moments, skipped, in_a_row), Stats(loss, grad_norm, skipped, in_a_row)
