"""The host's memory that GPUs copy to and from.

XLA takes it in regions whose sizes are powers of two and never fall, and it gives none back. So arrays of 50 GiB that
come one by one can take 120. Asking for the regions first keeps it near to what is needed.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxllama.parallel.offload import HOST

_SMALLEST = 2**28  # less is left to XLA, which also wants a little for itself


def _power_of_two(count: float) -> int:
    return 2 ** math.ceil(math.log2(max(count, _SMALLEST)))


def regions(total: int, largest: int) -> list[int]:
    """For arrays of so many bytes in all. An array lies in one region, so a second one must make up for a gap."""
    whole = _power_of_two(total + _SMALLEST)
    rest = _power_of_two(total + _SMALLEST + largest - whole // 2)
    return [rest, whole // 2] if rest < whole // 2 else [whole]


def reserve(sizes: Sequence[int], devices: Sequence[jax.Device]) -> None:
    """A request for just over half of a region opens it. It stays open when the arrays are gone."""
    gpus = [device for device in devices if device.platform == "gpu" and device.process_index == jax.process_index()]
    places = [jax.sharding.SingleDeviceSharding(gpu, memory_kind=HOST) for gpu in gpus]
    held = [jax.device_put(np.zeros((size // 2**21 + 1, 2**20), np.uint8), place) for size in sizes for place in places]
    for array in jax.block_until_ready(held):
        array.delete()
