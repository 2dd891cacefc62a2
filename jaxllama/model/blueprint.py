"""A model without its weights.

Everything outside this package holds weights as a flat dictionary whose names are ours, so that neither the
optimizer nor a checkpoint depends on Flax's types.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllama.kernels import fp8
from jaxllama.kernels.fp8_rounding import round_kernel
from jaxllama.model.execution import Execution
from jaxllama.model.layers import Projection
from jaxllama.model.llama import Llama
from jaxllama.model.settings import ModelSettings
from jaxllama.model.streaming import Streamed
from jaxllama.parallel import offload
from jaxllama.parallel.layout import Axes

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    axes: Axes
    role: str  # one of those in `optim/groups.py`, such as "projection" or "norm". Rank cannot tell.
    dtype: str = "float32"  # the precision of the model's matmuls
    part: int = 0  # if the matrix is several side by side, the number of columns in each


def _named_params(model: Llama) -> dict[str, Any]:
    return {".".join(map(str, path)): param for path, param in nnx.to_flat_state(nnx.state(model))}


def _stacked(weight: Any) -> Any:
    """Rounded layers lie apart, since XLA would copy each out of a stack. This one cancels against their unrolling."""
    if not isinstance(weight, fp8.Kernel):
        return weight
    return weight._replace(rounded=jax.tree.map(lambda *layers: jnp.stack(layers), *weight.rounded))


class Blueprint:
    def __init__(self, settings: ModelSettings, execution: Execution) -> None:
        self.settings = settings
        self.execution = execution
        self.abstract = abstract = jax.eval_shape(self._create, jax.ShapeDtypeStruct((), "uint32"))
        self.specs = {name: self._spec(name, param) for name, param in _named_params(abstract).items()}
        self.trained = {
            name: spec
            for name, spec in self.specs.items()
            if spec.role in ("adapter", "token") or not execution.lora.rank
        }
        self._graph, state = nnx.split(abstract)
        self._params = list(nnx.to_flat_state(state))

    def _spec(self, name: str, param: Any) -> WeightSpec:
        axes = ("layers",) * name.startswith("blocks.") + param.axes
        return WeightSpec(param.shape, axes, param.role, self.execution.dtype, getattr(param, "part", 0))

    def _create(self, seed: jax.Array) -> Llama:
        return Llama(self.settings, self.execution, nnx.Rngs(jax.random.key(seed)))

    def initialize(self, seed: jax.Array) -> Weights:
        return {name: param[...] for name, param in _named_params(self._create(seed)).items()}

    def assemble(self, weights: Weights) -> Llama:
        named = zip(self.specs, self._params, strict=True)
        filled = [(path, old.replace(_stacked(weights[name]))) for name, (path, old) in named]
        return nnx.merge(self._graph, nnx.from_flat_state(filled))

    def is_cast(self, name: str) -> bool:
        """Whether a weight is computed with in half precision.

        The embedding is not: its gradient is a running sum over a token's occurrences, which bfloat16 would round away.
        """
        return self.specs[name].role in ("projection", "head", "adapter")

    def frozen_dtype(self, name: str) -> str:
        """For a weight that is not trained, and so needs no float32 master copy."""
        return "float32" if self.specs[name].role in ("norm", "bias", "router") else self.execution.dtype

    def compute_copy(self, weights: Weights) -> dict[str, Any]:
        """What `assemble` takes. Where one is not an array, its `carrier` takes the gradient."""
        streamed = {
            name: Streamed(jnp.zeros(weight.shape, self.execution.dtype), weight)
            for name, weight in weights.items()
            if self.execution.streams and offload.is_traced_on_host(weight)
        }
        rest = {name: weight for name, weight in weights.items() if name not in streamed}
        return streamed | offload.map_fetched(self._for_compute, rest)

    def is_rounded_once(self, name: str) -> bool:
        """Only `Projection` itself knows what to do with such a weight."""
        *path, own_name = name.split(".")
        if not (self.execution.rounds_once and name in self.trained and own_name == "kernel"):
            return False
        return type(functools.reduce(getattr, path, self.abstract)) is Projection

    def _for_compute(self, name: str, weight: jax.Array) -> Any:
        if self.is_rounded_once(name):  # with a float32 gradient, which cuBLAS can add to a sum
            axes, is_fused = self.specs[name].axes[1:], "fp8" in self.execution.fused
            layers = [round_kernel(layer, axes, fused=is_fused) for layer in jnp.unstack(weight)]
            return fp8.Kernel(jnp.zeros(weight.shape), layers)
        return weight.astype(self.execution.dtype) if self.is_cast(name) else weight

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs.values())

    @property
    def active_count(self) -> int:
        """Of the parameters, those that one token uses."""
        return sum(map(self._active, self.specs.values()))

    def _active(self, spec: WeightSpec) -> int:
        count, model = math.prod(spec.shape), self.settings
        return count // model.num_experts * model.experts_per_token if "experts" in spec.axes else count

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, as in the PaLM paper: attention counts in full, and recomputation not at all."""
        model = self.settings
        projections = sum(self._active(spec) for spec in self.specs.values() if spec.role in ("projection", "router"))
        attention = 2 * model.num_heads * model.head_size * sum(model.counted_keys(seq_len))
        passes = 2 if self.execution.lora.rank else 3  # a frozen matrix needs no gradient of its own
        return 2 * passes * (projections + model.vocab_size * model.hidden_size) + 6 * attention
