"""The step, compiled for one model on one mesh. `train` and `benchmark` both run this."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.common.console import size
from jaxllama.common.errors import require
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.model.settings import LoraSettings, ModelSettings
from jaxllama.optim import chain
from jaxllama.optim.fused_adam8bit import FusedAdam8bit
from jaxllama.optim.loss_scale import LossScaler, NoScaler, ScaleState
from jaxllama.optim.optimizers import OPTIMIZERS
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.parallel import chips, offload
from jaxllama.parallel.layout import Layout
from jaxllama.parallel.settings import divisors
from jaxllama.training.kernel_choice import KernelChoice
from jaxllama.training.schedule import Step
from jaxllama.training.settings import TrainSettings
from jaxllama.training.step import Controls, Recipe, Stats, TrainState, cast_weights, initial_state, train_step

_NO_LORA = LoraSettings()


class Runner:
    """A model on a mesh: all that evaluating and sampling need."""

    def __init__(
        self,
        model: ModelSettings,
        dtype: str,
        seq_len: int,
        layout: Layout,
        batch_shape: tuple[int, int],
        lora: LoraSettings = _NO_LORA,
        *,
        documents: bool = False,
        prefix: bool = False,
        loss_chunks: int = 1,
    ) -> None:
        """`documents` and `prefix` say which masks rows will come with, since that decides the attention kernel."""
        check_mesh(model, layout)
        self.layout = layout
        self.seq_len = seq_len
        self.batch_shape = batch_shape
        self.kernels = KernelChoice(model, dtype, seq_len, layout, lora, documents, prefix, loss_chunks)
        self.blueprint = Blueprint(model, self.kernels.execution())

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, with this mesh visible to the layers and this chip's compiler options."""

        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.layout.mesh.abstract_mesh):
                return function(*arguments)

        on_mesh.__name__ = getattr(function, "func", function).__name__
        chosen = chips.compiler_options(self.layout.device, self.layout.mesh.size)
        return jax.jit(on_mesh, compiler_options=chosen, **options)


class Engine(Runner):
    def __init__(
        self,
        model: ModelSettings,
        optimizer: OptimizerSettings,
        train: TrainSettings,
        seq_len: int,
        layout: Layout,
        *,
        lora: LoraSettings = _NO_LORA,
        documents: bool = False,
        prefix: bool = False,
        loss_chunks: int = 1,
        seed: int = 0,
        weight_stats: bool = False,
    ) -> None:
        batch_shape = layout.batch_shape(train.batch_size, train.microbatch_size)
        super().__init__(
            model,
            train.dtype,
            seq_len,
            layout,
            batch_shape,
            lora,
            documents=documents,
            prefix=prefix,
            loss_chunks=loss_chunks,
        )
        self._batch_size, self._seed = train.batch_size, np.uint32(seed)
        self.offloaded = optimizer.offload
        trained = self.blueprint.trained
        adam8bit = FusedAdam8bit.create(optimizer, trained, layout)
        self.kernels = dataclasses.replace(
            self.kernels, fp8=train.fp8, optimizer=optimizer.name, has_whole_blocks=bool(adam8bit.shardings)
        )
        scaler = LossScaler(*train.scaling) if train.dtype == "float16" else NoScaler()
        # Only the step takes fp8: an evaluation should score the model that an export would give.
        stepped = Blueprint(model, self.kernels.execution()) if train.fp8 else self.blueprint
        fused = adam8bit if "adamw8bit" in self.kernels.fused else None
        # A loop over layers, stages or passes leaves each weight's gradients in one array.
        are_layers_apart = stepped.execution.unroll and layout.mesh.shape["pipeline"] == batch_shape[0] == 1
        apart = [name for name, spec in trained.items() if are_layers_apart and spec.axes[0] == "layers"]
        transformation = chain.create(optimizer, trained)
        self.recipe = Recipe(stepped, layout, transformation, apart, scaler, train.z_loss, weight_stats, fused)

        initialize = functools.partial(initial_state, self.recipe)
        self._shapes = jax.eval_shape(initialize, self._seed, {})
        self.abstract_state = self.state_on(layout, offloaded=optimizer.offload)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        # Without explicit output shardings, the moments would be created whole on every device.
        self._initialize = self.jit(initialize, out_shardings=shardings, donate_argnums=1)
        # The update has the new weights at hand, so it casts them for the next step, which need not read them again.
        self.abstract_input = self.abstract_state
        if layout.device.platform == "gpu" and train.dtype != "float32":
            cast = functools.partial(cast_weights, self.recipe)
            shapes = self._shapes._replace(cast=jax.eval_shape(cast, self._shapes.weights))
            self.abstract_input = self._placed(shapes, layout, optimizer.offload)
            shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_input)
            self._cast = self.jit(cast, out_shardings=shardings.cast)
        self.jitted_step = self.jit(
            functools.partial(train_step, self.recipe),
            in_shardings=(shardings, layout.batch, layout.replicated),
            out_shardings=(shardings, layout.replicated),
            donate_argnums=0,
        )

    def state_on(self, layout: Layout, *, offloaded: bool) -> TrainState:
        return self._placed(self._shapes, layout, offloaded)

    def _placed(self, shapes: TrainState, layout: Layout, offloaded: bool) -> TrainState:
        """A weight, and whatever the optimizer keeps under its name, follows its axes. The rest are counters."""

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spec = next(filter(None, (self.blueprint.specs.get(getattr(entry, "key", "")) for entry in path)), None)
            assert spec or leaf.size <= 16, f"{jax.tree_util.keystr(path)} would be copied to every device"
            sharding = layout.storage(spec.axes, leaf.shape) if spec else layout.replicated
            if spec and offloaded and path[0].name == "optimizer":
                sharding = sharding.with_memory_kind(offload.HOST)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, shapes)

    def compile(self, row: Batch) -> Any:
        """The step for full batches of rows like this one, with no array created."""
        shape = (*self.batch_shape, self.seq_len)
        batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct(shape, array.dtype, sharding=self.layout.batch), row)
        return self.jitted_step.lower(self.abstract_input, batch, Controls(np.float32(0), *[self._seed] * 2)).compile()

    def initial_state(self, given: Weights | None = None) -> TrainState:
        return self._initialize(self._seed, given or {})

    def ready(self, state: TrainState) -> TrainState:
        """A new or restored state, with what only the step needs."""
        is_missing = self.abstract_input.cast and not state.cast
        return state._replace(cast=self._cast(state.weights)) if is_missing else state

    def initial_scale(self) -> ScaleState | None:
        return self.jit(self.recipe.scaler.init, out_shardings=self.layout.replicated)()

    def _passes(self, step: Step) -> np.int32 | None:
        """During a ramp the batch keeps its final shape, and the step is told how much of it to go through."""
        passes, rows = self.batch_shape
        return (
            np.int32(math.ceil(step.batch_size / rows)) if step.batch_size < self._batch_size and passes > 1 else None
        )

    def program(self, step: Step) -> tuple[int, bool]:
        """Steps for which this differs are compiled apart."""
        return step.padded_len, self._passes(step) is None

    def step(self, state: TrainState, batch: Batch, step: Step) -> tuple[TrainState, Stats]:
        """Returns before the device has finished. `state` is given up, to make room for the new one."""
        controls = Controls(np.float32(step.learning_rate), self._seed, np.uint32(step.number), self._passes(step))
        return self.jitted_step(self.ready(state), batch, controls)

    def mfu(self, flops_per_second: float) -> float | None:
        """The share of the devices' peak that is useful work; None for a chip whose peak we do not know."""
        peak = chips.peak_flops(self.layout.device.device_kind)
        return flops_per_second / (peak * self.layout.mesh.size) if peak else None

    @property
    def memory_limit(self) -> int:
        return chips.memory_limit(self.layout.device, max(1, self.layout.mesh.size // jax.process_count()))

    def describe(self) -> str:
        passes, rows = self.batch_shape
        trained = sum(leaf.size for leaf in self.abstract_state.weights.values())
        adapters = f" ({trained:,} trainable)" if self.abstract_state.frozen else ""
        return (
            f"model: {self.blueprint.parameter_count:,} parameters{adapters} in {self.kernels}\n"
            f"devices: {self.layout.mesh.size} x {self.layout.device.device_kind} ({size(self.memory_limit)} usable) "
            f"as {self.layout}; "
            f"each step is {passes} pass(es) of {rows} rows x {self.seq_len} tokens"
        )

    def wastes(self) -> Iterator[str]:
        """What works, but leaves much of the hardware unused."""
        width, fsdp = self.blueprint.settings.hidden_size, self.layout.mesh.shape["fsdp"]
        if width % fsdp:
            yield (
                f"mesh.fsdp={fsdp} does not divide model.hidden_size={width}, so weights may be copied and not split; "
                f"use one of {divisors(math.gcd(width, fsdp))}, and give the rest to mesh.data"
            )
        if self.kernels.fp8 and not chips.has_fp8(self.layout.device):
            yield f"{self.layout.device.device_kind} only imitates train.fp8, more slowly than bfloat16; turn it off"
        if (specialist := OPTIMIZERS[self.kernels.optimizer]) and not specialist.takes(self.blueprint.trained):
            yield f"optimizer.name={self.kernels.optimizer} is for large matrices, and none is trained; this is adamw"
        if (padding := 1 - self._batch_size / math.prod(self.batch_shape)) > 0.1:
            yield (
                f"{padding:.0%} of each step is padding; make train.batch_size a multiple of "
                f"{self.batch_shape[1]}, or put more of the devices on mesh.tensor"
            )


def check_mesh(model: ModelSettings, layout: Layout) -> None:
    tensor, pipeline = layout.mesh.shape["tensor"], layout.mesh.shape["pipeline"]
    require(
        model.num_layers % pipeline == 0,
        f"{model.num_layers} layers cannot be split over mesh.pipeline={pipeline}; "
        f"use one of {divisors(math.gcd(model.num_layers, layout.mesh.size))}",
    )
    common = math.gcd(model.num_kv_heads, model.mlp_size)
    require(
        common % tensor == 0,
        f"{model.num_kv_heads} key/value heads and an MLP of {model.mlp_size} cannot be split over "
        f"mesh.tensor={tensor}; use one of {divisors(math.gcd(common, layout.mesh.size))}",
    )
