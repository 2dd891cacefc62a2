"""Trains, saves and resumes as several real NCCL ranks that share one GPU, and compares each layout with one rank.

    python benchmarks/ranks.py [CASE ...]

NCCL refuses two ranks on one card unless they claim different hosts, so these talk through loopback sockets.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    ranks: int
    layout: str
    recipe: str = ""  # keys that the single rank gets too


EVERY_KERNEL = "model.qk_norm=True model.vocab_size=384"
CASES = {
    "fsdp": Case(2, "mesh.fsdp=2"),
    "tensor": Case(2, "mesh.tensor=2"),
    "data-fsdp": Case(4, "mesh.data=2 mesh.zero_stage=2"),
    "zero-1": Case(2, "mesh.zero_stage=1"),
    "pipeline": Case(2, "mesh.pipeline=2"),
    "context": Case(2, "mesh.context=2", EVERY_KERNEL),
    "context-masked": Case(4, "mesh.context=4 model.remat=full", "data.mask_documents=True"),
    "muon": Case(
        2, "model.remat=auto train.microbatch_size=-1 mesh.zero_stage=-1", f"optimizer.name=muon {EVERY_KERNEL}"
    ),
    "adamw8bit": Case(2, "model.remat=full", "optimizer.name=adamw8bit data.mask_documents=True"),
}
STEPS = 4
# Heads of 128 take cuDNN's attention, and with masked documents `flash`.
BASE = f"""model.num_layers=2 model.hidden_size=512 model.num_heads=4 model.num_kv_heads=2 model.mlp_size=1024
data.seq_len=256 data.tokenizer=bytes train.dtype=bfloat16 train.steps={STEPS} train.batch_size=16
train.microbatch_size=2 optimizer.warmup=1 optimizer.learning_rate=1e-3 log.every_steps=1 eval.every_steps=0
eval.batches=1 eval.prompts=[]""".split()


class Outcome(NamedTuple):
    kernels: str
    resumed: bool
    loss_gap: float  # the largest relative one, over the steps and the evaluation after them
    norm_gap: float


def command(name: str, folder: Path, keys: list[str]) -> list[str]:
    data = [f"data.train={sysconfig.get_path('stdlib')}/a*.py", f"data.cache_dir={folder}/cache"]
    return [sys.executable, "-m", f"jaxllama.{name}", "--config=tiny", *(f"--config.{x}" for x in BASE + data + keys)]


def launch(run: Path, ranks: int, keys: list[str], timeout: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        group = [f"distributed.coordinator=127.0.0.1:{server.getsockname()[1]}", f"distributed.num_processes={ranks}"]
    shared = {"XLA_CLIENT_MEM_FRACTION": "0.025", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    ignored = ("JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    environment = {name: value for name, value in os.environ.items() if name not in ignored} | shared
    log, running = run.with_suffix(".log"), []
    with log.open("a") as output:
        for rank in range(ranks):
            joining = [*group, f"distributed.process_id={rank}"] if ranks > 1 else []
            arguments = command("train", run.parent, [f"run_dir={run}", *keys, *joining])
            own = environment | {"NCCL_HOSTID": f"{run.name}-{rank}"}
            running.append(subprocess.Popen(arguments, env=own, stdout=output, stderr=output))
    try:
        if any(process.wait(timeout) for process in running):
            raise RuntimeError(f"{run.name} failed:\n{log.read_text()[-2000:]}")
    finally:
        for process in running:
            process.kill()


def train(run: Path, ranks: int, keys: list[str], timeout: float) -> list[dict]:
    """Several ranks stop half way, and are started again. One rank runs unbroken."""
    for stop in ([f"stop.every_steps={STEPS // 2}"], []) if ranks > 1 else ([],):
        launch(run, ranks, keys + stop, timeout)
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def compare(names: list[str], folder: Path, timeout: float = 400) -> dict[str, Outcome | Exception]:
    """Runs all cases at once, since most of the time goes to starting and compiling."""
    subprocess.run(command("prepare", folder, []), check=True, capture_output=True)

    def outcome(name: str) -> Outcome:
        case = CASES[name]
        lines = train(folder / name, case.ranks, f"{case.layout} {case.recipe}".split(), timeout)
        pairs = list(zip(lines, twins[case.recipe].result(), strict=True))
        gaps = [max(abs(a[key] / b[key] - 1) for a, b in pairs if key in b) for key in ("loss", "grad_norm")]
        log = (folder / f"{name}.log").read_text()
        return Outcome(re.findall(r"attention .*", log)[0], "resuming from" in log, *gaps)

    with ThreadPoolExecutor(2 * len(names)) as pool:
        recipes = enumerate({CASES[name].recipe for name in names})
        twins = {keys: pool.submit(train, folder / f"one-{index}", 1, keys.split(), timeout) for index, keys in recipes}
        outcomes = {name: pool.submit(outcome, name) for name in names}
    return {name: future.exception() or future.result() for name, future in outcomes.items()}  # type: ignore[misc]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"all by default: {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as folder:
        for name, outcome in compare(parser.parse_args().cases, Path(folder)).items():
            print(f"{name}: {outcome}")


if __name__ == "__main__":
    main()
