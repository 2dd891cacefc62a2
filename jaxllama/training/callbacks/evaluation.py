"""Loss on held-out data. It reads the weights and changes nothing."""

import contextlib
import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.data.batches.loader import Loader
from jaxllama.data.batches.mixture import Mixture
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.training.accumulation import sum_over_passes
from jaxllama.training.callbacks.periodic import Periodic
from jaxllama.training.callbacks.protocol import Line, RunView
from jaxllama.training.engine import ShardedModel
from jaxllama.training.step import token_losses


def _score(blueprint: Blueprint, weights: Weights, batch: Batch, token_bytes: jax.Array) -> jax.Array:
    """The weighted sums of the loss, of 1 and of the targets' bytes, and the number of targets."""
    compute_weights = blueprint.compute_copy(weights)
    loss = sum_over_passes(
        lambda rows: jnp.sum(rows.weights * token_losses(blueprint, compute_weights, rows)[0]), batch
    )
    size = jnp.sum(batch.weights * token_bytes[batch.targets])
    return jnp.stack([loss, batch.weights.sum(), size, jnp.count_nonzero(batch.weights)])


class Evaluator:
    def __init__(self, sharded: ShardedModel, token_bytes: np.ndarray, batch_size: int, batches: int) -> None:
        self._sharded = sharded
        self._token_bytes = token_bytes
        self._batch_size = batch_size
        self._batches = batches
        self._score = sharded.jit(functools.partial(_score, sharded.blueprint), out_shardings=sharded.layout.replicated)

    def line(self, step: int, weights: Weights, name: str, group: Mixture) -> Line:
        """Always the group's first rows, and none of them twice."""
        rows = min(self._batches * self._batch_size, group.rows_without_repeats)
        loader = Loader(group.row, self._sharded.layout.batch, self._sharded.batch_shape)
        batches = loader.batches(
            range(0, rows, self._batch_size), lambda first: (first, min(self._batch_size, rows - first), None)
        )
        totals = np.zeros(4)
        with contextlib.closing(batches):
            for _, batch in batches:
                totals += np.asarray(self._score(weights, batch, self._token_bytes))
        total_loss, weight, size, tokens = totals.tolist()
        loss = total_loss / weight if weight else math.nan
        figures = {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": total_loss / math.log(2) / size if size else math.nan,
        }
        return {"kind": "eval", "step": step, "name": name, **figures, "tokens": round(tokens)}


@dataclass
class Evaluation(Periodic):
    evaluator: Evaluator
    name: str
    rows: Mixture

    def run(self, view: RunView) -> None:
        view._write(self.evaluator.line(view.step, view._weights, self.name, self.rows))
