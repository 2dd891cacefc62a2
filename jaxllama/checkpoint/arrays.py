"""Writes and reads one checkpoint's arrays with Orbax, and checks what it reads."""

import functools
import gc
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxllama.checkpoint import fingerprint
from jaxllama.checkpoint.faults import unreadable
from jaxllama.checkpoint.folders import Damaged
from jaxllama.checkpoint.slices import StoredArray
from jaxllama.common.errors import require
from jaxllama.parallel import offload, processes
from jaxllama.parallel.layout import shard_bytes

Groups = Mapping[str, Mapping[str, Any]]  # arrays by group and name

# Small enough to write in parallel and to read a layer at a time.
_CHUNK_BYTES = 32 * 2**20
# Orbax gives a write up after 20 minutes, too few for a large model on slow storage. The watchdog ends one that hangs.
_WRITE_SECONDS = 24 * 3600


def _chunking(key: Any, array: jax.Array) -> Any:
    stacked = tuple(range(array.ndim - 2))  # layers, and experts
    return ocp.options.ArrayOptions.Saving.StorageOptions(chunk_byte_size=_CHUNK_BYTES, shard_axes=stacked)


def staged_shape(array: Any) -> tuple[int, ...]:
    """About what one device sends to its host in a save. Devices that hold the same shard send it once between them."""
    shard = array.sharding.shard_shape(array.shape)
    copies = math.prod(shard) * array.sharding.num_devices // array.size
    return (*(math.ceil(length / copies) for length in shard[:1]), *shard[1:])


def _has_offloaded(arrays: Any) -> bool:
    return any(map(offload.is_on_host, jax.tree.leaves(arrays)))


def is_written_in_place(groups: Groups) -> bool:
    """If even weights are offloaded, the host has no room for a copy. So they must not change until the save ends."""
    return _has_offloaded([arrays for group, arrays in groups.items() if group != "optimizer"])


def reserve_host_memory(abstract: Groups) -> None:
    """Pinning memory takes a second per GB, and XLA keeps what it has pinned. So do it before a save is waiting."""
    if jax.default_backend() == "gpu" and not _has_offloaded(abstract):  # or it was pinned with those
        shards = [
            (np.zeros(staged_shape(array), array.dtype), device)
            for array in jax.tree.leaves(abstract)
            for device in array.sharding.addressable_devices
        ]
        on_host = functools.partial(jax.sharding.SingleDeviceSharding, memory_kind="pinned_host")
        jax.block_until_ready([jax.device_put(zeros, on_host(device)) for zeros, device in shards])


def start_writing(path: str, groups: Groups, metadata: dict[str, Any]) -> Any:
    """Returns once the arrays are off the devices. The response's `result()` waits for the rest."""
    context = ocp.Context()
    context.array.saving.use_compression = False  # weights shrink by under a tenth, at the price of many cores
    # Orbax means this to be the default, but its v1 API drops it, and the copy then takes twenty times as long.
    context.array.saving.enable_pinned_host_transfer = jax.default_backend() == "gpu"
    context.array.saving.scoped_storage_options_creator = _chunking
    context.asynchronous.timeout_secs = _WRITE_SECONDS
    if is_written_in_place(groups):
        context.memory.write_concurrent_bytes = max(_CHUNK_BYTES, *map(shard_bytes, jax.tree.leaves(groups))) + 1
    else:
        groups = jax.tree.map(offload.snapshot, dict(groups))
    with context:
        return ocp.save_checkpointables_async(path, dict(groups), custom_metadata=metadata)


def _load(path: str, abstract: Groups, recorded: Groups) -> Groups:
    def alone(group: str, name: str, wanted: Any) -> jax.Array:
        stored = StoredArray(path, group, name, recorded[group][name])
        return jax.make_array_from_callback(wanted.shape, wanted.sharding, stored.read).block_until_ready()

    if _has_offloaded(abstract):  # Orbax would read all at once, and so hold them twice
        return {group: {name: alone(group, name, x) for name, x in own.items()} for group, own in abstract.items()}
    # Orbax would make the others wait for a process that has failed, so each reads alone and then they compare.
    context = ocp.Context()
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.primary_host = None
    with context:
        return ocp.load_checkpointables(path, dict(abstract))


def read(path: str, abstract: Groups, recorded: Groups) -> Groups:
    """Loads onto the shardings of `abstract`. If any process finds damage, all raise `Damaged`."""
    for group, arrays in abstract.items():
        for name, wanted in arrays.items():
            stored = recorded.get(group, {}).get(name)
            require(
                stored and (stored["shape"], stored["dtype"]) == (list(wanted.shape), str(wanted.dtype)),
                f"{path} has no {group} array {name} of {wanted.dtype}{list(wanted.shape)}; use its own config",
            )
    problem = ""
    try:
        groups = _load(path, abstract, recorded)
    except Damaged as damage:
        problem = str(damage)
    except Exception as error:  # Orbax reports a truncated file in many ways
        problem = f"it {unreadable(path, error)}"
    if problem := next(filter(None, processes.gather(problem)), ""):
        gc.collect()  # what was read so far takes device memory, which the next attempt needs
        raise Damaged(problem)
    for group, arrays in fingerprint.describe(groups).items():
        for name, found in arrays.items():
            if found["checksum"] != recorded[group][name]["checksum"]:
                raise Damaged(f"the {group} array {name} does not match its checksum")
    return groups
