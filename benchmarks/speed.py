"""Times `jaxllama benchmark` against the PyTorch baseline, one after the other on one GPU.

python benchmarks/speed.py 1b 7b-8l
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# The baseline's shape: our preset and overrides for it, rows, length.
WORK = {
    "125m": (["--config=125m"], 32, 1024),
    "1b": (["--config=1b"], 8, 2048),
    "7b-8l": (["--config=7b", "--config.model.num_layers=8", "--config.model.remat=none"], 8, 2048),
    "7b": (["--config=7b_lora"], 4, 1024),
    "llama3-1b": (["--config=llama3_1b", "--config.model.tie_embeddings=False"], 8, 2048),
}


def flags(shape: str) -> list[str]:
    preset, rows, length = WORK[shape]
    batch = [f"--config.train.batch_size={rows}", "--config.train.microbatch_size=0"]
    return [*preset, *batch, f"--config.data.seq_len={length}"]


def run_json(*arguments: str) -> dict[str, Any]:
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True, timeout=900)
    print(done.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=WORK)
    table = [
        "| Shape | jaxllama tokens/s | PyTorch tokens/s | Ratio | MFU | jaxllama GiB | PyTorch GiB |",
        "|---" * 7 + "|",
    ]
    for shape in parser.parse_args().shapes:
        _, rows, length = WORK[shape]
        ours = run_json("-m", "jaxllama.benchmark", *flags(shape), "--json", "--skip_phases")
        baseline = str(Path(__file__).with_name("torch_baseline.py"))
        for mode in ("lora", "lora-tuned") if shape == "7b" else ("tuned",):
            theirs = run_json(baseline, f"--shape={shape}", f"--mode={mode}", f"--batch={rows}", f"--seq={length}")
            speed, their_speed = ours["tokens_per_second"], theirs["tokens_per_s"]
            table.append(
                f"| `{shape}`, {rows} x {length}, against `{mode}` | {speed:,.0f} | {their_speed:,} | "
                f"{speed / their_speed:.3f} | {ours['mfu'] or 0:.1%} | {ours['peak_gib']:.1f} | {theirs['peak_gib']} |"
            )
    print("\n".join(table))


if __name__ == "__main__":
    main()
