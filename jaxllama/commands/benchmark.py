"""Times the engine's step, fed by the loader that `train` uses."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Generator, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.common.console import log_lines
from jaxllama.config import schema
from jaxllama.config.schema import Config
from jaxllama.data.batches.loader import Loader
from jaxllama.data.batches.mixture import Mixture
from jaxllama.data.batches.rows import Windows
from jaxllama.data.corpus.corpora import SyntheticCorpus
from jaxllama.data.corpus.spans import Span
from jaxllama.data.sources import Source
from jaxllama.data.tokenizers import extra_tokens, loading
from jaxllama.parallel import processes
from jaxllama.parallel.hardware import Hardware
from jaxllama.startup import fitting, hosts
from jaxllama.startup.resolve import resolve, stated_vocab_size, with_vocab_size
from jaxllama.training import memory_checks
from jaxllama.training.accumulation import sum_over_passes, working_copy
from jaxllama.training.engine import Engine
from jaxllama.training.metrics import wandb_writer
from jaxllama.training.schedule import Position, Step
from jaxllama.training.step import Controls, TrainState, loss_and_gradients, token_losses, with_dropout_keys

_ROUNDS = 3
_ROUND_SECONDS = 3  # long enough for a GPU to settle at the clock speed that its power limit allows
_MAX_ROUND_STEPS = 50


def benchmark(config: Config, *, phases: bool = True, devices: Sequence[jax.Device] | None = None) -> dict[str, Any]:
    wandb_writer.check_installed(config.log.wandb_project)
    # Random weights take as long as real ones, so only the shape of init_from is read.
    config = resolve(hosts.start_runtime(config), resuming=False)
    vocab_size = (
        stated_vocab_size(config)
        or extra_tokens.extended(loading.load(config.data.tokenizer), config.data.extras).vocab_size
    )
    config = with_vocab_size(config, vocab_size)
    fitting.announce(plan := fitting.checked_plan(config, Hardware.of(devices), saves=False))
    started = time.perf_counter()
    engine = fitting.fitting_engine(config, plan)
    compile_seconds = time.perf_counter() - started
    batch_size, batches = config.train.batch_size, random_batches(config, engine)
    step = Step(batch_size, engine.seq_len, engine.seq_len, config.optimizer.learning_rate, Position(1))
    with contextlib.closing(batches), memory_checks.explained_out_of_memory(engine.plan):
        state = memory_checks.place_state(engine, engine.initial_state)

        def seconds_per_step(steps: int) -> float:
            nonlocal state
            started, previous = time.perf_counter(), None
            for _, batch in itertools.islice(batches, steps):
                state, stats = engine.step(state, batch, step)
                jax.block_until_ready(previous)
                previous = stats
            jax.block_until_ready(state)
            return (time.perf_counter() - started) / steps

        _, second = seconds_per_step(1), seconds_per_step(1)
        # The leader's count, because all processes must run the same steps.
        steps = processes.on_leader(lambda: min(_MAX_ROUND_STEPS, math.ceil(_ROUND_SECONDS / second)))
        seconds = statistics.median(seconds_per_step(steps) for _ in range(_ROUNDS))

        peak = (engine.layout.device.memory_stats() or {}).get("peak_bytes_in_use")
        parts = _phases(engine, state, next(batches)[1], seconds, steps) if phases else {}

    speed = batch_size * engine.seq_len / seconds
    result = {
        "tokens_per_second": speed,
        "tokens_per_second_per_device": speed / engine.layout.mesh.size,
        "step_ms": 1000 * seconds,
        **parts,
        "mfu": engine.mfu(speed * engine.blueprint.flops_per_token(engine.seq_len)),
        "peak_gib": None if peak is None else peak / 2**30,
        "compile_seconds": compile_seconds,
        "device": engine.layout.device.device_kind,
    }
    lines = (f"{key}: {x:,.3f}" if isinstance(x, float) else f"{key}: {x or 'unknown'}" for key, x in result.items())
    log_lines("\n".join(lines))
    if config.log.wandb_project and processes.is_leader():
        wandb_writer.log_once(config.log.wandb_project, "benchmark", schema.to_dict(config), result)
    return result


def random_batches(config: Config, engine: Engine) -> Generator[tuple[int, Batch], None, None]:
    eos_id, batch_size = config.model.vocab_size - 1, config.train.batch_size
    corpus = SyntheticCorpus(config.model.vocab_size, eos_id)
    rows = Windows(Span(Source("synthetic"), corpus, 0, corpus.tokens), fitting.objective_like(config.data, eos_id))
    loader = Loader(Mixture([rows], [Fraction(1)], config.seed).row, engine.layout.batch, engine.batch_shape)
    return loader.batches(itertools.count(0, batch_size), lambda first: (first, batch_size, None))


def _phases(engine: Engine, state: TrainState, batch: Batch, step_seconds: float, repeats: int) -> dict[str, float]:
    """The step is one program, so its parts are differences: of the loss alone, the gradient too, and the whole."""

    def keyed(batch: Batch) -> Batch:
        return with_dropout_keys(batch, Controls(0, np.uint32(0), 0))

    def forward(state: TrainState, batch: Batch) -> jax.Array:
        weights = working_copy(engine.parts.blueprint, engine.layout, state.frozen | state.for_compute)
        return sum_over_passes(lambda rows: token_losses(engine.parts.blueprint, weights, rows)[0].sum(), keyed(batch))

    def gradient(state: TrainState, batch: Batch) -> jax.Array:
        _, gradients = loss_and_gradients(engine.parts, state.for_compute, keyed(batch), frozen=state.frozen)
        return engine.parts.norm(gradients)

    def milliseconds(function: Any) -> float:
        jax.block_until_ready(function(state, batch))
        started = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(function(state, batch))
        return 1000 * (time.perf_counter() - started) / repeats

    loss_ms, gradient_ms = (milliseconds(engine.jit(function)) for function in (forward, gradient))
    rest = {"backward_ms": gradient_ms - loss_ms, "optimizer_ms": 1000 * step_seconds - gradient_ms}
    return {"forward_ms": loss_ms, **{name: max(0.0, value) for name, value in rest.items()}}
