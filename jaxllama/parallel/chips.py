"""What each kind of device can do, and how to compile for it."""

import os
from typing import Any

import jax

from jaxllama.common import host_memory

# Peak dense bfloat16 TFLOP/s per JAX device, by a part of `device_kind`. Vendors' figures with sparsity are double.
_PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
    "TPU7": 1155,  # each chip is two devices
    "A100": 312,
    "H100": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200": 989,
    "H200 NVL": 836,
    "B200": 2250,
    "GB200": 2500,
}

_ONE_GPU = {
    # cuBLAS is 3% faster than Triton's matmuls on an H100, and compiles in a third of the time.
    "xla_gpu_enable_triton_gemm": False,
    # Merging the q, k and v products costs more in slices and concatenations than it gains.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # XLA would start recomputing, unasked, at 80% of the memory, which made a step that fits 30% slower.
    "xla_disable_hlo_passes": "rematerialization",
}
# Overlaps collectives with compute. On one GPU there is nothing to hide.
_SEVERAL_GPUS = {"xla_gpu_enable_latency_hiding_scheduler": True}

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
    tflops = _by_kind(_PEAK_TFLOPS, device_kind)
    return tflops and tflops * 1e12


def has_fp8(device: jax.Device) -> bool:
    if device.platform == "gpu" and "NVIDIA" in device.device_kind:
        return float(device.compute_capability) >= 8.9
    return "TPU7" in device.device_kind


def compiler_options(device: jax.Device, device_count: int) -> dict[str, Any]:
    """Our options, less those that the user has set in XLA_FLAGS or LIBTPU_INIT_ARGS."""
    ours: dict[str, Any] = {}
    if device.platform == "gpu":
        ours = _ONE_GPU | (_SEVERAL_GPUS if device_count > 1 else {})
    elif device.platform == "tpu":
        ours = _ANY_TPU | (_by_kind(_TPU_GENERATIONS, device.device_kind) or {})
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")).split()
    theirs = {flag.lstrip("-").removeprefix("no").partition("=")[0] for flag in flags}
    return {name: value for name, value in ours.items() if name not in theirs}


def memory_limit(device: jax.Device, local_devices: int) -> int:
    """Bytes that arrays can take on one device. CPU devices share the host's memory."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory.total_bytes() // local_devices


def peak_memory(device: jax.Device) -> int | None:
    return (device.memory_stats() or {}).get("peak_bytes_in_use")
