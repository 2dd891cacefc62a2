"""jaxllama's side of a race: the step that `train` runs, fed by its loader. A job has flags and a rate."""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np
import race

from jaxllama.commands.benchmark import random_batches
from jaxllama.config import loading
from jaxllama.config.schema import Config
from jaxllama.parallel.hardware import Hardware
from jaxllama.startup import fitting, hosts
from jaxllama.training import memory_checks
from jaxllama.training.engine import Engine
from jaxllama.training.schedule import Position, Step

_POOL_OF_POINTER, _KEPT_BYTES, _PEAK_BYTES = 17, 4, 8  # attributes in cuda.h


def compiled(flags: list[str]) -> tuple[Config, Engine]:
    config = hosts.start_runtime(loading.load(flags[0].removeprefix("--config="), flags[1:]))
    return config, fitting.fitting_engine(config, fitting.checked_plan(config, Hardware.of(), saves=False))


def ends(config: Config, engine: Engine, rate: float = 1e-4) -> Generator[float, None, None]:
    """Trains, and gives the time at which each step ended."""
    state, previous = memory_checks.place_state(engine, engine.initial_state), None
    step = Step(config.train.batch_size, engine.seq_len, engine.seq_len, rate, Position(1))
    with contextlib.closing(random_batches(config, engine)) as batches, contextlib.ExitStack() as at_the_end:
        at_the_end.callback(lambda: jax.block_until_ready(state))
        for _, batch in batches:
            state, stats = engine.step(state, batch, step)
            if jax.block_until_ready(previous):
                yield time.perf_counter()
            previous = stats


def _in_own_memory(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Also gives the peak. CUDA's pool can give its memory back afterwards, which JAX's own allocator cannot."""
    cuda, pool, peak, array = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(), jax.numpy.ones(1)
    pointer = ctypes.c_uint64(array.unsafe_buffer_pointer())
    assert not cuda.cuPointerGetAttribute(ctypes.byref(pool), _POOL_OF_POINTER, pointer)
    assert not cuda.cuMemPoolSetAttribute(pool, _KEPT_BYTES, ctypes.byref(ctypes.c_uint64(2**63)))
    assert not cuda.cuMemPoolSetAttribute(pool, _PEAK_BYTES, ctypes.byref(peak))
    try:
        found = work()
    finally:
        jax.block_until_ready(array + 1)  # memory is freed in the stream's order
        cuda.cuCtxSynchronize()
        cuda.cuMemPoolGetAttribute(pool, _PEAK_BYTES, ctypes.byref(peak))
        cuda.cuMemPoolTrimTo(pool, ctypes.c_size_t(0))
    return found | {"gib": peak.value / 2**30}


def prepare(job: race.Job) -> race.Turn:
    config, engine = compiled(job["flags"])
    engine.initializer.lower(np.uint32(0), {}).compile()
    flops = config.train.batch_size * engine.seq_len * engine.blueprint.flops_per_token(engine.seq_len)

    def turn() -> dict[str, Any]:
        with contextlib.closing(ends(config, engine, job["rate"])) as steps:
            seconds = race.seconds_per_step(steps)
        return {"seconds": seconds, "mfu": engine.mfu(flops / seconds)}

    return functools.partial(_in_own_memory, turn)


if __name__ == "__main__":
    os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    race.serve(prepare, threads=4)
