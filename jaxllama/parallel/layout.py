"""All parallelism: layers name what an axis means, and the tables here map that to devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxllama.common.errors import require
from jaxllama.parallel.settings import MeshSettings

Axes = tuple[str | None, ...]

# Where weights and optimizer moments are kept between steps.
_STORAGE: dict[str | None, tuple[str, ...]] = {
    None: (),
    "layers": (),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
# Where activations are computed. Rows are split over fsdp, which makes the compiler gather weights where they are used.
_COMPUTE: dict[str | None, tuple[str, ...] | None] = {
    None: None,
    "batch": ("data", "fsdp"),
    "length": None,
    "width": None,
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def compute_spec(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_COMPUTE[axis] for axis in axes))


def is_sharded() -> bool:
    """Whether the code being traced runs on more than one device."""
    return jax.sharding.get_abstract_mesh().size > 1


def constrain(activation: jax.Array, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(activation, compute_spec(*axes)) if is_sharded() else activation


def _device_grid(sizes: dict[str, int], devices: Sequence[jax.Device]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    if slices == 1:
        return mesh_utils.create_device_mesh(tuple(sizes.values()), devices, allow_split_physical_axes=True)
    # The network between slices is slow, and `data` needs it only once a step.
    require(
        sizes["data"] % slices == 0,
        f"only mesh.data may cross the {slices} TPU slices, but it is {sizes['data']}; set mesh.data={slices}",
    )
    across = [slices if axis == "data" else 1 for axis in sizes]
    within = [size // count for size, count in zip(sizes.values(), across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


@dataclass(frozen=True)
class Layout:
    mesh: Mesh

    @classmethod
    def create(cls, settings: MeshSettings, devices: Sequence[jax.Device]) -> "Layout":
        sizes = settings.sizes(len(devices))
        grid = _device_grid(sizes, devices)
        return cls(Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes)))

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self.mesh.shape.items())

    @property
    def device(self) -> jax.Device:
        """One of this process's devices; all are alike."""
        return self.mesh.local_devices[0]

    @property
    def row_shards(self) -> int:
        return self._size(("data", "fsdp"))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch(self) -> NamedSharding:
        """For arrays of shape [passes, rows, length]."""
        return NamedSharding(self.mesh, compute_spec(None, "batch", "length"))

    def batch_shape(self, batch_size: int, microbatch_size: int) -> tuple[int, int]:
        """Passes and rows per pass. Rows beyond `batch_size` are padding, so any size runs on any mesh."""
        per_shard = math.ceil(batch_size / self.row_shards)
        passes = math.ceil(per_shard / (microbatch_size or per_shard))
        return passes, math.ceil(per_shard / passes) * self.row_shards

    def storage(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        """The sharding of a stored array.

        A mesh axis that does not divide its dimension moves to another one that it does divide. That keeps an odd
        vocabulary sharded without padding it, which would make checkpoints depend on the mesh.
        """
        spec: list[tuple[str, ...]] = [()] * len(shape)
        homeless: list[str] = []
        for dim, axis in enumerate(axes):
            if shape[dim] % self._size(_STORAGE[axis]) == 0:
                spec[dim] = _STORAGE[axis]
            else:
                homeless += _STORAGE[axis]
        for mesh_axis in homeless:
            for dim, axis in enumerate(axes):
                if _STORAGE[axis] and shape[dim] % self._size((*spec[dim], mesh_axis)) == 0:
                    spec[dim] += (mesh_axis,)
                    break
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def _size(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)
