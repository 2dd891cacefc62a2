"""The training state and the one step that advances it."""

import collections
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxllama.common.batch import Batch
from jaxllama.kernels.cross_entropy import cross_entropy
from jaxllama.kernels.hashing import mix
from jaxllama.model import experts
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.model.experts import Sums
from jaxllama.model.llama import Rows
from jaxllama.optim.clipping import norm_over_layers
from jaxllama.optim.groups import Optimizer, UpdateControls, Updated
from jaxllama.optim.loss_scale import LossScaler, ScaleState
from jaxllama.optim.spikes import SpikeFilter, SpikeState
from jaxllama.parallel import offload
from jaxllama.parallel.layout import Layout, constrain
from jaxllama.training.accumulation import carriers, sum_gradients, with_carriers, working_copy


class TrainState(NamedTuple):
    weights: Weights  # the master copy
    frozen: Weights  # LoRA's base, in the compute precision; otherwise empty
    optimizer: Any
    loss_scale: ScaleState | None
    skipped: jax.Array  # updates left out because they were spikes, or not finite
    nan_losses: jax.Array  # those of them whose loss was not finite
    skipped_in_a_row: jax.Array  # not counting spikes, or the overflows that lower a loss scale
    spikes: SpikeState | None = None
    cast: Weights | None = None  # `weights` in the compute precision, if the update writes that too; never saved

    @property
    def all_weights(self) -> Weights:
        return self.frozen | self.weights

    @property
    def on_device(self) -> Weights:
        """All weights, for code that knows nothing of offloading. Its view of a host's array would stop the step."""
        return jax.tree.map(offload.to_device, self.all_weights)

    @property
    def for_compute(self) -> Weights:
        return self.weights | (self.cast or {})


class Controls(NamedTuple):
    """What the host decides about a step. As arrays, so that a change compiles nothing."""

    learning_rate: Any
    seed: Any
    number: Any
    passes: Any = None  # how many microbatches hold rows; None for all, which is 1.5% faster


class Stats(NamedTuple):
    loss: Any
    grad_norm: Any
    skipped: Any
    nan_losses: Any
    skipped_in_a_row: Any
    extras: dict[str, Any]  # logged under their own names; a vector's elements as NAME_0, NAME_1, ...
    is_spike: Any = False
    row_sums: Any = None  # [2, rows]: each row's weighted sum of losses, and its sum of weights


@dataclass(frozen=True)
class StepParts:
    """All that is settled before the step is compiled."""

    blueprint: Blueprint
    layout: Layout
    optimizer: Optimizer
    apart: Collection[str]  # the weights for which each layer leaves its gradient in a buffer of its own
    scaler: LossScaler
    z_loss: float
    weight_stats: bool
    spike_filter: SpikeFilter = SpikeFilter(0)  # noqa: RUF009, since it is frozen
    penalties: Mapping[str, float] = field(default_factory=dict)  # the weights of the layers' sums in the objective

    def norm(self, gradients: Weights) -> jax.Array:
        return norm_over_layers(self.apart, gradients)


def cast_weights(blueprint: Blueprint, weights: Weights) -> Weights:
    """Those of which a step would otherwise begin by making a half-precision copy."""
    dtype = blueprint.execution.dtype
    return {
        name: weight.astype(dtype)
        for name, weight in weights.items()
        if blueprint.is_cast(name) and weight.dtype != dtype
        if not (blueprint.is_rounded_once(name) or offload.is_traced_on_host(weight))
    }


def token_losses(blueprint: Blueprint, weights: Weights, rows: Batch) -> tuple[jax.Array, jax.Array, Sums]:
    """Each token's cross-entropy, the logarithm of its softmax's denominator, and the layers' sums over all rows."""
    model, beside = blueprint.assemble(weights), (rows.positions, rows.segments, rows.in_prefix, rows.dropout_keys)
    hidden, sums = model.with_sums(rows.inputs, Rows(*beside, rows.shares))
    totals = {name: of_rows.sum(axis=0) for name, of_rows in sums.items()}
    how = (blueprint.execution.loss_chunks, "loss" in blueprint.execution.fused)
    return *cross_entropy(hidden, model.head_VD, rows.targets, *how), totals


def _with_shares(batch: Batch) -> Batch:
    """Padding is what follows a row's last target. A prompt has no weight, but is routed like any other text."""
    is_text = jax.lax.cummax(jnp.float32(batch.weights > 0), axis=batch.weights.ndim - 1, reverse=True)
    return batch._replace(shares=is_text / jnp.maximum(is_text.sum(), 1))


def with_dropout_keys(batch: Batch, controls: Controls) -> Batch:
    """One for each row, by its place in the batch, so that the masks are the same on any mesh."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(controls.seed), 2**31), controls.number)
    places = jnp.arange(batch.inputs[..., 0].size).reshape(batch.inputs.shape[:2])
    return batch._replace(dropout_keys=jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, key)))(places))


def loss_and_gradients(
    parts: StepParts,
    weights: Weights,
    batch: Batch,
    scale: Any = 1.0,
    passes: Any = None,
    frozen: Weights | None = None,
) -> tuple[jax.Array, Weights]:
    return _differentiate(parts, weights, batch, scale, passes, frozen)[:2]


def _differentiate(
    parts: StepParts, weights: Weights, batch: Batch, scale: Any, passes: Any, frozen: Weights | None
) -> tuple[jax.Array, Weights, jax.Array, Sums]:
    """The batch's loss, its gradients, each token's loss, and the layers' sums."""
    # One division by the whole batch's weight: a mean of microbatch means is wrong once their weights differ.
    total = batch.weights.sum()
    batch = _with_shares(batch)._replace(weights=batch.weights / jnp.where(total > 0, total, 1))

    def objective(varied: Weights, rows: Batch) -> tuple[jax.Array, Any]:
        losses, log_normalizers, sums = token_losses(parts.blueprint, base | with_carriers(trained, varied), rows)
        # Or the compiler would work the losses out when they are handed on, and keep the logits until then.
        losses, weights = jax.lax.optimization_barrier((losses, rows.weights))
        penalized = losses + parts.z_loss * log_normalizers**2 if parts.z_loss else losses
        minimized = sum((weight * sums[name] for name, weight in parts.penalties.items()), jnp.sum(weights * penalized))
        return scale * minimized, ((jnp.sum(weights * losses), sums), losses)

    # Cast outside `grad`, so that it happens once per step and each pass's gradients stay half the size.
    trained, base = (working_copy(parts.blueprint, parts.layout, group) for group in (weights, frozen or {}))
    gradient = functools.partial(jax.grad(objective, has_aux=True), carriers(trained))
    summed = sum_gradients(parts.blueprint, parts.layout, parts.apart, gradient, batch, passes)
    gradients, (loss, sums), of_tokens = summed
    return loss, optax.tree.scale(1 / scale, gradients), of_tokens, sums


def _row_sums(batch: Batch, losses: jax.Array) -> jax.Array:
    """One array, so that one small collective at the end of the step brings it to every host."""
    sums = constrain(jnp.stack([batch.weights * losses, batch.weights]), None, None, "batch", "length").sum(axis=-1)
    return constrain(constrain(sums, None, None, "batch"), None, None, None).reshape(2, -1)


def train_step(parts: StepParts, state: TrainState, batch: Batch, controls: Controls) -> tuple[TrainState, Stats]:
    scale, batch = parts.scaler.scale(state.loss_scale), with_dropout_keys(batch, controls)
    loss, gradients, of_tokens, sums = _differentiate(
        parts, state.for_compute, batch, scale, controls.passes, state.frozen
    )
    grad_norm = parts.norm(gradients)
    finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)
    is_spike, spikes = parts.spike_filter.judge(state.spikes, loss, grad_norm)
    applies = finite & ~is_spike
    extras = _extras(parts, state._replace(spikes=spikes), gradients) | experts.figures(sums)
    seed = mix(mix(jnp.uint32(controls.seed)) + jnp.uint32(controls.number))
    update = UpdateControls(grad_norm, controls.learning_rate, applies, seed, after=extras)
    weights, moments, cast = apply_gradients(parts, state, gradients, update)
    routine = jnp.isfinite(loss) & parts.scaler.can_lower(state.loss_scale)
    counters = (
        state.skipped + ~applies,
        state.nan_losses + ~jnp.isfinite(loss),
        jnp.where(finite, 0, state.skipped_in_a_row + ~routine),
    )
    stats = Stats(loss, grad_norm, *counters, extras, is_spike, _row_sums(batch, of_tokens))
    loss_scale = parts.scaler.update(state.loss_scale, finite)
    return TrainState(weights, state.frozen, moments, loss_scale, *counters, spikes, cast), stats


@jax.named_scope("optimizer")
def apply_gradients(parts: StepParts, state: TrainState, gradients: Weights, controls: UpdateControls) -> Any:
    """The next weights, moments and cast weights."""
    old = Updated(state.weights, state.optimizer, state.cast or {})
    weights, moments, cast = parts.optimizer.apply(old, gradients, controls)
    return weights, moments, state.cast and cast


def _extras(parts: StepParts, state: TrainState, gradients: Weights) -> dict[str, jax.Array]:
    extras = {"loss_scale": state.loss_scale.scale} if state.loss_scale else {}
    extras |= {"spike_steps": state.spikes.skipped} if state.spikes else {}
    if parts.weight_stats:
        of_weights, of_gradients = (_squares(parts, arrays) for arrays in (state.weights, gradients))
        extras["weight_norm"] = jnp.sqrt(sum(map(jnp.sum, of_weights.values())))
        extras["zero_gradients"] = jnp.stack([jnp.sum(g == 0, dtype=jnp.float32) for g in gradients.values()]).sum()
        for figure, squares in (("weight_norm", of_weights), ("grad_norm", of_gradients)):
            extras |= {f"{figure}/{place}": jnp.sqrt(total) for place, total in squares.items()}
    return extras


def _squares(parts: StepParts, arrays: Weights) -> dict[str, jax.Array]:
    """Their sums, for each layer and for each module beside the layers."""

    def is_stacked(name: str) -> bool:
        return parts.blueprint.specs[name].axes[0] == "layers"

    def of_one(name: str, array: jax.Array) -> jax.Array:
        return jnp.square(array.astype(jnp.float32)).sum(axis=tuple(range(is_stacked(name), array.ndim)))

    squares: dict[str, Any] = collections.defaultdict(int)
    for name, total in offload.map_fetched(of_one, arrays).items():
        squares["layer" if is_stacked(name) else name.partition(".")[0]] += total
    return squares
