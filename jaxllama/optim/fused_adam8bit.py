"""Hands groups of weights with 8-bit moments to a kernel, if their links are exactly the ones that it implements."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxllama.kernels.codebooks import BLOCK, BLOCKS_TOGETHER
from jaxllama.optim import adam8bit
from jaxllama.optim.adam8bit import Adam8bitState, Quantized
from jaxllama.optim.clipping import clip
from jaxllama.optim.groups import Group, Optimizer, UpdateControls, Updated, decay
from jaxllama.parallel.layout import Layout, is_sharded

_IMPLEMENTED = {"clip": clip, "adam8bit": adam8bit.create, "decay": decay}


class Numbers(NamedTuple):
    applies: Any  # 0 leaves everything as it was
    clipping: Any
    learning_rate: Any
    mu_correction: Any
    nu_correction: Any


class Held(NamedTuple):
    """What the kernel changes in place for one weight."""

    weight: Any
    mu: Quantized
    nu: Quantized
    cast: Any = None


def fills_the_kernel(shape: tuple[int, ...]) -> bool:
    return shape[-1] % BLOCK == 0 and math.prod(shape) % (BLOCK * BLOCKS_TOGETHER) == 0


def _is_implemented(group: Group) -> bool:
    return list(group.links.items()) == list(_IMPLEMENTED.items())


def _shardings(group: Group, layout: Layout) -> dict[str, PartitionSpec]:
    """Of the weights that the kernel takes: those of which each device has whole blocks."""
    every = {
        name: layout.storage(spec.axes, spec.shape) for name, spec in group.specs.items() if _is_implemented(group)
    }
    return {name: one.spec for name, one in every.items() if fills_the_kernel(one.shard_shape(group.specs[name].shape))}


def obstacles(optimizer: Optimizer, layout: Layout) -> dict[str, dict[str, object]]:
    """Why the kernel could take no weight, in the form of `KernelChoice`'s table. Empty without 8-bit moments."""
    groups = [group for group in optimizer.groups if "adam8bit" in group.links]
    reasons: dict[str, object] = {
        f"it implements only the links {', '.join(_IMPLEMENTED)}": not any(map(_is_implemented, groups)),
        "it needs whole blocks of 8-bit moments on each device": not any(_shardings(x, layout) for x in groups),
    }
    return {"adamw8bit": reasons} if groups else {}


def fuse(optimizer: Optimizer, layout: Layout, apart: Collection[str]) -> Optimizer:
    """The same update, with what the kernel takes of each group as a group of its own."""
    groups: list[Group] = []
    for group in optimizer.groups:
        if shardings := _shardings(group, layout):
            taken = {name: group.specs[name] for name in shardings}
            groups.append(FusedGroup(taken, group.links, group.settings, group.rate, shardings, apart))
        groups.append(dataclasses.replace(group, specs={k: v for k, v in group.specs.items() if k not in shardings}))
    return Optimizer(groups)


@dataclass(frozen=True)
class FusedGroup(Group):
    shardings: Mapping[str, PartitionSpec]
    apart: Collection[str]  # the weights for which each layer leaves its gradient in a buffer of its own

    def apply(self, old: Updated, gradients: dict[str, Any], controls: UpdateControls) -> Updated:
        settings, before = self.settings, old.state["adam8bit"]
        clipping = jnp.minimum(1, settings.clip_norm / controls.grad_norm) if settings.clip_norm else 1
        corrections = (1 / (1 - beta ** (before.count + 1)) for beta in (settings.beta1, settings.beta2))
        rate = self.rate * controls.learning_rate
        numbers = Numbers(*map(jnp.float32, (controls.applies, clipping, rate, *corrections)))
        new = {}
        for name in gradients:
            spec, run = self.shardings[name], functools.partial(self._update, name in self.apart)
            if is_sharded():
                run = jax.shard_map(run, in_specs=(PartitionSpec(), spec, spec), out_specs=spec, check_vma=False)
            held = Held(old.weights[name], before.mu[name], before.nu[name], old.cast.get(name))
            # bfloat16 halves the traffic, and is still finer than the moments.
            new[name] = run(numbers, gradients[name].astype(jnp.bfloat16), held)
        weights, mu, nu, cast = ({name: getattr(new[name], field) for name in new} for field in Held._fields)
        count = jnp.where(controls.applies, optax.safe_increment(before.count), before.count)
        state = old.state | {"adam8bit": Adam8bitState(count, mu, nu)}
        return Updated(weights, state, {name: cast[name] for name in old.cast})

    def _update(self, is_apart: bool, numbers: Numbers, gradient: jax.Array, held: Held) -> Held:
        """Layer by layer if their gradients lie apart, since the kernel would need them copied into one array."""
        from jaxllama.kernels.hopper.adam8bit import update  # takes a second, and only GPUs need it

        parts = jnp.unstack(gradient) if is_apart and fills_the_kernel(gradient.shape[1:]) else [gradient]
        for number, part in enumerate(parts):
            held = update(self.settings, numbers, number, part, held)
        return held
