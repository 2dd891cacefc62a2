"""Engines just wide enough for the fused kernels."""

import jax
import numpy as np

from jaxllama.config import schema
from jaxllama.data.batches.loader import Loader
from jaxllama.data.objectives import Causal, DocumentMarks
from jaxllama.training.engine import Engine
from tests import support

B, T = 2, 30
BASE = {
    **{"model.num_layers": 2, "model.hidden_size": 128, "model.num_heads": 2, "model.mlp_size": 256},
    **{"model.vocab_size": 128, "data.seq_len": T, "train.batch_size": B},
}


def engine_on(chip, devices=1, **changes):
    config = schema.from_flat(BASE | support.dotted(changes))
    return Engine(support.plan_on(config, devices, chip))


def batch_for(engine):
    def row(number):
        return Causal(T, DocumentMarks(0, None)).row(np.random.default_rng(number).integers(0, 9, T + 1))

    return Loader(row, engine.layout.batch, engine.batch_shape).batch(0, B)


def assert_close(found, expected, tolerance):
    found, expected = jax.device_get((found, expected))  # or JAX would compile a subtraction for each shape
    errors = jax.tree.map(lambda ours, theirs: np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), found, expected)
    assert np.max(jax.tree.leaves(errors)) < tolerance, errors
