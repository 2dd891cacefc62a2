"""Reads a checkpoint's weights a slice at a time, on the host.

Orbax loads whole arrays, and one stacked weight of a large model is tens of GB. So this opens Orbax's files with
TensorStore, which is what wrote them.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore

from jaxllama.checkpoint.arrays import first_cause
from jaxllama.checkpoint.fingerprint import checksum
from jaxllama.checkpoint.folders import Damaged
from jaxllama.common import paths

_SLICE_ELEMENTS = 2**23


def read_slices(path: str, name: str, recorded: dict[str, Any]) -> Iterator[np.ndarray]:
    """Consecutive slices along axis 0. After the last, raises `Damaged` unless they add up to the checksum."""
    base = f"{path}/weights/" if paths.is_remote(path) else {"driver": "file", "path": f"{path}/weights/"}
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
    length, *rest = recorded["shape"]
    stride, total = max(1, _SLICE_ELEMENTS // math.prod(rest)), 0
    try:
        stored = tensorstore.open(spec, read=True).result()
        for first in range(0, length, stride):
            values = stored[first : min(first + stride, length)].read().result()
            total += int(checksum(values, first))
            yield values
    except (ValueError, IndexError) as error:
        raise Damaged(f"the weights array {name} cannot be read ({first_cause(error)})") from error
    if total % 2**32 != recorded["checksum"]:
        raise Damaged(f"the weights array {name} does not match its checksum")
