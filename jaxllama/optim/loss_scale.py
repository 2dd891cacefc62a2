"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow. The rules are Megatron's."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

_MINIMUM, _MAXIMUM = 1.0, 2.0**127


class ScaleState(NamedTuple):
    scale: jax.Array
    clean_steps: jax.Array
    overflows_left: jax.Array  # the scale is halved by an overflow that finds this at 1


@dataclass(frozen=True)
class LossScaler:
    initial: int
    window: int  # clean steps before the scale doubles; 0 keeps it fixed
    hysteresis: int

    def init(self) -> ScaleState | None:
        return ScaleState(jnp.float32(float(self.initial)), jnp.int32(0), jnp.int32(self.hysteresis))

    def scale(self, state: ScaleState | None) -> jax.Array | float:
        return state.scale if state else 1.0

    def can_lower(self, state: ScaleState | None) -> jax.Array:
        """While it can, an overflow is routine and no sign of divergence."""
        return jnp.logical_and(self.window > 0, self.scale(state) > _MINIMUM)

    def update(self, state: ScaleState | None, finite: jax.Array) -> ScaleState | None:
        if not state or not self.window:
            return state
        clean_steps = jnp.where(finite, state.clean_steps + 1, 0)
        grow, shrink = finite & (clean_steps % self.window == 0), ~finite & (state.overflows_left <= 1)
        scale = jnp.clip(state.scale * jnp.where(grow, 2, jnp.where(shrink, 0.5, 1)), _MINIMUM, _MAXIMUM)
        overflows_left = jnp.where(grow, self.hysteresis, jnp.maximum(state.overflows_left - ~finite, 1))
        return ScaleState(scale, clean_steps, overflows_left)


class NoScaler(LossScaler):
    """bfloat16 has float32's range. With no state, the scale is the constant 1 and compiles to nothing."""

    def __init__(self) -> None:
        super().__init__(1, 0, 1)

    def init(self) -> None:
        return None
