"""The runs of time_to_loss.py: their text, their settings, and the process that trains one of them."""

import contextlib
import fcntl
import json
import random
import statistics
import sys
import sysconfig
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxllama
from jaxllama.config import use_muon_recipe

TEXT_BYTES, HELD_OUT, VOCABULARY = 170e6, 0.015, 32000


@dataclass(frozen=True)
class Run:
    preset: str  # `125m` or `1b`
    steps: int
    shape: dict[str, Any] = field(default_factory=dict)  # the recipe's rate follows these
    has_recipe: bool = False
    changes: dict[str, Any] = field(default_factory=dict)  # on top of the recipe
    rate_factor: float = 1.0
    poisoned: int = 0  # the step whose rows are random ids
    averaged: tuple[int, ...] = ()  # the steps that are saved, and averaged from each one on


def write_text(folder: Path) -> None:
    """Distinct Python files of the installed packages, shuffled, and a byte-level BPE learned from some of them."""
    import tokenizers

    files = sorted(x for x in Path(sysconfig.get_path("purelib")).glob("**/*.py") if 500 < x.stat().st_size < 150_000)
    random.Random(0).shuffle(files)
    distinct, size = {}, 0
    while files and size < TEXT_BYTES:
        text = files.pop().read_text(errors="replace")
        size += len(text) * (text not in distinct)
        distinct[text] = json.dumps({"text": text})
    lines, held = [*distinct.values()], round(HELD_OUT * len(distinct))
    (folder / "held_out.jsonl").write_text("\n".join(lines[:held]))
    (folder / "train.jsonl").write_text("\n".join(lines[held:]))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*distinct][held:][:1500], VOCABULARY, special_tokens=["</s>"], show_progress=False)
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    (folder / "tokenizer" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def data_settings(folder: Path) -> dict[str, Any]:
    files = {"data.train": "train.jsonl", "data.valid": "held_out.jsonl", "data.tokenizer": "tokenizer"}
    return {key: str(folder / name) for key, name in (files | {"data.cache_dir": "cache"}).items()} | {"data.split": ""}


def config_of(run: Run, folder: Path, run_dir: Path) -> Any:
    config = jaxllama.load_config(run.preset)
    one_pass = {
        "train.microbatch_size": 0,
        "model.remat": "none",
        "train.batch_size": 32 if run.preset == "125m" else 8,
    }
    course = {"train.tokens": 0, "train.steps": run.steps, "eval.every_steps": run.steps, "eval.batches": 100}
    config.update_from_flattened_dict(data_settings(folder) | one_pass | course | run.shape)
    if run.has_recipe:
        use_muon_recipe(config)
    config.update_from_flattened_dict({"run_dir": str(run_dir)} | run.changes)
    config.optimizer.learning_rate *= run.rate_factor
    return config


class Turn(jaxllama.Callback):
    """Has the GPU to itself from the first step to the last, while other processes start up and compile."""

    def __init__(self, lock: Any) -> None:
        self.lock, self.seconds = lock, []

    def on_start(self, view: Any) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def on_result(self, view: Any, result: Any) -> None:
        self.seconds.append(result.step_seconds)

    def on_end(self, view: Any) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def in_turn(lock: Path, saved: Container[int] = ()) -> Iterator[Turn]:
    """The callback for a run that shares the GPU. It saves only those steps, since a save would only take time."""
    from jaxllama.checkpoint.writer import Writer
    from jaxllama.training.callbacks.saving import Saver

    with (
        lock.open("w") as file,
        mock.patch.object(Saver, "is_due", lambda saver, view: view.step in saved),
        mock.patch.object(Writer, "get_ready"),
    ):
        yield Turn(file)


def train(run: Run, folder: Path, run_dir: Path) -> dict[str, Any]:
    from jaxllama.commands.evaluate import evaluate
    from jaxllama.training.engine import Engine

    def step(engine: Engine, state: Any, batch: Any, step: Any, sound: Any = Engine.step) -> Any:
        if step.number == run.poisoned:
            ids = np.random.default_rng(0).integers(0, VOCABULARY, batch.inputs.shape, np.int32)
            batch = batch._replace(inputs=ids, targets=np.roll(ids, -1, axis=-1))
        return sound(engine, state, batch, step)

    config = config_of(run, folder, run_dir)
    with in_turn(folder / "gpu.lock", run.averaged) as turn, mock.patch.object(Engine, "step", step):
        jaxllama.train_model(config, callbacks=[turn])
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    means = {}
    for first in run.averaged[::2]:
        out = run_dir / f"mean_{first}"
        jaxllama.export_model(run_dir, out, average=[step for step in run.averaged if step >= first])
        means[first] = round(evaluate(str(out), str(folder / "held_out.jsonl"))["loss"], 4)
    return {
        "steps": run.steps,
        "rate": config.optimizer.learning_rate,
        "losses": {line["step"]: round(line["loss"], 4) for line in lines if line["kind"] == "eval"},
        "step_ms": round(1000 * statistics.median(turn.seconds), 2),
        "seconds": round(sum(turn.seconds[1:]), 2),  # the first step loads the program
        "spikes": [line for line in lines if line["kind"] == "spike"],
        "means": means,
    }


if __name__ == "__main__":
    print(json.dumps(train(Run(*json.loads(sys.argv[1])), *map(Path, sys.argv[2:]))))
