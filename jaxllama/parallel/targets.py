"""Hardware that is named, as in `v5p-128` or `h100-8`, and need not be at hand."""

import importlib.util
import os
import re
from dataclasses import dataclass
from typing import Any

from jaxllama.common.errors import UserError, require


@dataclass(frozen=True)
class Chip:
    """Answers what we would ask of a device."""

    platform: str
    device_kind: str
    usable_gib: float  # on a TPU, the compiler's limit; on a GPU, the 95% that we claim
    compute_capability: str = ""

    def memory_stats(self) -> dict[str, int]:
        return {"bytes_limit": int(self.usable_gib * 2**30)}


@dataclass(frozen=True)
class Family:
    chip: Chip
    counted_per_device: int = 1  # v4 and v5p are named by their cores, and two of those make one device
    devices_per_chip: int = 1
    dimensions: int = 0  # of a TPU's torus


FAMILIES = {
    "v4": Family(Chip("tpu", "TPU v4", 30.75), counted_per_device=2, dimensions=3),
    "v5e": Family(Chip("tpu", "TPU v5 lite", 15.75), dimensions=2),
    "v5p": Family(Chip("tpu", "TPU v5", 95.73), counted_per_device=2, dimensions=3),
    "v6e": Family(Chip("tpu", "TPU v6 lite", 31.25), dimensions=2),
    "tpu7x": Family(Chip("tpu", "TPU7x", 94.75), devices_per_chip=2, dimensions=3),
    "a100_40gb": Family(Chip("gpu", "NVIDIA A100-SXM4-40GB", 37.5, "8.0")),
    "a100": Family(Chip("gpu", "NVIDIA A100-SXM4-80GB", 75.2, "8.0")),
    "h100": Family(Chip("gpu", "NVIDIA H100 80GB HBM3", 75.2, "9.0")),
    "h200": Family(Chip("gpu", "NVIDIA H200", 132.8, "9.0")),
    "b200": Family(Chip("gpu", "NVIDIA B200", 169.4, "10.0")),
}


@dataclass(frozen=True)
class Target:
    name: str
    family: str
    devices_per_slice: int
    slices: int

    @classmethod
    def parse(cls, name: str) -> "Target":
        found = re.fullmatch(r"(?:([1-9][0-9]*)x)?(\w+)-([1-9][0-9]*)", name.lower().replace("v5litepod", "v5e"))
        if not found or found[2] not in FAMILIES or (found[1] and not FAMILIES[found[2]].dimensions):
            raise UserError(
                f"--target={name} is not understood; write a kind and a size, as in v5p-128 or h100-8, or 2xv5e-256 "
                f"for two TPU slices. The kinds are {', '.join(FAMILIES)}"
            )
        family, count = FAMILIES[found[2]], int(found[3])
        require(
            count % (family.counted_per_device * family.devices_per_chip) == 0,
            f"--target={name} does not exist: the number counts cores, two to a chip, so it must be even",
        )
        return cls(name, found[2], count // family.counted_per_device, int(found[1] or 1))

    @property
    def chip(self) -> Chip:
        return FAMILIES[self.family].chip

    @property
    def device_count(self) -> int:
        return self.slices * self.devices_per_slice

    @property
    def topology(self) -> str:
        """The usual shape of a slice of this size, which is as near to a square or a cube as can be."""
        family = FAMILIES[self.family]
        chips = self.devices_per_slice // family.devices_per_chip
        require(chips.bit_count() == 1 and chips >= 4, f"--compile needs 4, 8, 16, ... chips; {self.name} has {chips}")
        doublings = chips.bit_length() - 1
        sides = [2 ** ((doublings + side) // family.dimensions) for side in range(family.dimensions)]
        return "x".join(map(str, [2, 2, 1] if sides == [1, 2, 2] else sides))

    def compile_only_devices(self) -> list[Any]:
        """Devices for which libtpu compiles the real program, on a machine that has none."""
        require(self.chip.platform == "tpu", f"--compile needs a TPU target; for {self.name}, run it there with none")
        topology = f"{self.family}:{self.topology}"
        require(importlib.util.find_spec("libtpu"), "--compile needs the TPU compiler; run pip install 'jax[tpu]'")
        # libtpu would ask the cloud's metadata server for whatever it is not told.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5p-8")
        # It must not contend for the lock of a run that is using this machine's chips.
        os.environ.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR="disabled")
        from jax.experimental import topologies

        options: dict[str, Any] = {"num_slices": self.slices}
        if FAMILIES[self.family].counted_per_device == 2:
            options["chip_config_name"] = "megacore"
        try:
            return list(topologies.get_topology_desc(topology, "tpu", **options).devices)
        except RuntimeError as error:
            raise UserError(f"libtpu does not know {topology} ({error}); check --target={self.name}") from error
