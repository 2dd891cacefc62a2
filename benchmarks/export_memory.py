"""Measures the peak memory of exporting a model, and of loading that export. `1b` needs 8 GB, and 10 of disk.

python benchmarks/export_memory.py [PRESET [--config.KEY=VALUE ...]]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_run(run_dir: str, preset: str = "1b", *overrides: str) -> None:
    """Just what export reads: random weights and a tokenizer."""
    import jax
    import numpy as np

    from jaxllama.checkpoint.folders import StepFolders
    from jaxllama.checkpoint.writer import Writer
    from jaxllama.config import loading, schema
    from jaxllama.data.tokenizers import loading as tokenizers
    from jaxllama.model.blueprint import Blueprint
    from jaxllama.model.llama import Execution

    config, rng = loading.load(preset, overrides), np.random.default_rng(0)
    specs = Blueprint(config.model, Execution()).specs
    weights = {name: jax.device_put(rng.random(spec.shape, np.float32) / 50) for name, spec in specs.items()}
    writer = Writer(StepFolders(run_dir), config.checkpoint, on_saved=lambda step: None)
    writer.save(1, {"weights": weights}, {"config": schema.to_dict(config)})
    writer.wait()
    tokenizers.save(tokenizers.load("bytes"), f"{run_dir}/tokenizer")


def measured(*arguments: str) -> str:
    started, process = time.monotonic(), subprocess.Popen([sys.executable, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.monotonic() - started:.0f} s"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "--write", f"{folder}/run", *sys.argv[1:]], check=True)
        flags = [f"--checkpoint={folder}/run", f"--out={folder}/out", "--skip_logits"]
        print("export:", measured("-m", "jaxllama.export", *flags))
        print("import:", measured("-c", "import jaxllama, sys; jaxllama.load_model(sys.argv[1])", f"{folder}/out"))
        sizes = [path.stat().st_size / 1e9 for path in Path(folder).glob("out/*.safetensors")]
        print(f"{sum(sizes):.2f} GB of weights, and the largest shard has {max(sizes):.2f}")


if __name__ == "__main__":
    write_run(*sys.argv[2:]) if sys.argv[1:2] == ["--write"] else main()
