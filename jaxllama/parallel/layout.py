"""All parallelism: layers name what an axis means, and the tables here map that to devices."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxllama.common.errors import require
from jaxllama.parallel.settings import ZERO_AXES, MeshSettings

Axes = tuple[str | None, ...]

# Where weights and optimizer moments are kept between steps. The stages share the embedding and the head between
# them, so that none has more to do than the others.
_STORAGE: dict[str | None, tuple[str, ...]] = {
    None: (),
    "layers": ("pipeline",),
    "width": ZERO_AXES,
    "experts": ZERO_AXES,
    "expert_width": (),  # whole, unless the devices do not divide the experts
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("pipeline", "tensor"),
}
# Where activations are computed. Tokens are split over ZeRO's axes, so the compiler gathers weights to use them.
_COMPUTE: dict[str | None, tuple[str, ...]] = {
    **_STORAGE,
    "batch": ("data", "fsdp"),
    "kernel_batch": ("pipeline", "data", "fsdp"),  # shard_map sums gradients over any axis that is left unnamed
    "kernel_heads": ("tensor", "context"),  # inside attention, which needs whole rows
    "length": ("context",),
    "sequence": ("context", "tensor"),  # the length between tensor-parallel blocks (Korthikanti et al., 2022)
    "width": (),
    "experts": (),
}
_mapped_axes: ContextVar[tuple[str, ...]] = ContextVar("mapped_axes", default=())


def compute_spec(*axes: str | None) -> PartitionSpec:
    free = (tuple(name for name in _COMPUTE[axis] if name not in _mapped_axes.get()) for axis in axes)
    return PartitionSpec(*(names or None for names in free))


def map_over(mesh_axes: tuple[str, ...], function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap` over a leading axis that is split over `mesh_axes`. The layers inside see only the other axes."""

    def inside(*arguments: Any) -> Any:
        token = _mapped_axes.set(_mapped_axes.get() + mesh_axes)
        try:
            return function(*arguments)
        finally:
            _mapped_axes.reset(token)

    return jax.vmap(inside, spmd_axis_name=mesh_axes)


def is_mapped() -> bool:
    return bool(_mapped_axes.get())


def shards(axis: str) -> int:
    """Into how many parts the code being traced splits a logical axis."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes.get(name, 1) for name in _COMPUTE[axis] if name not in _mapped_axes.get())


def is_sharded() -> bool:
    """Whether the code being traced runs on more than one device."""
    return jax.sharding.get_abstract_mesh().size > 1


def constrain(activation: jax.Array, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(activation, compute_spec(*axes)) if is_sharded() else activation


def as_stored(weight: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.with_sharding_constraint(weight, _stored_spec(axes, weight.shape))


def _stored_spec(axes: Axes, shape: tuple[int, ...]) -> PartitionSpec:
    return Layout(jax.sharding.get_abstract_mesh(), None, MeshSettings()).storage(axes, shape).spec


def per_device(kernel: Callable[..., Any], in_axes: Sequence[Axes], out_axes: Sequence[Axes], *arrays: Any) -> Any:
    """Runs a kernel that the compiler cannot split on each device's own share. It is not to be differentiated.

    An axis that its devices do not divide, such as the length of 1 while decoding, is left whole.
    """
    if not is_sharded():
        return kernel(*arrays)
    sizes = [pair for axes, array in zip(in_axes, arrays, strict=True) for pair in zip(axes, array.shape, strict=True)]
    whole = {axis for axis, size in sizes if axis and size % shards(axis)}
    in_specs, out_specs = (
        tuple(compute_spec(*(None if axis in whole else axis for axis in axes)) for axes in side)
        for side in (in_axes, out_axes)
    )
    return jax.shard_map(kernel, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arrays)


def on_whole_matrices(function: Callable[[jax.Array], jax.Array], axes: Axes, *stacks: jax.Array) -> list[jax.Array]:
    """Applies a function of a batch of matrices to stacks of one shape, so that each matrix goes to just one device.

    The devices trade their parts of every matrix for a few whole ones. Where those do not go round, they get zeros.
    """

    def batched(own: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(own).reshape(-1, *own[0].shape[-2:])

    def unbatched(batch: jax.Array, own: Sequence[jax.Array]) -> list[jax.Array]:
        return jnp.split(batch.reshape(-1, *own[0].shape[1:]), len(own))

    if not is_sharded():
        return unbatched(function(batched(stacks)), stacks)
    sizes, spec = jax.sharding.get_abstract_mesh().shape, _stored_spec(axes, stacks[0].shape)
    split = [(dim, names) for dim, names in enumerate(spec[-2:], 1) if names]
    copied = tuple(name for name in sizes if sizes[name] > 1 and name not in jax.tree.leaves(tuple(spec)))
    copies, parts = (math.prod(sizes[name] for name in jax.tree.leaves(names)) for names in (copied, spec[-2:]))

    def on_device(*own: jax.Array) -> list[jax.Array]:
        count = len(batch := batched(own))
        batch = jnp.pad(batch, ((0, -count % (copies * parts)), (0, 0), (0, 0)))
        if copied:
            batch = batch.reshape(copies, -1, *batch.shape[1:])[jax.lax.axis_index(copied)]
        for dim, names in split:
            batch = jax.lax.all_to_all(batch, names, 0, dim, tiled=True)
        batch = function(batch)
        for dim, names in reversed(split):
            batch = jax.lax.all_to_all(batch, names, dim, 0, tiled=True)
        return unbatched((jax.lax.all_gather(batch, copied, tiled=True) if copied else batch)[:count], own)

    return jax.shard_map(on_device, in_specs=spec, out_specs=spec, check_vma=False)(*stacks)


def shard_bytes(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def check_slices(sizes: dict[str, int], slices: int) -> None:
    """The network between slices is slow, and `data` needs it only once a step."""
    require(
        sizes["data"] % slices == 0,
        f"only mesh.data may cross the {slices} TPU slices, but it is {sizes['data']}; set mesh.data={slices}",
    )


def _device_grid(sizes: dict[str, int], devices: Sequence[jax.Device]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    if slices == 1:
        return mesh_utils.create_device_mesh(tuple(sizes.values()), devices, allow_split_physical_axes=True)
    check_slices(sizes, slices)
    across = [slices if axis == "data" else 1 for axis in sizes]
    within = [size // count for size, count in zip(sizes.values(), across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


@dataclass(frozen=True)
class Layout:
    mesh: Any  # a Mesh, or an AbstractMesh of devices that are not at hand
    device: Any  # one of this process's devices, or a `Chip` that stands for one; all are alike
    settings: MeshSettings

    @classmethod
    def create(cls, settings: MeshSettings, devices: Sequence[jax.Device], chip: Any = None) -> "Layout":
        sizes = settings.sizes(len(devices))
        mesh = Mesh(_device_grid(sizes, devices), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
        return cls(mesh, chip or mesh.local_devices[0], settings)

    @classmethod
    def imagine(cls, settings: MeshSettings, device_count: int, chip: Any) -> "Layout":
        """Enough to work out every shard's shape, but not to compile."""
        sizes = settings.sizes(device_count)
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))
        return cls(mesh, chip, settings)

    def __str__(self) -> str:
        zero = f", ZeRO {self.settings.zero_stage}" if self.zero_shards > 1 else ""
        sizes = (f"{axis} {size}" for axis, size in self.mesh.shape.items() if (axis, size) != ("context", 1))
        return " x ".join(sizes) + zero

    @property
    def zero_shards(self) -> int:
        return self.size(ZERO_AXES)

    @property
    def row_shards(self) -> int:
        return self.size(("data", "fsdp"))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch(self) -> NamedSharding:
        """For arrays of shape [passes, rows, length]. Rows arrive whole: they are small, and masks need all of one."""
        return NamedSharding(self.mesh, compute_spec(None, "batch", None))

    def batch_shape(self, batch_size: int, microbatch_size: int) -> tuple[int, int]:
        """Passes and rows per pass. Rows beyond `batch_size` are padding, so any size runs on any mesh."""
        per_shard = math.ceil(batch_size / self.row_shards)
        passes = math.ceil(per_shard / (microbatch_size or per_shard))
        multiple = (self.mesh.shape["pipeline"] > 1 and self.settings.pipeline_microbatches) or 1
        rows = multiple * math.ceil(per_shard / passes / multiple)
        return math.ceil(per_shard / rows), rows * self.row_shards

    def replica_axes(self, passes: int) -> tuple[str, ...]:
        """The mesh axes whose devices each sum gradients by themselves, to be added up once at the end of the step."""
        if passes == 1 and self.mesh.shape["pipeline"] == 1:
            return ()
        axes = ("data", "fsdp") if self.settings.zero_stage == 1 else ("data",)
        return tuple(axis for axis in axes if self.mesh.shape[axis] > 1)

    def working_copy(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        """The sharding of a weight while a step computes with it. Only ZeRO 3 leaves it to be gathered by layer."""
        return self.storage(axes, shape, over_zero=self.settings.zero_stage == 3)

    def gradient_sum(self, axes: Axes, shape: tuple[int, ...]) -> NamedSharding:
        return self.storage(axes, shape, over_zero=self.settings.zero_stage >= 2)

    def storage(self, axes: Axes, shape: tuple[int, ...], *, over_zero: bool = True) -> NamedSharding:
        """The sharding of a stored array.

        A mesh axis that does not divide its dimension moves to another one that it does divide. That keeps an odd
        vocabulary sharded without padding it, which would make checkpoints depend on the mesh.
        """
        spec: list[tuple[str, ...]] = [()] * len(shape)
        homeless: list[str] = []
        for dim, axis in enumerate(axes):
            for mesh_axis in _STORAGE[axis]:
                if shape[dim] % self.size((*spec[dim], mesh_axis)) == 0:
                    spec[dim] += (mesh_axis,)
                else:
                    homeless.append(mesh_axis)
        for mesh_axis in homeless:
            for dim, axis in enumerate(axes):
                if axis not in (None, "layers") and shape[dim] % self.size((*spec[dim], mesh_axis)) == 0:
                    spec[dim] += (mesh_axis,)
                    break
        spec = [tuple(name for name in names if over_zero or name not in ZERO_AXES) for names in spec]
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))

    def size(self, mesh_axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in mesh_axes)
