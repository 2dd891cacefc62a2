"""The step, compiled for one model on one mesh. `train` and `benchmark` both run this."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.model.blueprint import Blueprint, Weights
from jaxllama.optim import fused_adam8bit, muon
from jaxllama.optim.pieces import InPieces
from jaxllama.parallel import chips
from jaxllama.parallel.layout import Layout
from jaxllama.training.planning.step_plan import StepPlan, bytes_per_device
from jaxllama.training.schedule import Step
from jaxllama.training.step import Controls, Stats, StepParts, TrainState, cast_weights, train_step


class ShardedModel:
    """A model on a mesh: all that evaluating and sampling need."""

    offloads = False

    def __init__(self, blueprint: Blueprint, layout: Layout, batch_shape: tuple[int, int], seq_len: int) -> None:
        self.blueprint = blueprint
        self.layout = layout
        self.batch_shape = batch_shape
        self.seq_len = seq_len

    def jit(self, function: Callable[..., Any], room: tuple[int, int] | None = None, **options: Any) -> Any:
        """`jax.jit`, with this mesh visible to the layers and this chip's compiler options."""

        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.layout.mesh.abstract_mesh):
                return function(*arguments)

        on_mesh.__name__ = getattr(function, "func", function).__name__
        chosen = chips.compiler_options(self.layout.device, self.layout.mesh.size, room, offloads=self.offloads)
        return jax.jit(on_mesh, compiler_options=chosen, **options)


class Engine(ShardedModel):
    def __init__(self, plan: StepPlan) -> None:
        spec, placement, layout, execution = plan.spec, plan.placement, plan.layout, plan.execution()
        stepped = Blueprint(spec.model, execution)
        # Only the step takes fp8: an evaluation should score the model that an export would give.
        blueprint = Blueprint(spec.model, placement.kernels.without_fp8(execution)) if spec.train.fp8 else stepped
        super().__init__(blueprint, layout, plan.batch_shape, spec.seq_len)
        self.plan, self._seed, self.offloads = plan, np.uint32(spec.seed), any(placement.offloaded)
        # A loop over layers or stages leaves each weight's gradients in one array, and so do passes on a mesh.
        are_layers_apart = execution.unroll and plan.stages == 1 and 1 in (plan.passes, layout.mesh.size)
        apart = [name for name, weight in stepped.trained.items() if are_layers_apart and weight.axes[0] == "layers"]
        update = fused_adam8bit.fuse(spec.update, layout, apart) if "adamw8bit" in execution.fused else spec.update
        update = muon.fuse(update) if "muon" in execution.fused else update
        update = InPieces(update.groups, pieces) if (pieces := placement.pieces(update)) else update
        options = (spec.scaler, spec.train.z_loss, spec.weight_stats, spec.spike_filter, spec.penalties)
        self.parts = StepParts(stepped, layout, update, apart, *options)

        self.abstract_state = self.abstract_input = placement.state
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        # Without explicit output shardings, the moments would be created whole on every device.
        self.initializer = self.jit(spec.initial_state, out_shardings=shardings, donate_argnums=1)
        # The update has the new weights at hand, so it casts them for the next step, which need not read them again.
        if layout.device.platform == "gpu" and spec.train.dtype != "float32":
            cast = functools.partial(cast_weights, stepped)
            shapes = jax.eval_shape(cast, self.abstract_state.weights)
            self.abstract_input = placement.place(spec.shapes._replace(cast=shapes or None))
            shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_input)
            self._cast = self.jit(cast, out_shardings=shardings.cast)
        self.jitted_step = self.jit(
            functools.partial(train_step, self.parts),
            (plan.hardware.memory, bytes_per_device(self.abstract_input)),
            in_shardings=(shardings, layout.batch, layout.replicated),
            out_shardings=(shardings, layout.replicated),
            donate_argnums=0,
        )

    def compile(self, row: Batch) -> Any:
        """The step for full batches of rows like this one, with no array created."""
        shape = (*self.batch_shape, self.seq_len)
        batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct(shape, array.dtype, sharding=self.layout.batch), row)
        return self.jitted_step.lower(self.abstract_input, batch, Controls(np.float32(0), *[self._seed] * 2)).compile()

    def initial_state(self, given: Weights | None = None) -> TrainState:
        return self.initializer(self._seed, given or {})

    def ready(self, state: TrainState) -> TrainState:
        """A new or restored state, with what only the step needs."""
        is_missing = self.abstract_input.cast and not state.cast
        return state._replace(cast=self._cast(state.weights)) if is_missing else state

    def afresh(self, field: str) -> Any:
        """The `loss_scale` or the `spikes` of a new state."""
        owner = self.parts.scaler if field == "loss_scale" else self.parts.spike_filter
        return self.jit(owner.init, out_shardings=self.layout.replicated)()

    def _passes(self, step: Step) -> np.int32 | None:
        """During a ramp the batch keeps its final shape, and the step is told how much of it to go through."""
        passes, rows = self.batch_shape
        is_short = step.batch_size < self.plan.spec.train.batch_size
        return np.int32(math.ceil(step.batch_size / rows)) if is_short and passes > 1 else None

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
