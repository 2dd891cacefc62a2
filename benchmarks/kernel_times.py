"""Shows where a GPU spends a step, by kind of kernel.

python benchmarks/kernel_times.py 7b-lora [--config.KEY=VALUE ...]
"""

import collections
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from speed import flags

from jaxllama.common.batch import Batch
from jaxllama.config import loading
from jaxllama.run import assembly
from jaxllama.training.engine import Engine
from jaxllama.training.schedule import Position, Step

STEPS = 3
KINDS = {"attention": "cudnn|sdpa|flash", "matmul": "gemm|nvjet|cutlass|cublas", "copies": "(?i)memcpy|memset"}


def stepper(engine: Engine) -> Callable[[int], None]:
    """A function that takes so many steps on one random batch."""
    shape = (*engine.batch_shape, engine.seq_len)
    tokens = np.random.default_rng(0).integers(0, engine.blueprint.settings.vocab_size, (2, *shape), np.int32)
    batch = jax.device_put(Batch(*tokens, np.ones(shape, np.float32)), engine.layout.batch)
    step, state = Step(shape[0] * shape[1], engine.seq_len, engine.seq_len, 1e-4, Position(1)), engine.initial_state()

    def take(steps: int) -> None:
        nonlocal state
        for _ in range(steps):
            state, _ = engine.step(state, batch, step)
        jax.block_until_ready(state)

    return take


def report(take: Callable[[int], None]) -> None:
    take(2)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            take(STEPS)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    milliseconds: dict[str, float] = collections.defaultdict(float)
    for event in (event for line in lines for event in line.events):
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
        milliseconds[next(kinds, re.sub(r"_+\d+$|_mosaic_gpu_kernel.*", "", event.name)[:60])] += (
            event.duration_ns / 1e6 / STEPS
        )
    for kind, time in sorted(milliseconds.items(), key=lambda item: -item[1])[:12]:
        print(f"{time:8.1f} ms  {kind}")
    print(f"{sum(milliseconds.values()):8.1f} ms  in all kernels")


if __name__ == "__main__":
    preset, *overrides = flags(sys.argv[1])
    config = assembly.start_runtime(loading.load(preset.removeprefix("--config="), [*overrides, *sys.argv[2:]]))
    report(stepper(assembly.fitting_engine(config, None)))
