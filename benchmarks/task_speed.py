"""Times the scoring of a task beside a whole training state, with random weights and random questions.

python benchmarks/task_speed.py --config=1b [--questions=10000] [--choices=4] [--context=80] [--ending=30]

The lengths are means in tokens, of a HellaSwag-like task. Config flags follow as for `train`. Nothing is downloaded, so
the config must state model.vocab_size.
"""

import argparse
import json
import math
import time

import numpy as np

from jaxllama.config import loading
from jaxllama.data.tasks.questions import Choice, Question, Task
from jaxllama.data.tasks.requests import EncodedTask, Request
from jaxllama.parallel.hardware import Hardware
from jaxllama.startup import fitting, hosts
from jaxllama.startup.resolve import resolve
from jaxllama.training import memory_checks
from jaxllama.training.engine import Engine
from jaxllama.training.task_scorer import TaskScorer


def random_task(args: argparse.Namespace, vocab_size: int, seq_len: int) -> EncodedTask:
    rng = np.random.default_rng(0)

    def tokens(mean: int) -> np.ndarray:
        spread = 3 * mean // 4
        return rng.integers(0, vocab_size, rng.integers(mean - spread, mean + spread + 1), np.int32)

    requests = []
    for context in (tokens(args.context) for _ in range(args.questions)):
        endings = [tokens(args.ending)[:seq_len] for _ in range(args.choices)]
        requests += [Request(np.concatenate([context, ending])[-seq_len - 1 :], len(ending)) for ending in endings]
    question = Question("", (Choice.of("a", " b"),) * args.choices, (0,))
    return EncodedTask(Task("random", [question] * args.questions), requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    loading.add_flag(parser)
    for name, default in (("questions", 10_000), ("choices", 4), ("context", 80), ("ending", 30)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, overrides = parser.parse_known_args()
    config = resolve(hosts.start_runtime(loading.load(args.config, overrides)), resuming=False)
    if not config.model.vocab_size:
        parser.error("set --config.model.vocab_size")
    engine = Engine(fitting.checked_plan(config, Hardware.of(None)))
    state = memory_checks.place_state(engine, lambda: engine.ready(engine.initial_state()))
    task = random_task(args, config.model.vocab_size, engine.seq_len)

    clock = [time.perf_counter()]
    scorer = TaskScorer(engine, [task])
    clock.append(time.perf_counter())
    for _ in range(2):
        (line,) = scorer.lines(0, state.all_weights)
        clock.append(time.perf_counter())
    packing, first, later = np.diff(clock).tolist()
    tokens = int(np.count_nonzero(scorer.packing.rows.segments))
    result = {
        "device": f"{engine.layout.mesh.size} x {engine.layout.device.device_kind}",
        "seconds": later,
        "first_seconds": first,  # with the compilation
        "packing_seconds": packing,
        "compilations": scorer._score._cache_size(),
        "tokens": tokens,
        "tokens_per_second": tokens / later,
        "calls_passes_rows_length": scorer.shape,
        "padding": 1 - tokens / math.prod(scorer.shape),
        "accuracy": line["accuracy"],  # chance, or NaN if something is broken
        "peak_bytes": (engine.layout.device.memory_stats() or {}).get("peak_bytes_in_use"),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
