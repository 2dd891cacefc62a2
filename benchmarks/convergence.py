"""Trains `125m` on real text in several variants on one GPU, and prints their validation curves.

    python benchmarks/convergence.py [VARIANT ...] [--config.KEY=VALUE ...]

They compile side by side, and train in turn. The text is the Python source of the installed torch, transformers and
scipy packages.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from real_run import sources_of
from recipe_runs import Turn
from speed import as_flags, flags

from jaxllama.commands.train import train
from jaxllama.config import loading

AT_ONCE = 3
VARIANTS = {
    "plain": {"model.fused_kernels": False},
    "fused": {},
    "fp8": {"train.fp8": True, "train.microbatch_size": 8},  # two passes, so that the weights are rounded only once
    "fp16": {"train.dtype": "float16"},
    "adamw8bit": {"optimizer.name": "adamw8bit"},
    "bfloat16-state": {"optimizer.state_dtype": "bfloat16"},
    "experts": {"model.num_experts": 16, "model.experts_per_token": 2, "model.expert_size": 1024},  # as much arithmetic
}
Curve = dict[int, float]


def common_flags() -> list[str]:
    settings = {
        "data.train": ", ".join(map(sources_of, ("torch", "transformers", "scipy"))),
        "data.tokenizer": "train:32000",
        "data.split": "96,4,0",
        "data.skip_bad_records": True,
        "train.steps": 1000,
        "train.batch_size": 16,
        "optimizer.warmup": 200,
        "eval.every_steps": 100,
        "eval.batches": 20,
        "log.every_steps": 250,
    }
    return [*flags("125m"), *as_flags(settings)]


def train_in_turn(lock: str, preset: str, *overrides: str) -> None:
    """The process of one variant. It prints its median step."""
    with open(lock, "w") as file:
        train(loading.load(preset.removeprefix("--config="), overrides), callbacks=[turn := Turn(file)])
    print(statistics.median(turn.seconds))


def curve(shared: list[str], lock: str, variant: str) -> Curve:
    """Empty if the run failed, so that the others are still reported."""
    with tempfile.TemporaryDirectory() as run_dir:
        command = [
            sys.executable,
            __file__,
            "--one",
            lock,
            *shared,
            *as_flags(VARIANTS[variant] | {"run_dir": run_dir}),
        ]
        env = os.environ | {"XLA_CLIENT_MEM_FRACTION": str(0.8 / AT_ONCE)}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=1800)
        if done.returncode:
            return {}
        lines = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    # Each source has a line too.
    losses = {line["step"]: line["loss"] for line in lines if line.get("name") == "valid" and line["step"]}
    last = [line for line in lines if line["kind"] == "train"][-1]
    figures = [last["skipped_steps"], f"{last['step'] * float(done.stdout.split()[-1]):.1f}"]
    print(f"| `{variant}` |", *(f"{x:.4f} |" for x in losses.values()), *(f"{x} |" for x in figures), flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"all by default: {', '.join(VARIANTS)}")
    arguments, overrides = parser.parse_known_args()
    variants, shared = arguments.variants or [*VARIANTS], [*common_flags(), *overrides]
    if unknown := {*variants} - {*VARIANTS}:
        parser.error(f"there is no variant {', '.join(unknown)}")
    subprocess.run([sys.executable, "-m", "jaxllama.prepare", *shared], stdout=sys.stderr, check=True)
    print("The validation loss at each evaluation, the number of skipped updates, and the seconds of training:")
    with ThreadPoolExecutor(AT_ONCE) as pool, tempfile.NamedTemporaryFile() as lock:
        curves = list(pool.map(lambda variant: curve(shared, lock.name, variant), variants))
    sys.exit(0 if all(curves) else "some runs failed")


if __name__ == "__main__":
    train_in_turn(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
