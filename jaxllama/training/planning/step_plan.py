"""A step as plain values: what it computes, and how. Neither creates an array or compiles anything."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllama.common.console import size
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.model.settings import LoraSettings, ModelSettings, Remat
from jaxllama.optim import fused_adam8bit, pieces
from jaxllama.optim.groups import Optimizer, owner
from jaxllama.optim.loss_scale import LossScaler, NoScaler
from jaxllama.optim.optimizers import OPTIMIZERS
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.optim.spikes import SpikeFilter
from jaxllama.parallel import chips, context, offload
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.layout import Layout, shard_bytes
from jaxllama.parallel.settings import divisors
from jaxllama.training.kernel_choice import KernelChoice
from jaxllama.training.settings import TrainSettings
from jaxllama.training.step import TrainState


@dataclass(frozen=True, eq=False)
class StepSpec:
    """What a step computes. Every plan for it learns the same."""

    model: ModelSettings
    optimizer: OptimizerSettings
    train: TrainSettings
    seq_len: int
    lora: LoraSettings = field(default_factory=LoraSettings)
    mask: frozenset[str] = frozenset()  # the features that the rows' `Mask` will have, which decide its kernel
    seed: int = 0
    weight_stats: bool = False

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        """With plain kernels: for shapes and initial values."""
        return Blueprint(self.model, Execution(self.train.dtype, lora=self.lora, fp8=self.train.fp8))

    @functools.cached_property
    def update(self) -> Optimizer:
        return Optimizer.create(self.optimizer, self.blueprint.trained)

    @property
    def scaler(self) -> LossScaler:
        return LossScaler(*self.train.scaling) if self.train.dtype == "float16" else NoScaler()

    @property
    def spike_filter(self) -> SpikeFilter:
        return SpikeFilter(self.train.spike_sigmas)

    @property
    def penalties(self) -> dict[str, float]:
        weights = {"expert_balance": self.train.balance_loss, "router_z": self.train.router_z_loss}
        return weights if self.model.num_experts else {}

    def initial_state(self, seed: Any, given: Any) -> TrainState:
        """The compiler drops the random draws of the weights that are `given`."""
        drawn = self.blueprint.initialize(seed) | given
        rest = {name: weight.astype(self._stored_dtype(name)) for name, weight in drawn.items()}
        weights = {name: rest.pop(name) for name in self.blueprint.trained}
        moments = self.update.init(jax.tree.map(offload.fetch, weights))
        counters = (jnp.int32(0), jnp.int32(0), jnp.int32(0))
        return TrainState(weights, rest, moments, self.scaler.init(), *counters, self.spike_filter.init())

    def _stored_dtype(self, name: str) -> str:
        if name not in self.blueprint.trained:
            return self.blueprint.frozen_dtype(name)
        return self.optimizer.state_dtype if self.blueprint.specs[name].role in ("projection", "head") else "float32"

    @functools.cached_property
    def shapes(self) -> TrainState:
        return jax.eval_shape(self.initial_state, np.uint32(0), {})


class Share(NamedTuple):
    """How many of a weight's numbers one device has."""

    stored: int
    working: int  # while a step computes with it
    summed: int  # of its gradient
    whole: int  # once it is gathered over `fsdp` and `context`
    itemsize: int  # of the working copy, and of its gradient


class Offloaded(NamedTuple):
    """What is kept in the host's memory."""

    moments: bool = False
    weights: bool = False  # the blocks' matrices. Every pass needs the tables at once, so they stay


@dataclass(frozen=True)
class Placement:
    """A spec on a mesh: the part of a plan that takes time to work out, and that many plans share."""

    spec: StepSpec
    hardware: Hardware
    layout: Layout
    offloaded: Offloaded

    def place(self, shapes: TrainState) -> TrainState:
        """A weight, and whatever the optimizer keeps under its name, follows its axes. The rest are counters."""
        specs, layout, storage = self.spec.blueprint.specs, self.layout, functools.cache(self.layout.storage)

        def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spec = specs.get(owner(path, specs) or "")
            is_small = leaf.size <= 16 or path[0].name == "spikes"
            assert spec or is_small, f"{jax.tree_util.keystr(path)} would be copied to every device"
            sharding = storage(spec.axes, leaf.shape) if spec else layout.replicated
            if spec and self._is_offloaded(path[0].name, spec.role):
                sharding = sharding.with_memory_kind(offload.HOST)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, shapes)

    def _is_offloaded(self, field: str, role: str) -> bool:
        return self.offloaded.moments if field == "optimizer" else self.offloaded.weights and role == "projection"

    @functools.cached_property
    def state(self) -> TrainState:
        return self.place(self.spec.shapes)

    @functools.cached_property
    def state_bytes(self) -> dict[str, int]:
        """On one device, and on its host."""
        state = self.state
        held = {"weights": bytes_per_device(state.all_weights), "optimizer": bytes_per_device(state.optimizer)}
        return held | {"host": bytes_per_device(state, on_host=True)}

    def pieces(self, update: Optimizer) -> list[pieces.Piece]:
        """Those in which `update` goes through what is offloaded, if anything is."""
        hosted = dict.fromkeys(self.spec.blueprint.trained, 0)
        for path, leaf in jax.tree.leaves_with_path((self.state.weights, self.state.optimizer)):
            if name := owner(path, hosted):
                hosted[name] += bytes_per_device(leaf, on_host=True)
        if not any(hosted.values()):
            return []
        return pieces.cut(update, hosted, [*filter(self._is_divisible, hosted)], self.hardware.count)

    def _is_divisible(self, name: str) -> bool:
        """Along its first axis. The mesh must not split that, and a layer must be enough for the 8-bit kernel."""
        if self.hardware.chip.platform == "tpu":  # whose compiler has been tried only with whole arrays
            return False
        weight = self.state.weights[name]
        own = weight.sharding.shard_shape(weight.shape)
        is_too_thin = "adamw8bit" in self.execution.fused and own[2:] and not fused_adam8bit.fills_the_kernel(own[1:])
        return own[0] == weight.shape[0] and not is_too_thin

    @functools.cached_property
    def largest_piece(self) -> int:
        return max((piece.size for piece in self.pieces(self.spec.update)), default=0)

    @functools.cached_property
    def shares(self) -> dict[str, Share]:
        blueprint, layout, half = self.spec.blueprint, self.layout, np.dtype(self.spec.train.dtype).itemsize
        whole = functools.partial(layout.storage, over_zero=False)
        shardings = (layout.storage, layout.working_copy, layout.gradient_sum, whole)
        shares = {}
        for name, spec in blueprint.specs.items():
            counts = [math.prod(of(spec.axes, spec.shape).shard_shape(spec.shape)) for of in shardings]
            is_half = blueprint.is_cast(name) or name not in blueprint.trained
            shares[name] = Share._make([*counts, half if is_half else 4])
        return shares

    @functools.cached_property
    def kernels(self) -> KernelChoice:
        return KernelChoice(self.spec.blueprint, self.spec.seq_len, self.layout, self.spec.mask, self.spec.update)

    @functools.cached_property
    def execution(self) -> Execution:
        # ZeRO 1 and 2 keep a working copy for the whole step. So does a pipeline, whose every tick needs every layer.
        by_layer = self.layout.settings.zero_stage == 3 and self.layout.mesh.shape["pipeline"] == 1
        return dataclasses.replace(self.kernels.execution(), streams=self.offloaded.weights and by_layer)


@dataclass(frozen=True)
class StepPlan:
    """How a step is computed. Its memory and its time follow from this alone."""

    placement: Placement
    batch_shape: tuple[int, int]  # passes, and rows in a pass over all devices
    remat: Remat
    loss_chunks: int = 1

    @property
    def spec(self) -> StepSpec:
        return self.placement.spec

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def hardware(self) -> Hardware:
        return self.placement.hardware

    @property
    def passes(self) -> int:
        return self.batch_shape[0]

    @property
    def rows(self) -> int:
        """In a pass, on each `data` x `fsdp` shard."""
        return self.batch_shape[1] // self.layout.row_shards

    @property
    def stretch(self) -> int:
        """The tokens of a row that one device has."""
        return self.spec.seq_len // self.layout.mesh.shape["context"]

    @property
    def kv_copies(self) -> int:
        sizes = self.layout.mesh.shape
        return context.kv_copies(self.spec.model.num_kv_heads // sizes["tensor"], sizes["context"])

    @property
    def microbatches(self) -> int:
        """The parts of a pass that follow each other through a pipeline."""
        return (self.layout.settings.pipeline_microbatches or self.rows) if self.stages > 1 else 1

    @property
    def stages(self) -> int:
        return self.layout.mesh.shape["pipeline"]

    @property
    def ticks(self) -> int:
        """How often a stage runs its layers in a pass, idle turns included."""
        return self.microbatches + self.stages - 1

    @property
    def runs(self) -> list[tuple[str, int]]:
        """Each remat policy, with the number of a stage's layers that follow it."""
        return self.remat.runs(self.spec.model.num_layers // self.stages, self.stages)

    @property
    def rounds_once(self) -> bool:
        """A mesh would have to send the float32 gradients that go with it."""
        is_worth_it = self.spec.train.fp8 and self.passes > 1 and self.hardware.count == 1
        return is_worth_it and not self.placement.execution.streams

    def execution(self) -> Execution:
        own: dict[str, Any] = {"remat": self.remat, "loss_chunks": self.loss_chunks, "rounds_once": self.rounds_once}
        return dataclasses.replace(self.placement.execution, **own)

    def settings(self) -> dict[str, Any]:
        """The config keys that ask for just this plan."""
        keys: dict[str, Any] = {f"mesh.{axis}": size for axis, size in self.layout.mesh.shape.items()}
        keys |= {"mesh.zero_stage": self.layout.settings.zero_stage, "model.remat": str(self.remat)}
        moments, weights = self.placement.offloaded
        keys |= {"train.microbatch_size": self.rows, "optimizer.offload": moments}
        return keys | {"train.offload_parameters": weights}

    def describe(self) -> str:
        blueprint, hardware = self.spec.blueprint, self.hardware
        trained = sum(math.prod(spec.shape) for spec in blueprint.trained.values())
        adapters = f" ({trained:,} trainable)" if self.spec.lora.rank else ""
        active = f" ({blueprint.active_count:,} for each token)" * bool(self.spec.model.num_experts)
        chunks = f", loss in {self.loss_chunks} chunks to save memory" * (self.loss_chunks > 1)
        return (
            f"model: {blueprint.parameter_count:,} parameters{active}{adapters} in {self.placement.kernels}{chunks}\n"
            f"devices: {hardware.count} x {hardware.chip.device_kind} ({size(hardware.memory)} usable) "
            f"as {self.layout}; "
            f"each step is {self.passes} pass(es) of {self.batch_shape[1]} rows x {self.spec.seq_len} tokens, "
            f"with train.microbatch_size={self.rows} and model.remat={self.remat}"
        )

    def wastes(self) -> Iterator[str]:
        """What works, but leaves much of the hardware unused."""
        spec, chip = self.spec, self.hardware.chip
        width, fsdp, parts = spec.model.hidden_size, self.layout.mesh.shape["fsdp"], self.layout.mesh.shape["context"]
        if (left := width // math.gcd(width, parts)) % fsdp:
            shared = f" / mesh.context={parts}" * (parts > 1)
            yield (
                f"mesh.fsdp={fsdp} does not divide model.hidden_size={width}{shared}, so weights may be copied and not "
                f"split; use one of {divisors(math.gcd(left, fsdp))}, and give the rest to mesh.data"
            )
        if spec.model.experts_per_token == 1 < spec.model.num_experts and spec.model.norm_topk:
            yield "a lone expert always has the weight 1, so no text trains the router; turn model.norm_topk off"
        if spec.train.fp8 and not chips.has_fp8(chip):
            yield f"{chip.device_kind} only imitates train.fp8, more slowly than bfloat16; turn it off"
        if not OPTIMIZERS[spec.optimizer.name].takes(spec.blueprint.trained):
            yield f"optimizer.name={spec.optimizer.name} is for large matrices, and none is trained; this is adamw"
        if (padding := 1 - spec.train.batch_size / math.prod(self.batch_shape)) > 0.1:
            yield (
                f"{padding:.0%} of each step is padding; make train.batch_size a multiple of "
                f"{self.batch_shape[1]}, or put more of the devices on mesh.tensor or mesh.context"
            )


def bytes_per_device(arrays: Any, *, on_host: bool = False) -> int:
    chosen = (leaf for leaf in jax.tree.leaves(arrays) if offload.is_on_host(leaf) == on_host)
    return sum(map(shard_bytes, chosen))
