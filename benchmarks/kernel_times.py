"""Shows where a GPU spends a step, by kind of kernel.

python benchmarks/kernel_times.py 7b-lora [--config.KEY=VALUE ...]
"""

import collections
import itertools
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from our_racer import compiled, ends
from speed import flags

STEPS = 8
KINDS = {"attention": "cudnn|sdpa|flash", "matmul": "gemm|nvjet|cutlass|cublas", "copies": "(?i)memcpy|memset"}


def report(steps: Iterator[float]) -> None:
    list(itertools.islice(steps, STEPS))  # until the clock has settled
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            first, *_, last = itertools.islice(steps, STEPS + 1)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    times: dict[str, float] = collections.defaultdict(float)
    for event in (event for line in lines for event in line.events):
        kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
        times[next(kinds, re.sub(r"_+\d+$|_mosaic_gpu_kernel.*", "", event.name)[:60])] += event.duration_ns
    for kind, time in sorted(times.items(), key=lambda item: -item[1])[:12]:
        print(f"{time / sum(times.values()):6.1%}  {kind}")
    print(f"of the time in kernels; a step took {1000 * (last - first) / STEPS:.1f} ms")


if __name__ == "__main__":
    report(ends(*compiled([*flags(sys.argv[1]), *sys.argv[2:]])))
