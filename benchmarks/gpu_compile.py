"""Compiles presets for H100 clusters as `plan --compile` does, with no GPU, and prints their memory and traffic.

    python benchmarks/gpu_compile.py [--jobs=N] ['PRESET TARGET [KEY=VALUE ...]' ...]

It needs jax[cuda13], and Python 3.12 for the fused kernels.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from collectives import collectives
from speed import run_json

CASES = [
    *("1b h100-8", "1b h100-128", "7b h100-8", "7b h100-24", "7b h100-64", "7b h100-512"),
    *("13b h100-8", "13b h100-256", "65b h100-32", "65b h100-256", "llama3_8b h100-8", "llama3_8b h100-256"),
]
HEADER = (
    "| Preset | GPUs | Changes | data x fsdp | ZeRO | Rows | Remat | Estimate, GiB | Compiler, GiB "
    "| Sent, GB | Beside compute | Over NVLink, s | Over 400 Gb/s, s |\n" + "|---" * 13 + "|"
)


def measure(preset: str, target: str, *keys: str) -> dict[str, Any]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jaxllama.config import loading
    from jaxllama.parallel.targets import Target
    from jaxllama.startup import fitting
    from jaxllama.training.planning import footprint, step_time

    config = loading.load(preset, [f"--config.{key}" for key in keys])
    engine, needed = fitting.confirm(*fitting.to_compile_for(config, Target.parse(target)))
    plan, program = engine.plan, engine.compile(fitting.blank_row(config)).as_text()
    found = collectives(program)
    sent = sum(one.sent for one in found)
    in_fp8 = [line for line in program.splitlines() if "cublas$lt$matmul$f8" in line]
    # XLA marks the host's arrays with S(5), and gives a slice a config if a plain copy can fetch or store it.
    transfers = [part for part in program.split("\n\n") if re.match(r".*\n.*S\(5\).*parameter\(0\)", part)]
    transfers = [part for part in transfers if re.search(r"ROOT .* dynamic-(update-)?slice\(", part)]
    return plan.settings() | {
        "estimate_gib": footprint.total(plan) / 2**30,
        "ceiling_gib": footprint.ceiling(plan) / 2**30,
        "compiler_gib": needed / 2**30,
        "fp8_matmuls": len(in_fp8),
        "fp8_sums": sum("= (f32[" in line and '"beta":1' in line for line in in_fp8),
        "transfers_are_copies": ["dynamic_slice_config" in part for part in transfers],
        "sent": sent,
        "sent_by_estimate": sum(exchange.sent for exchange in step_time.exchanges(plan)),
        "sent_in_passes": {kind: sum(x.sent for x in found if x.in_loop and x.kind == kind) for kind, *_ in found},
        "overlapped": sum(one.sent for one in found if one.is_overlapped) / (sent or 1),
    }


def table_row(case: str) -> str:
    preset, target, *keys = case.split()
    try:
        found = run_json(__file__, "--one", case, timeout=3600)
    except subprocess.CalledProcessError as error:
        return f"| {case} | failed with status {error.returncode} |"
    cells = [
        *(f"`{preset}`", target.partition("-")[2], ", ".join(f"`{key}`" for key in keys)),
        f"{found['mesh.data']} x {found['mesh.fsdp']}",
        *(found["mesh.zero_stage"], found["train.microbatch_size"], f"`{found['model.remat']}`"),
        *(f"{found['estimate_gib']:.1f}", f"{found['compiler_gib']:.1f}"),
        *(f"{found['sent'] / 1e9:,.0f}", f"{found['overlapped']:.0%}"),
        *(f"{found['sent'] / speed:.2f}" for speed in (450e9, 50e9)),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--jobs", type=int, default=1, help="how many to compile at once")
    parser.add_argument("--one", action="store_true", help="compile one case in this process, and print JSON")
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(*arguments.cases[0].split())))
        sys.exit()
    print(HEADER)
    with ThreadPoolExecutor(arguments.jobs) as pool:  # a process each, since the compiler can crash
        for row in pool.map(table_row, arguments.cases):
            print(row, flush=True)


if __name__ == "__main__":
    main()
