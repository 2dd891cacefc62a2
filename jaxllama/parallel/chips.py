"""What each kind of device can do, and how to compile for it."""

import os
from typing import Any

import jax
import psutil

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

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # cuBLAS is 3% faster than Triton's matmuls on an H100, and compiles in a third of the time.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


def peak_flops(device_kind: str) -> float | None:
    matches = [name for name in _PEAK_TFLOPS if name in device_kind]
    return _PEAK_TFLOPS[max(matches, key=len)] * 1e12 if matches else None


def compiler_options(platform: str) -> dict[str, Any]:
    """Our options, less those that the user has set in XLA_FLAGS."""
    theirs = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in _COMPILER_OPTIONS.get(platform, {}).items() if name not in theirs}


def memory_limit(device: jax.Device, local_devices: int) -> int:
    """Bytes that arrays can take on one device. CPU devices share the host's memory."""
    return (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total // local_devices


def peak_memory(device: jax.Device) -> int | None:
    return (device.memory_stats() or {}).get("peak_bytes_in_use")
