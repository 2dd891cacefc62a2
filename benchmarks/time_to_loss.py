"""Races the Muon recipe against AdamW to the same held-out loss on one 80 GB GPU, and takes the recipe apart.

    python benchmarks/time_to_loss.py [PATTERN ...]

It prints a line for each run whose name matches a pattern; all of them take about 20 minutes. docs/muon.md has the
method and the results.
"""

import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import recipe_runs
from recipe_runs import Run
from speed import as_flags

STEPS = 300
SLOTS, SHARES = 4, {1: 0.22, 2: 0.47}  # of the card's memory, for a run that takes so many slots


def adamw(rate: float, steps: int = 1000, preset: str = "125m", **changes: Any) -> Run:
    schedule = {"learning_rate": rate, "min_learning_rate": rate / 10, "warmup": steps // 5}
    return Run(preset, steps, changes={f"optimizer.{key}": x for key, x in schedule.items()} | dotted(changes))


def muon(steps: int = STEPS, preset: str = "125m", **changes: Any) -> Run:
    return Run(preset, steps, has_recipe=True, changes=dotted(changes))


def adamw_with_recipe(rate: float) -> Run:
    """All but Muon itself and its short warm-up."""
    return muon(
        1000, optimizer__name="adamw", optimizer__learning_rate=rate, optimizer__warmup=200, optimizer__beta1=0.9
    )


def dotted(changes: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("__", "."): value for key, value in changes.items()}


NARROW = {"model.hidden_size": 384, "model.num_heads": 6, "model.mlp_size": 1024}
NARROW_RATES = (0.00285, 0.0057, 0.008, 0.0114, 0.023, 0.046)
COSINE = {"optimizer__schedule": "cosine", "optimizer__cooldown": 0, "optimizer__min_learning_rate": 4e-4}
CONSTANT = {"optimizer__schedule": "constant", "optimizer__cooldown": 0, "checkpoint__keep": 0}
# Long runs alternate with short ones, so that the GPU has work while those compile.
RUNS = {
    "muon": muon(eval__every_steps=25),
    "adamw 0.0012": adamw(1.2e-3, eval__every_steps=100),
    "adamw 0.0008": adamw(8e-4),
    "adamw 0.0018": adamw(1.8e-3),
    "muon, seed 1": muon(seed=1),
    "muon without QK-norm": muon(model__qk_norm=False),
    "muon without initial values": muon(model__zero_outputs=False, model__embedding_std=0.0),
    "muon without group rates": muon(optimizer__group_rates="", optimizer__group_decays=""),
    "muon without schedule": muon(**COSINE, optimizer__warmup=STEPS // 5),
    "muon alone": adamw(2.4e-3, STEPS, optimizer__name="muon"),
    "adamw with QK-norm": adamw(1.8e-3, model__qk_norm=True),
    **{f"muon, rate x {x}": replace(muon(), rate_factor=x) for x in (0.5, 2)},
    "adamw with the recipe": adamw_with_recipe(1.8e-3),
    **{f"narrow {x}": replace(muon(optimizer__learning_rate=x), shape=NARROW) for x in NARROW_RATES},
    "muon, constant rate": replace(muon(**CONSTANT), averaged=tuple(range(STEPS - 40, STEPS + 1, 10))),
    "adamw 0.0012, seed 1": adamw(1.2e-3, seed=1),
    "muon, poisoned": replace(muon(), poisoned=200),
    "muon, poisoned, not skipping": replace(muon(train__spike_sigmas=0), poisoned=200),
    "muon in fp8": muon(train__fp8=True),
    "1b adamw 0.0006": adamw(6e-4, 400, "1b"),
    "1b muon": muon(140, "1b"),
    "1b muon 0.0028": muon(140, "1b", optimizer__learning_rate=2.8e-3),
    "1b adamw 0.0003": adamw(3e-4, 400, "1b"),
}
_free, _taking = threading.Semaphore(SLOTS), threading.Lock()


def measure(name: str, folder: Path) -> dict[str, Any]:
    """Empty if the run failed, so that the others are still reported."""
    run = RUNS[name]
    slots = 1 + (run.preset == "1b")
    with _taking:
        for _ in range(slots):
            _free.acquire()
    try:
        with tempfile.TemporaryDirectory() as run_dir:
            command = [sys.executable, recipe_runs.__file__, json.dumps(astuple(run)), str(folder), run_dir]
            env = os.environ | {"XLA_CLIENT_MEM_FRACTION": str(SHARES[slots])}
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=1800)
    finally:
        _free.release(slots)
    result = {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
    print(f"{name}: {json.dumps(result)}", flush=True)
    return result


def prepare(folder: Path) -> None:
    recipe_runs.write_text(folder)
    command = [sys.executable, "-m", "jaxllama.prepare", "--config=125m", *as_flags(recipe_runs.data_settings(folder))]
    subprocess.run(command, stdout=sys.stderr, check=True)


def main() -> None:
    names = [name for name in RUNS if any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[1:] or ["*"])]
    if not names:
        sys.exit(f"no run matches; they are {'; '.join(RUNS)}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(SLOTS) as pool:
        prepare(Path(folder))
        sys.exit(0 if all(list(pool.map(lambda name: measure(name, Path(folder)), names))) else "some runs failed")


if __name__ == "__main__":
    main()
