"""Says early, and with the remedy, when a run cannot fit its devices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp

from jaxllama.common.console import size
from jaxllama.common.errors import UserError
from jaxllama.training.engine import Engine
from jaxllama.training.footprint import bytes_per_device


def state_bytes(engine: Engine) -> int:
    """A lower bound for one device: weights, moments and gradients, but no activations."""
    state = engine.abstract_state
    passes, _ = engine.batch_shape
    gradient_itemsize = 4 if passes > 1 else jnp.dtype(engine.blueprint.execution.dtype).itemsize
    return bytes_per_device(state) + bytes_per_device(state.weights) * gradient_itemsize // 4


def check_state_fits(engine: Engine) -> None:
    mesh = engine.layout.mesh
    needed, limit = state_bytes(engine), engine.memory_limit
    if needed <= limit:
        return
    shards = mesh.size // mesh.shape["data"]
    enough = math.ceil(needed * shards / limit)
    remedy = (
        "Set mesh.data=1, so that the state is split instead of copied" if enough <= mesh.size else "Use more devices"
    )
    raise UserError(
        f"the weights, optimizer moments and gradients of {engine.blueprint.parameter_count:,} parameters need "
        f"{size(needed)} per device before any activations, but each of the {mesh.size} "
        f"{engine.layout.device.device_kind} device(s) has {size(limit)}. {remedy}: fsdp x tensor x pipeline is "
        f"{shards} and must be at least {enough}, with an fsdp that divides model.hidden_size. "
        "Or choose a smaller model. `jaxllama plan`, with the same flags, looks for settings that fit."
    )


@contextmanager
def explained_out_of_memory(engine: Engine) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        rows = engine.batch_shape[1] // engine.layout.row_shards
        raise UserError(
            f"the device ran out of memory with {rows} row(s) per pass and model.remat="
            f"{engine.blueprint.settings.remat}. Lower train.microbatch_size, set model.remat=full, or use more "
            f"devices; none of these changes what is learned. The device said: {str(error).splitlines()[0]}"
        ) from error
