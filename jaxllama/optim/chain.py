"""The optax chain."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import jax
import optax

from jaxllama.optim.adam8bit import scale_by_adam8bit
from jaxllama.optim.settings import OptimizerSettings

_SMALLEST_QUANTIZED = 4096


class Spec(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def role(self) -> str: ...


def _quantized_weights(specs: Mapping[str, Spec]) -> list[str]:
    """As in bitsandbytes, small arrays keep float32 moments, and so does the table of a stable embedding."""
    stable = any(name.startswith("embedding_norm.") for name in specs)
    roles = ("projection", "head") if stable else ("projection", "head", "embedding")
    return [
        name for name, spec in specs.items() if spec.role in roles and math.prod(spec.shape[-2:]) >= _SMALLEST_QUANTIZED
    ]


def _muon(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Scaled to the size of a typical AdamW update (Liu et al., 2025), so that one learning rate serves both."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)  # each layer by itself
    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: matrix, updates))

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        direction, state = muon.update(gradients, state)
        return jax.tree.map(lambda array: 0.2 * math.sqrt(max(array.shape[1:])) * array, direction), state

    return optax.GradientTransformation(muon.init, update)


# For each optimizer but plain AdamW: its link's name, the weights that it takes from AdamW, and its transformation.
_SPECIALISTS: dict[str, tuple[str, Callable[..., list[str]], Callable[..., optax.GradientTransformation]]] = {
    "adamw8bit": ("adam8bit", _quantized_weights, lambda s: scale_by_adam8bit(s.beta1, s.beta2, s.eps)),
    "muon": ("muon", lambda specs: [name for name, spec in specs.items() if spec.role == "projection"], _muon),
}


def _only(names: Collection[str], inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Like `optax.masked`, but the state holds just these weights under their own names, as a checkpoint will."""

    def update(updates: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        changed, state = inner.update({name: updates[name] for name in names}, state)
        return {**updates, **changed}, state  # type: ignore[dict-item]

    return optax.GradientTransformation(lambda weights: inner.init({name: weights[name] for name in names}), update)  # type: ignore[index,call-overload]


def create(settings: OptimizerSettings, specs: Mapping[str, Spec]) -> optax.GradientTransformation:
    """The optimizer without its learning rate, which the step applies: the schedule is host arithmetic.

    The links' names become the names of arrays in checkpoints.
    """
    links, taken = [], []
    if settings.name in _SPECIALISTS:
        link, choose, make = _SPECIALISTS[settings.name]
        links.append((link, _only(taken := choose(specs), make(settings))))
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    decayed = {name: spec.role != "norm" for name, spec in specs.items()}
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()),
        ("adam", _only([name for name in specs if name not in taken], adam)),
        *links,
        ("decay", optax.add_decayed_weights(settings.weight_decay, mask=decayed)),
    )
