"""Reads parts of a checkpoint's arrays, on the host.

Orbax loads whole arrays, and one stacked weight of a large model is tens of GB. So this opens Orbax's files with
TensorStore, which is what wrote them.
"""

import itertools
import math
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorstore

from jaxllama.checkpoint.faults import unreadable
from jaxllama.checkpoint.fingerprint import checksum
from jaxllama.checkpoint.folders import Damaged
from jaxllama.common import paths

_SLICE_ELEMENTS = 2**23


def _files(path: str, group: str) -> dict[str, Any]:
    folder = f"{path}/{group}/"
    base = urllib.parse.quote(folder, safe=":/") if paths.is_remote(path) else {"driver": "file", "path": folder}
    return {"driver": "ocdbt", "base": base}


def missing(path: str, groups: Mapping[str, Iterable[str]]) -> list[str]:
    """The arrays that a checkpoint's index does not have."""
    absent = []
    for group, names in groups.items():
        # One listing, because a lookup for each array would ask the storage for the manifest again and again.
        keys = set(tensorstore.KvStore.open(_files(path, group)).result().list().result())
        absent += [f"{group}/{name}" for name in names if f"{name}/zarr.json".encode() not in keys]
    return absent


class StoredArray:
    def __init__(self, path: str, group: str, name: str, recorded: dict[str, Any]) -> None:
        self._spec = {"driver": "zarr3", "kvstore": {**_files(path, group), "path": name}}
        self._path, self._label, self._recorded = path, f"the {group} array {name}", recorded

    def read(self, index: Any) -> np.ndarray:
        try:
            return tensorstore.open(self._spec, read=True).result()[index].read().result()
        except (ValueError, IndexError) as error:
            raise Damaged(f"{self._label} {unreadable(self._path, error)}") from error

    def verify(self) -> None:
        shape = self._recorded["shape"]
        axis = int(len(shape) > 3)  # a layer of experts can be several GB
        stride, total = max(1, _SLICE_ELEMENTS // math.prod(shape[axis + 1 :])), 0
        for *outer, first in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], stride)):
            index = (*(slice(place, place + 1) for place in outer), slice(first, min(first + stride, shape[axis])))
            total += int(checksum(self.read(index), *outer, first))
        if total % 2**32 != self._recorded["checksum"]:
            raise Damaged(f"{self._label} does not match its checksum")
