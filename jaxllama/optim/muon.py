"""optax's Muon, scaled to the size of an AdamW update (Liu et al., 2025), so that one learning rate serves both."""

import math
from typing import Any

import jax
import optax

from jaxllama.optim.settings import OptimizerSettings


def create(settings: OptimizerSettings) -> optax.GradientTransformation:
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)  # each layer by itself
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: matrix, updates))

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        direction, state = muon.update(gradients, state)
        return jax.tree.map(lambda array: 0.2 * math.sqrt(max(array.shape[1:])) * array, direction), state

    return optax.GradientTransformation(muon.init, update)
