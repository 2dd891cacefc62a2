"""Hands the weights with 8-bit moments to a kernel that does all that the optax chain would do for them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxllama.kernels.codes import BLOCK, BLOCKS_TOGETHER
from jaxllama.optim.adam8bit import Quantized
from jaxllama.optim.optimizers import ADAM_8BIT
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.parallel.layout import Layout, is_sharded


class Numbers(NamedTuple):
    applies: Any  # 0 leaves everything as it was
    clipping: Any
    learning_rate: Any
    mu_correction: Any
    nu_correction: Any


@dataclass(frozen=True)
class FusedAdam8bit:
    settings: OptimizerSettings
    shardings: Mapping[str, PartitionSpec]  # of the weights that it takes

    @classmethod
    def create(cls, settings: OptimizerSettings, specs: Mapping[str, Any], layout: Layout) -> "FusedAdam8bit":
        """Takes the weights of which each device has whole blocks."""
        taken = {}
        for name in ADAM_8BIT.takes(specs):
            sharding = layout.storage(specs[name].axes, specs[name].shape)
            share = sharding.shard_shape(specs[name].shape)
            if share[-1] % BLOCK == 0 and math.prod(share) % (BLOCK * BLOCKS_TOGETHER) == 0:
                taken[name] = sharding.spec
        return cls(settings, taken)

    def redo(self, new: Any, old: Any, gradients: Any, grad_norm: Any, learning_rate: Any, finite: Any) -> Any:
        """`new` and `old` are weights and optimizer state. The compiler drops the chain's work on what is replaced."""
        from jaxllama.kernels.hopper.adam8bit import update  # takes a second, and only GPUs need it

        settings, link = self.settings, ADAM_8BIT.link
        (weights, state), before = new, old[1][link]
        weights, mu, nu = dict(weights), dict(state[link].mu), dict(state[link].nu)
        clipping = jnp.minimum(1, settings.clip_norm / grad_norm) if settings.clip_norm else 1
        corrections = (1 / (1 - beta ** (before.count + 1)) for beta in (settings.beta1, settings.beta2))
        numbers = Numbers(*map(jnp.float32, (finite, clipping, learning_rate, *corrections)))
        for name, spec in self.shardings.items():
            run = functools.partial(update, settings)
            if is_sharded():
                run = jax.shard_map(run, in_specs=(PartitionSpec(), *[spec] * 6), out_specs=spec, check_vma=False)
            # bfloat16 halves the traffic, and is still finer than the moments.
            gradient = gradients[name].astype(jnp.bfloat16)
            weights[name], *stored = run(numbers, gradient, old[0][name], *before.mu[name], *before.nu[name])
            mu[name], nu[name] = Quantized(*stored[:2]), Quantized(*stored[2:])
        return weights, state | {link: state[link]._replace(mu=mu, nu=nu)}
