"""Sharded safetensors files."""

import os
from collections.abc import Iterable

import numpy as np
from safetensors.numpy import save_file

from jaxllama.common import paths

SHARD_BYTES = 2**30


def write(folder: str, stem: str, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Holds one shard in memory at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def write_held() -> None:
        save_file(held, f"{folder}/{len(shards)}", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        # PEFT reads an adapter from one file.
        if held and stem == "model" and sum(array.nbytes for array in held.values()) + tensor.nbytes > SHARD_BYTES:
            write_held()
        held[name] = tensor
        total += tensor.nbytes
    write_held()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors"
        os.rename(f"{folder}/{index}", f"{folder}/{file}")
        os.chmod(f"{folder}/{file}", os.stat(folder).st_mode & 0o666)  # safetensors ignores the umask
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index_json = {"metadata": {"total_size": total}, "weight_map": weight_map}
        paths.write_json(f"{folder}/{stem}.safetensors.index.json", index_json)
