"""Muon (Jordan et al., 2024), scaled to the size of an AdamW update (Liu et al., 2025), so that rates are alike."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxllama.kernels import newton_schulz
from jaxllama.optim.groups import Optimizer
from jaxllama.optim.optimizers import Spec
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.parallel.layout import Axes, on_whole_matrices

_NARROWEST = 128  # columns that are orthogonalized together: heads of 64 go in pairs, and so fill the tensor cores


def _has_width_first(spec: Spec) -> bool:
    return spec.axes[-2] in ("width", "expert_width")


class _Kind(NamedTuple):
    """Matrices that can be batched. The width comes first, so that a block's inputs and outputs are of one kind."""

    axes: Axes
    shape: tuple[int, ...]
    columns: int  # in each part that is orthogonalized by itself

    @classmethod
    def of(cls, spec: Spec) -> "_Kind":
        order = (*range(len(spec.shape) - 2), *((-2, -1) if _has_width_first(spec) else (-1, -2)))
        shape = tuple(spec.shape[dim] for dim in order)
        columns = math.gcd(shape[-1], spec.part and math.lcm(spec.part, _NARROWEST))
        return cls(tuple(spec.axes[dim] for dim in order), shape, columns)

    def orthogonalize(self, product: Callable[..., Any], batch: jax.Array) -> jax.Array:
        count, width, _ = batch.shape
        parts = batch.reshape(count, width, -1, self.columns).swapaxes(1, 2)
        parts = newton_schulz.orthogonalize(parts.reshape(-1, width, self.columns), product).reshape(parts.shape)
        return parts.swapaxes(1, 2).reshape(batch.shape)


def create(
    settings: OptimizerSettings,
    specs: Mapping[str, Spec],
    product: Callable[..., Any] = newton_schulz.symmetric_product,
    pinned: Callable[[jax.Array], jax.Array] = lambda stack: stack,
) -> optax.GradientTransformation:
    """It computes what `optax.contrib.scale_by_muon` does, and keeps the same state."""
    beta = settings.momentum

    def turned(name: str, stack: jax.Array) -> jax.Array:
        return stack if _has_width_first(specs[name]) else stack.mT

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        mu, count = optax.tree.update_moment(gradients, state.mu, beta, 1), optax.safe_increment(state.count)
        batches: dict[_Kind, dict[str, jax.Array]] = {}
        for name, gradient in gradients.items():
            nesterov = beta / (1 - beta ** (count + 1)) * mu[name] + (1 - beta) / (1 - beta**count) * gradient
            dtype = "float32" if specs[name].dtype == "float32" else "bfloat16"  # float16 has too little range
            batches.setdefault(_Kind.of(specs[name]), {})[name] = turned(name, pinned(nesterov.astype(dtype)))
        directions = {}
        for kind, stacks in batches.items():
            results = on_whole_matrices(functools.partial(kind.orthogonalize, product), kind.axes, *stacks.values())
            scale = 0.2 * math.sqrt(max(kind.shape[-2], kind.columns))
            for name, stack in zip(stacks, results, strict=True):
                directions[name] = scale * pinned(turned(name, stack)).astype(jnp.float32)
        return directions, state._replace(count=count, mu=mu)

    return optax.GradientTransformation(optax.contrib.scale_by_muon(newton_schulz.QUINTIC).init, update)


def is_in(optimizer: Optimizer) -> bool:
    return any(create in group.links.values() for group in optimizer.groups)


def _row_major(stack: jax.Array) -> jax.Array:
    """Or XLA would carry a transpose back to the float32 gradients, moments and weights, and copy each of those."""
    return with_layout_constraint(stack, Layout(tuple(range(stack.ndim))))


def fuse(optimizer: Optimizer) -> Optimizer:
    """The same update, with half the work for its symmetric products."""
    fused = functools.partial(create, product=newton_schulz.fused_symmetric_product, pinned=_row_major)
    groups = [
        dataclasses.replace(group, links={name: fused if x is create else x for name, x in group.links.items()})
        for group in optimizer.groups
    ]
    return Optimizer(groups)
