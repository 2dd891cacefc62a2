"""Times single steps of work whose steps take half a minute, which is too long for rounds of a race.

    python benchmarks/large_steps.py qwen-7b [--steps=2] [--config.KEY=VALUE ...]

The first step also loads the kernels, and finds the card cool.
"""

import argparse
import contextlib
import itertools
import time

import jax
from our_racer import compiled
from speed import WORK, flags

from jaxllama.commands.benchmark import random_batches
from jaxllama.config.schema import Config
from jaxllama.training import memory_checks
from jaxllama.training.engine import Engine
from jaxllama.training.schedule import Position, Step


def report(config: Config, engine: Engine, steps: int) -> None:
    state, rows = memory_checks.place_state(engine, engine.initial_state), config.train.batch_size
    with contextlib.closing(random_batches(config, engine)) as batches:
        for number, (_, batch) in enumerate(itertools.islice(batches, steps), 1):
            started, step = time.perf_counter(), Step(rows, engine.seq_len, engine.seq_len, 1e-4, Position(number))
            state, stats = jax.block_until_ready(engine.step(state, batch, step))
            speed = rows * engine.seq_len / (seconds := time.perf_counter() - started)
            mfu = engine.mfu(speed * engine.blueprint.flops_per_token(engine.seq_len)) or 0
            print(f"step {number}: {seconds:.2f} s, {speed:,.0f} tokens/s, MFU {mfu:.1%}, loss {stats.loss:.4f}")
    print(f"peak: {(engine.layout.device.memory_stats() or {}).get('peak_bytes_in_use', 0) / 2**30:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK)
    parser.add_argument("--steps", type=int, default=2)
    arguments, overrides = parser.parse_known_args()
    report(*compiled([*flags(arguments.work), *overrides]), arguments.steps)
