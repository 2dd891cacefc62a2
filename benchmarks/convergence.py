"""Trains `125m` on real text in several ways, side by side on one GPU, and compares their validation losses.

    python benchmarks/convergence.py bf16 fp16 adamw8bit

The text is the Python source of the installed torch, transformers and scipy packages.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from real_run import sources_of
from speed import flags

VARIANTS = {
    "bf16": {},
    "fp16": {"train.dtype": "float16"},
    "adamw8bit": {"optimizer.name": "adamw8bit"},
    "muon": {"optimizer.name": "muon"},
    "bf16-seed1": {"seed": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", choices=VARIANTS, help="the first is the reference")
    arguments, overrides = parser.parse_known_args()
    common = {
        "data.train": ", ".join(map(sources_of, ("torch", "transformers", "scipy"))),
        "data.tokenizer": "train:32000",
        "data.split": "96,4,0",
        "data.skip_bad_records": True,
        "train.steps": 1000,
        "train.batch_size": 16,
        "optimizer.warmup": 200,
        "eval.every_steps": 250,
        "eval.batches": 60,
        "log.every_steps": 100,
    }

    def command(name: str, settings: dict[str, object]) -> list[str]:
        own = [f"--config.{key}={value}" for key, value in (common | settings).items()]
        return [sys.executable, "-m", f"jaxllama.{name}", *flags("125m"), *own, *overrides]

    subprocess.run(command("prepare", {}), check=True)
    env = os.environ | {"XLA_CLIENT_MEM_FRACTION": str(0.9 / len(arguments.variants))}
    with tempfile.TemporaryDirectory() as folder:
        runs = {v: command("train", {**VARIANTS[v], "run_dir": f"{folder}/{v}"}) for v in arguments.variants}
        statuses = {name: process.wait() for name, process in [(v, subprocess.Popen(runs[v], env=env)) for v in runs]}
        reference = None
        for name in (name for name, status in statuses.items() if status == 0):
            lines = [json.loads(line) for line in Path(folder, name, "metrics.jsonl").read_text().splitlines()]
            losses = [round(line["loss"], 4) for line in lines if line["kind"] == "eval"]
            skipped = [line["skipped_steps"] for line in lines if line["kind"] == "train"][-1]
            reference = reference or losses[-1]
            print(f"{name}: validation losses {losses}, {losses[-1] / reference - 1:+.2%}, {skipped} steps skipped")
    sys.exit(max(map(abs, statuses.values())))


if __name__ == "__main__":
    main()
