"""Trains `125m` on real text in several variants on one GPU, and prints their validation curves.

    python benchmarks/convergence.py [VARIANT ...] [--seeds=1] [--config.KEY=VALUE ...]

They compile side by side, and train in turn. The text is the Python source of the installed torch, transformers and
scipy packages.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from real_run import sources_of
from recipe_runs import in_turn
from speed import as_flags, flags

from jaxllama.commands.train import train
from jaxllama.config import loading

AT_ONCE = 3
VARIANTS = {
    "fused": {},
    "plain": {"model.fused_kernels": False},
    "fp8": {"train.fp8": True, "train.microbatch_size": 8},  # two passes, so that the weights are rounded only once
    "fp16": {"train.dtype": "float16"},
    "adamw8bit": {"optimizer.name": "adamw8bit"},
    "bfloat16-state": {"optimizer.state_dtype": "bfloat16"},
    "bfloat16-8bit": {"optimizer.state_dtype": "bfloat16", "optimizer.name": "adamw8bit"},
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
    with in_turn(Path(lock)) as turn:
        train(loading.load(preset.removeprefix("--config="), overrides), callbacks=[turn])
    print(statistics.median(turn.seconds))


def curve(shared: list[str], lock: str, variant: str, seed: int) -> Curve:
    """Empty if the run failed, so that the others are still reported."""
    with tempfile.TemporaryDirectory() as run_dir:
        own = as_flags(VARIANTS[variant] | {"seed": seed, "run_dir": run_dir})
        command = [sys.executable, __file__, "--one", lock, *shared, *own]
        env = os.environ | {"XLA_CLIENT_MEM_FRACTION": str(0.8 / AT_ONCE)}
        try:
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=1800, check=True)
        except subprocess.SubprocessError:
            return {}
        lines = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    # Each source has a line too.
    losses = {line["step"]: line["loss"] for line in lines if line.get("name") == "valid" and line["step"]}
    last = [line for line in lines if line["kind"] == "train"][-1]
    seconds = last["step"] * float(done.stdout.split()[-1])
    print_row(f"`{variant}`", *(f"{x:.4f}" for x in losses.values()), last["skipped_steps"], f"{seconds:.1f}", seed)
    return losses


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare(curves: dict[tuple[str, int], Curve]) -> None:
    """Each variant with the first, seed by seed."""
    ends: dict[str, list[float | None]] = {variant: [] for variant, _ in curves}
    for (variant, _), losses in curves.items():
        ends[variant].append(losses[max(losses)] if losses else None)
    first, of_first = next(iter(ends.items()))
    print(f"The last loss with each seed, and the mean difference from `{first}` with its standard error:")
    for variant, own in ends.items():
        gaps = [x / base - 1 for x, base in zip(own, of_first, strict=True) if x and base and variant != first]
        mean = f"{statistics.mean(gaps):+.2%}" if gaps else ""
        error = f"{statistics.stdev(gaps) / math.sqrt(len(gaps)):.2%}" if gaps[1:] else ""
        print_row(f"`{variant}`", ", ".join(f"{loss:.4f}" if loss else "failed" for loss in own), mean, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("variants", nargs="*", help=f"all by default: {', '.join(VARIANTS)}")
    parser.add_argument("--seeds", type=int, default=1, help="how many; one cannot tell differences of 1%% apart")
    parser.add_argument("--config.seed", dest="first_seed", type=int, default=0, help="the first of them")
    arguments, overrides = parser.parse_known_args()
    variants, shared = arguments.variants or [*VARIANTS], [*common_flags(), *overrides]
    if unknown := {*variants} - {*VARIANTS}:
        parser.error(f"there is no variant {', '.join(unknown)}")
    if arguments.seeds < 1:
        parser.error("--seeds counts the seeds, and must be at least 1; --config.seed names the first")
    subprocess.run([sys.executable, "-m", "jaxllama.prepare", *shared], stdout=sys.stderr, check=True)
    print("The validation loss at each evaluation, the skipped updates, the seconds of training and the seed:")
    runs = [(variant, arguments.first_seed + more) for more in range(arguments.seeds) for variant in variants]
    with ThreadPoolExecutor(AT_ONCE) as pool, tempfile.NamedTemporaryFile() as lock:
        curves = dict(zip(runs, pool.map(lambda run: curve(shared, lock.name, *run), runs), strict=True))
    compare(curves)
    sys.exit(0 if all(curves.values()) else "some runs failed")


if __name__ == "__main__":
    train_in_turn(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
