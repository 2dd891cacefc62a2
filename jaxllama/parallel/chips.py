"""What each kind of device can do, and how to compile for it."""

import importlib.metadata
import os
from typing import Any, NamedTuple

import jax
import psutil

from jaxllama.parallel.targets import GPU_SHARE


class Speeds(NamedTuple):
    """From data sheets, for one JAX device. Bandwidths are bytes a second, in one direction."""

    flops: float  # dense bfloat16; vendors' figures with sparsity are double
    memory: float
    links: float  # NVLink or PCIe inside a node, or a TPU's links inside a slice
    network: float = 50e9  # its share of the node's; 400 Gb/s for each GPU is usual


# By a part of `device_kind`.
_SPEEDS = {
    "TPU v4": Speeds(275e12, 1.2e12, 270e9, 6e9),
    "TPU v5 lite": Speeds(197e12, 0.8e12, 180e9, 3e9),
    "TPU v5e": Speeds(197e12, 0.8e12, 180e9, 3e9),
    "TPU v5": Speeds(459e12, 2.8e12, 540e9, 6e9),
    "TPU v6 lite": Speeds(918e12, 1.6e12, 360e9, 12e9),
    "TPU v6e": Speeds(918e12, 1.6e12, 360e9, 12e9),
    "TPU7": Speeds(1155e12, 3.7e12, 270e9, 6e9),  # each chip is two devices
    "A100": Speeds(312e12, 2.0e12, 300e9, 25e9),
    "H100": Speeds(989e12, 3.35e12, 450e9),
    "H100 PCIe": Speeds(756e12, 2.0e12, 64e9),
    "H100 NVL": Speeds(835e12, 3.9e12, 64e9),
    "H200": Speeds(989e12, 4.8e12, 450e9),
    "H200 NVL": Speeds(836e12, 4.8e12, 64e9),
    "B200": Speeds(2250e12, 7.7e12, 900e9),
    "GB200": Speeds(2500e12, 8e12, 900e9),
}
# Good only for ranking plans. A card that we do not know probably has no NVLink.
_UNKNOWN = {"cpu": Speeds(1e11, 2e10, 1e10, 1e9), "gpu": Speeds(200e12, 1e12, 32e9, 12e9), "tpu": _SPEEDS["TPU v5"]}

# Running independent kernels side by side gains nothing, since an H100 is at its power limit. Autotuning stays on:
# without it `125m` is 2.3% slower and fp8 1.2%, and `1b` and `7b` are no faster.
_ANY_GPU = {
    # cuBLAS is 3% faster than Triton's matmuls on an H100, and compiles in a third of the time.
    "xla_gpu_enable_triton_gemm": False,
    # Merging the q, k and v products, or just k and v, costs about as much in slices and concatenations as it gains.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # XLA would start recomputing, unasked, at 80% of the memory, which made a step that fits 30% slower.
    # The other pass has kernels fetch offloaded layers, which stops all other work. Without it, the copy engines do.
    "xla_disable_hlo_passes": "rematerialization,host-memory-transfer-asyncifier",
}
_SEVERAL_GPUS = {
    # Overlaps collectives with compute.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # XLA merges scatters up to a size of their results, so over N GPUs one would wait for N times that in gradients.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1,
}
# This estimator turns on the latency-hiding scheduler, which puts off the matmuls that add to the sums of gradients,
# and can then need twice the memory. Without it, a transfer starts as early and ends as late as the barriers allow.
_ONE_GPU = {"xla_gpu_enable_analytical_sol_latency_estimator": False}
# Inside a CUDA graph, transfers take turns with the kernels and with each other.
_OFFLOADING = {"xla_gpu_enable_command_buffer": ""}
_NO_CARD: dict[str, Any] = {"xla_gpu_autotune_level": 0}

# The TPU options follow MaxText's recipes for dense models.
_ANY_TPU = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_overlap_compute_collective_tc": True,
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
_FUSED_GATHERS = {  # v5p's compiler refuses these
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
}
_TPU_GENERATIONS: dict[str, dict[str, Any]] = {
    "TPU v5 lite": _FUSED_GATHERS,
    "TPU v5e": _FUSED_GATHERS,
    "TPU v6": {**_FUSED_GATHERS, "xla_tpu_scoped_vmem_limit_kib": 98304},
    "TPU7": {"xla_tpu_scoped_vmem_limit_kib": 65536},
}


def _by_kind(table: dict[str, Any], device_kind: str) -> Any:
    """The longest name wins: `TPU v5` is also a part of `TPU v5 lite`."""
    return table.get(max((name for name in table if name in device_kind), key=len, default=""))


def peak_flops(device_kind: str) -> float | None:
    known = _by_kind(_SPEEDS, device_kind)
    return known and known.flops


def speeds(device: jax.Device) -> Speeds:
    return _by_kind(_SPEEDS, device.device_kind) or _UNKNOWN[device.platform]


def has_fp8(device: jax.Device) -> bool:
    if device.platform == "gpu" and "NVIDIA" in device.device_kind:
        return float(device.compute_capability) >= 8.9
    return "TPU7" in device.device_kind


def compiler_options(
    device: jax.Device, device_count: int, room: tuple[int, int] | None = None, *, offloads: bool = False
) -> dict[str, Any]:
    """Our options, less those that the user has set in XLA_FLAGS or LIBTPU_INIT_ARGS.

    `room` is a device's memory and the bytes of the program's arguments, if nothing else is held while it runs.
    """
    ours: dict[str, Any] = {}
    if device.platform == "gpu":
        several = _SEVERAL_GPUS | (_scheduler_limit(*room) if room else {})
        ours = _ANY_GPU | (several if device_count > 1 else _ONE_GPU) | (_OFFLOADING if offloads else {})
        if not isinstance(device, jax.Device):  # a stand-in for a card, on which nothing can be timed
            ours |= _NO_CARD
    elif device.platform == "tpu":
        ours = _ANY_TPU | (_by_kind(_TPU_GENERATIONS, device.device_kind) or {})
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")).split()
    theirs = {flag.lstrip("-").removeprefix("no").partition("=")[0] for flag in flags}
    return {name: value for name, value in ours.items() if name not in theirs}


def claim_gpu_memory() -> None:
    """Before JAX starts."""
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    # A save stages the whole state in pinned host memory, of which XLA allows only 64 GB. It is taken as needed.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(psutil.virtual_memory().total >> 30))


def hint_scheduler() -> None:
    """Before JAX starts. This option is a map, which only XLA_FLAGS can carry.

    By its own guess at the network, XLA gives a few collectives between nodes all of a layer's matmuls to hide behind,
    and leaves the others blocking. Told that they are quick, it puts each beside one, which suits any network.
    """
    flags, name = os.environ.get("XLA_FLAGS", ""), "--xla_gpu_analytical_latency_estimator_options"
    has_cuda = any(True for n in (12, 13) for _ in importlib.metadata.distributions(name=f"jax-cuda{n}-plugin"))
    if has_cuda and name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {name}=nic_speed_gbps=4000,nccl_op_launch_us=1,rtt_us=1,chunk_prep_us=1"


def _scheduler_limit(memory: int, arguments: int) -> dict[str, int]:
    """The scheduler overlaps nothing beyond its limit: a percentage of what the arguments leave of 80% of the card."""
    assumed = 0.8 * memory / GPU_SHARE - arguments
    return {"xla_gpu_memory_limit_slop_factor": round(95 * (memory - arguments) / assumed)} if assumed > 2**30 else {}
