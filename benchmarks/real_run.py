"""Runs `train` on real text, with logging, evaluation and checkpoints on, then relaunches it.

    python benchmarks/real_run.py [--config.KEY=VALUE ...]

Prints its speed beside `benchmark`'s, how long each save held up training, and the time from relaunch to a step.
The text is the Python source of the installed transformers package.
"""

import importlib.util
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import as_flags, flags, run_json

STEPS, SAVE_EVERY = 360, 120


def sources_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return f'"{Path(spec.origin).parent}/**/*.py"'


def launch(arguments: list[str], until: str | None = None) -> str:
    """The log. With `until`, the run is killed at the first line that starts so."""
    lines = []
    command = [sys.executable, "-m", "jaxllama.train", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        started = time.monotonic()
        for line in process.stdout or ():
            print(f"{time.monotonic() - started:6.1f} s  {line}", end="", file=sys.stderr, flush=True)
            lines.append(line)
            if until and line.startswith(until):
                process.kill()
                return "".join(lines)
    assert process.returncode == 0 and not until, "the run failed"
    return "".join(lines)


def main() -> None:
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {
            "run_dir": run_dir,
            "data.train": sources_of("transformers"),
            "data.tokenizer": "train:32000",
            "data.split": "98,2,0",
            "train.steps": 2 * STEPS,
            "stop.every_steps": STEPS,
            "optimizer.warmup": 100,
            "log.every_steps": 20,
            "eval.every_steps": STEPS,
            "checkpoint.every_steps": SAVE_EVERY,
            "checkpoint.keep": 1,
        }
        arguments = [*flags("1b"), *as_flags(settings), *sys.argv[1:]]
        log = launch(arguments)
        lines = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
        started = time.monotonic()
        launch([*arguments, "--config.log.every_steps=1"], until="step ")
        relaunch_seconds = time.monotonic() - started
    # The harmonic mean over equal stretches is tokens over time. The first stretch holds one-time costs.
    speeds = [line["tokens_per_second"] for line in lines if line["kind"] == "train"][1:]
    steady = statistics.harmonic_mean(speeds)
    alone = run_json("-m", "jaxllama.benchmark", *arguments, "--json", "--skip_phases")["tokens_per_second"]
    result = {
        "train_tokens_per_second": round(steady),
        "benchmark_tokens_per_second": round(alone),
        "ratio": round(steady / alone, 4),
        "median_ratio": round(statistics.median(speeds) / alone, 4),
        "validation_losses": [round(line["loss"], 3) for line in lines if line["kind"] == "eval"],
        "save_blocked_seconds": [float(seconds) for seconds in re.findall(r"training waited ([\d.]+) s", log)],
        "relaunch_seconds": round(relaunch_seconds, 1),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
