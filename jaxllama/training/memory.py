"""Says early, and with the remedy, when a run cannot fit its devices or its host."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.common import host_memory
from jaxllama.common.console import log, size
from jaxllama.common.errors import UserError
from jaxllama.data.loader import BATCHES_AHEAD
from jaxllama.training.engine import Engine
from jaxllama.training.footprint import bytes_per_device
from jaxllama.training.saving import checkpoint_bytes
from jaxllama.training.step import TrainState

_GAP_BYTES = 2**26
_GAP_BYTES_PER_TOKEN = 2 * (BATCHES_AHEAD + 2) * 21  # training's and evaluation's batches, with every field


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


def check_save_fits(engine: Engine) -> None:
    """The first save may be hours away. It holds this process's part twice: as it left the devices, and encoded."""
    mesh = engine.layout.mesh
    per_device = checkpoint_bytes(engine.abstract_state) // mesh.size
    offloaded = bytes_per_device(engine.abstract_state, on_host=True)
    # A GPU copies into pinned memory, of which XLA takes up to twice what it is asked for.
    pinned = (per_device + offloaded) * (2 if engine.layout.device.platform == "gpu" else 1)
    needed, limit = (pinned + per_device) * len(mesh.local_devices), host_memory.total_bytes()
    if needed > limit:  # only a warning, because a limit may leave out swap or pinned memory
        log.warning(
            f"a save needs about {size(needed)} of host memory, but this process may have {size(limit)}, so it may "
            "be killed, with GPUs already at start-up. Ask for more (Slurm's --mem, or the container's limit), or use "
            "more hosts."
        )


def place_state(engine: Engine, create: Callable[[], TrainState]) -> TrainState:
    """Leaves a gap below the state in a GPU's memory, in which the small arrays of the run then settle.

    The allocator picks the smallest gap that fits. Without this one, a batch that arrives during a step lands in the
    middle of the free memory, and a later step, which needs one piece, fails although there is room.
    """
    tokens = math.prod(engine.batch_shape) * engine.seq_len // engine.layout.row_shards
    gpus = [device for device in engine.layout.mesh.local_devices if device.platform == "gpu"]
    gaps = [jax.device_put(np.zeros(_GAP_BYTES + _GAP_BYTES_PER_TOKEN * tokens, np.uint8), gpu) for gpu in gpus]
    jax.block_until_ready(gaps)
    state = jax.block_until_ready(engine.ready(create()))
    for gap in gaps:
        gap.delete()
    return state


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
