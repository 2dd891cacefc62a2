"""Trains `13b` on one GPU with its state offloaded, saves it, and resumes it in a new process.

    python benchmarks/offloaded_run.py [--config.KEY=VALUE ...]

Each launch takes one step on random tokens. It needs 128 GiB of host memory, and disk for one checkpoint of 49 GiB.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

from speed import OFFLOADED, as_flags

import jaxllama
from jaxllama.commands.train import train
from jaxllama.config import loading

SETTINGS = OFFLOADED | {
    **{"optimizer.name": "adamw8bit", "optimizer.state_dtype": "bfloat16", "train.batch_size": 192},
    **{"data.train": "synthetic", "data.tokenizer": "bytes", "data.add_bos": False},
    **{"eval.batches": 0, "stop.every_steps": 1, "log.every_steps": 1},
}


def peak() -> str:
    return f"the host's peak so far is {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB"


class Report(jaxllama.Callback):
    def __init__(self) -> None:
        self.launched = self.started = time.monotonic()

    def on_start(self, view: Any) -> None:
        self.started = time.monotonic()
        print(f"at step {view.step} after {self.started - self.launched:.0f} s; {peak()}")

    def on_result(self, view: Any, result: Any) -> None:
        speed = result.batch_size * result.seq_len / (seconds := time.monotonic() - self.started)
        print(
            f"step {result.step}: {seconds:.1f} s, {speed:,.0f} tokens/s, loss {result.loss:.4f}; {peak()}", flush=True
        )
        if result.step > 1:
            os._exit(0)  # before a second save


def launch(*flags: str) -> None:
    with mock.patch("jaxllama.checkpoint.storage.check_room"):  # which would ask for the room of that save
        train(loading.load("13b", flags), callbacks=[Report()])
    print(f"saved; {peak()}")


def main() -> None:
    with tempfile.TemporaryDirectory() as run_dir:
        command = [sys.executable, __file__, "--launch", *as_flags(SETTINGS | {"run_dir": run_dir}), *sys.argv[1:]]
        for _ in range(2):
            subprocess.run(command, check=True, timeout=900)


if __name__ == "__main__":
    launch(*sys.argv[2:]) if sys.argv[1:2] == ["--launch"] else main()
