"""Says early, and with the remedy, when a run cannot fit its devices."""

import bisect
import dataclasses
import functools
import math
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxllama.common.console import log, size
from jaxllama.common.errors import RunError, UserError
from jaxllama.data.batches.loader import BATCHES_AHEAD
from jaxllama.parallel import processes
from jaxllama.training import host_checks
from jaxllama.training.engine import Engine
from jaxllama.training.planning import footprint, plan_search
from jaxllama.training.planning.step_plan import StepPlan, bytes_per_device
from jaxllama.training.step import TrainState

_GAP_BYTES = 2**26
_GAP_BYTES_PER_TOKEN = 2 * (BATCHES_AHEAD + 2) * 21  # training's and evaluation's batches, with every field
_MOST_DEVICES = 4096


def compiled_bytes(engine: Engine, compile_step: Callable[[], Any]) -> int:
    """The compiler's own figure for one device. A TPU's compiler gives it only in an error if it is too much."""
    try:
        usage = compile_step().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        said = str(error).splitlines()[0]
        found = re.search(r"RESOURCE_EXHAUSTED.*?(Used |temporaries \()([\d.]+)G", str(error), re.DOTALL)
        if processes.has_lost_a_peer(error):
            raise
        if not found:
            raise RunError(f"the compiler refuses this step; try another mesh or model.attention: {said}") from error
        log.info(f"the compiler says: {said}")
        state = 0 if found[1] == "Used " else bytes_per_device(engine.abstract_input)
        return max(round(float(found[2]) * 2**30) + state, engine.plan.hardware.memory + 1)  # its figure is rounded
    if engine.layout.device.platform == "tpu":  # its count of temporaries is more than it needs at any one time
        return usage.peak_memory_in_bytes - usage.host_argument_size_in_bytes
    kept = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return kept + usage.temp_size_in_bytes + usage.generated_code_size_in_bytes


def room_after(plan: StepPlan, needed: float) -> float:
    """What an estimate may come to. Where the compiler has needed more than one, it will for similar plans too."""
    return plan_search.ROOM_SHARE * plan.hardware.memory * min(1, footprint.total(plan) / needed)


def shortfall(plan: StepPlan, needed: float) -> str:
    """By how much a plan is too large, and the remedy."""
    memory = plan.hardware.memory
    return (
        f"{size(needed)} per device, which is {size(max(needed - memory, 2**17))} more than the {size(memory)} that "
        f"each of the {plan.hardware.count} {plan.hardware.chip.device_kind} device(s) has. "
        + remedy(plan, room_after(plan, needed))
    )


def remedy(plan: StepPlan, room: float) -> str:
    """Advice that has itself been checked against the estimate."""
    spec, hardware = plan.spec, plan.hardware
    if better := plan_search.recommend(spec, hardware, room):
        return f"By the estimate this fits{host_checks.proviso(better)}, and learns the same:\n  {as_flags(better)}"
    counts = [2**exponent for exponent in range(hardware.count.bit_length(), _MOST_DEVICES.bit_length())]

    @functools.cache
    def on(count: int) -> StepPlan | None:
        if 2 * spec.blueprint.parameter_count > count * room:  # not even the weights fit, and a search takes seconds
            return None
        node_size = count if hardware.chip.platform == "tpu" else min(count, 8)
        return plan_search.recommend(spec, dataclasses.replace(hardware, count=count, node_size=node_size), room)

    # What fits some devices also fits twice as many, as replicas.
    for count in counts[bisect.bisect_left(counts, True, key=lambda count: bool(on(count))) :]:
        if better := on(count):
            return (
                f"No mesh, remat policy or microbatch helps enough. By the estimate, {count} such devices do"
                f"{host_checks.proviso(better)}, with:\n  {as_flags(better)}"
            )
    return "No setting helps enough, and nor do more such devices; shorten data.seq_len, or choose a smaller model."


def as_flags(plan: StepPlan) -> str:
    return shlex.join(f"--config.{key}={value}" for key, value in plan.settings().items())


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
def explained_out_of_memory(plan: StepPlan) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed, memory = footprint.total(plan), plan.hardware.memory
        raise UserError(
            f"the device ran out of memory with {plan.rows} row(s) per pass and model.remat={plan.remat}, although "
            f"the step needs about {size(needed)} of {size(memory)}: {str(error).splitlines()[0]}\n"
            f"  If no other program is using the device, leave more room. {remedy(plan, 0.9 * needed)}"
        ) from error
