"""Estimates a device's memory at the peak of a step, from shapes alone."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxllama.kernels.plain_attention import QUERY_BLOCK
from jaxllama.optim.optimizers import OPTIMIZERS
from jaxllama.parallel import offload
from jaxllama.parallel.layout import Layout
from jaxllama.training.engine import Engine

SAFE_SHARE = 0.85  # of the memory, so that a choice holds even where the estimate is 15% low
_CHUNK_BYTES = 2**31  # for one chunk's logits and their gradient


def bytes_per_device(arrays: Any, *, on_host: bool = False) -> int:
    chosen = (leaf for leaf in jax.tree.leaves(arrays) if offload.is_on_host(leaf) == on_host)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in chosen)


@dataclass(frozen=True)
class Footprint:
    """`engine`'s step, as it would be with these settings, none of which changes what is learned."""

    engine: Engine
    layout: Layout
    batch_shape: tuple[int, int]
    remat: str
    offloaded: bool

    @classmethod
    def of(cls, engine: Engine) -> "Footprint":
        """With the settings that it has."""
        return cls(engine, engine.layout, engine.batch_shape, engine.blueprint.settings.remat, engine.offloaded)

    def parts(self) -> dict[str, int]:
        return self._parts(self.loss_chunks())

    def loss_chunks(self) -> int:
        """Chunks cost time, since their logits are computed twice, so there is only one unless memory is short."""
        chunks = min(math.ceil(self._logits(1) / _CHUNK_BYTES), self.engine.seq_len)
        if chunks == 1:
            return 1
        whole = sum(self._parts(1).values())
        is_short = whole > SAFE_SHARE * self.engine.memory_limit
        return chunks if is_short and sum(self._parts(chunks).values()) < whole else 1

    def _parts(self, loss_chunks: int) -> dict[str, int]:
        state = self.engine.state_on(self.layout, offloaded=self.offloaded)
        activations, logits = self._activations(), self._logits(loss_chunks)
        sums, of_one_pass = self._gradients()
        if self.engine.blueprint.execution.unroll and self._size("pipeline") == 1:
            # Each layer's gradient takes the place of its activations. A loop has to reserve all of them first.
            of_one_pass = max(0, of_one_pass - activations - logits)
        parts: dict[str, float] = {
            "weights": bytes_per_device(state.all_weights),
            "optimizer": bytes_per_device(state.optimizer),
            "working_copy": self._working_copy(),
            "gradients": sums + of_one_pass,
            "activations": activations,
            "logits": logits,
        }
        # Offloaded moments come in once the activations are gone, one weight's at a time.
        visiting = 2 * max(bytes_per_device(leaf, on_host=True) for leaf in jax.tree.leaves(state))
        parts["optimizer"] += max(0, 2 * visiting + self._whole_layers() - activations - logits)
        return {name: round(count) for name, count in parts.items()}

    def _whole_layers(self) -> int:
        """What an update that needs whole matrices holds, beyond its state."""
        specialist, specs = OPTIMIZERS[self.engine.kernels.optimizer], self.engine.blueprint.specs
        if not (specialist and specialist.whole_copies):
            return 0
        devices = self.layout.size(("pipeline", "fsdp", "tensor"))
        shapes = [specs[name].shape for name in specialist.takes(specs)]
        return 4 * specialist.whole_copies * sum(math.ceil(L / devices) * math.prod(rest) for L, *rest in shapes)

    def _size(self, axis: str) -> int:
        return self.layout.mesh.shape[axis]

    @property
    def _itemsize(self) -> int:
        return jnp.dtype(self.engine.blueprint.execution.dtype).itemsize

    @property
    def _rows(self) -> int:
        return self.batch_shape[1] // self.layout.row_shards

    def _elements(self, name: str, sharding_of: Any) -> int:
        spec = self.engine.blueprint.specs[name]
        return math.prod(sharding_of(spec.axes, spec.shape).shard_shape(spec.shape))

    def _working_copy(self) -> float:
        blueprint, layout, total = self.engine.blueprint, self.layout, 0.0
        for name, spec in blueprint.specs.items():
            itemsize = self._itemsize if blueprint.is_cast(name) or name not in blueprint.trained else 4
            stored, working = self._elements(name, layout.storage), self._elements(name, layout.working_copy)
            if working > stored or (itemsize < 4 and name in blueprint.trained):
                total += itemsize * working
            whole = self._elements(name, functools.partial(layout.storage, over_fsdp=False))
            if self.engine.kernels.fp8 and spec.role == "projection" and self.remat == "none":
                total += whole  # rounded for the forward pass, and kept for the backward one
            if whole > working:
                # A table is gathered whole, and layers two at a time: one in use and one on its way.
                share = 2 * self._size("pipeline") / spec.shape[0] if spec.axes[0] == "layers" else 1
                total += itemsize * whole * share
        return total

    def _gradients(self) -> tuple[float, float]:
        """The float32 sums over passes and over a pipeline's ticks, and the gradient of one pass."""
        blueprint, layout = self.engine.blueprint, self.layout
        summed = sum(self._elements(name, layout.gradient_sum) for name in blueprint.trained)
        working = {name: self._elements(name, layout.working_copy) for name in blueprint.trained}
        sums = 4 * summed * (self.batch_shape[0] > 1) + 4 * sum(working.values()) * (self._size("pipeline") > 1)
        return sums, sum(count * (self._itemsize if blueprint.is_cast(name) else 4) for name, count in working.items())

    def _activations(self) -> float:
        stepped, T = self.engine.recipe.blueprint, self.engine.seq_len
        model, execution = stepped.settings, stepped.execution
        tensor, stages = self._size("tensor"), self._size("pipeline")
        D, F = model.hidden_size / tensor, model.mlp_size / tensor
        Q, KV = model.num_heads * model.head_size / tensor, 2 * model.num_kv_heads * model.head_size / tensor
        # Numbers for each token. The two norms' outputs are whole, and only the gradients of weights need them.
        everything = 2 * D + 2 * Q + KV + 2 * F + (0 if execution.lora.rank else 2 * D * tensor + F)
        if "rms_norm" in execution.fused and not execution.lora.rank:  # it keeps its output in place of its input
            everything -= 2 * D
        if not execution.unroll:  # a loop also keeps the intermediates that would otherwise be fused away
            everything += 8 * D + 3 * F
        scores = model.num_heads / tensor * 12 / self._itemsize
        if execution.attention == "reference" or (execution.attention == "blockwise" and T <= QUERY_BLOCK):
            everything += scores * T
        kept = {"none": everything, "keep_matmuls": 2 * D + Q + KV + 2 * F, "keep_qkv": 2 * D + Q + KV, "full": D}
        at_work = 2 * F + (0 if self.remat == "none" else everything)
        at_work += scores * QUERY_BLOCK * (execution.attention == "blockwise")
        microbatches = (self.layout.settings.pipeline_microbatches or self._rows) if stages > 1 else 1
        layers = model.num_layers / stages * (microbatches + stages - 1)
        return self._itemsize * self._rows / microbatches * T * (layers * kept[self.remat] + at_work)

    def _logits(self, chunks: int) -> float:
        """They and their gradient. Chunks also sum the head's gradient in float32."""
        model = self.engine.blueprint.settings
        vocabulary = model.vocab_size / self._size("tensor") / self._size("pipeline")
        head_sum = 4 * vocabulary * model.hidden_size * (chunks > 1)
        return 2 * self._itemsize * self._rows * self.engine.seq_len * vocabulary / chunks + head_sum
