"""optax's Muon, scaled to the size of an AdamW update (Liu et al., 2025), so that one learning rate serves both."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jaxllama.optim.optimizers import Spec
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.parallel.layout import on_whole_layers


def create(settings: OptimizerSettings, specs: Mapping[str, Spec]) -> optax.GradientTransformation:
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)  # each layer by itself
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=matrix)

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        def of_stack(gradient: jax.Array, mu: jax.Array) -> tuple[jax.Array, jax.Array]:
            direction: Any
            new: Any
            direction, new = muon.update(gradient, state._replace(mu=mu))
            return 0.2 * math.sqrt(max(gradient.shape[1:])) * direction, new.mu

        directions, mu = {}, {}
        for name, gradient in gradients.items():
            # Left to itself, the compiler would gather every layer on every device.
            directions[name], mu[name] = on_whole_layers(of_stack, specs[name].axes, gradient, state.mu[name])
        return directions, state._replace(count=optax.safe_increment(state.count), mu=mu)

    return optax.GradientTransformation(muon.init, update)
