"""The layers that own weights. Each weight names its logical axes and its role."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxllama.common.errors import require
from jaxllama.kernels.dropout import dropout, fold_each
from jaxllama.kernels.fp8 import Kernel, Product, fp8_matmul, prepare
from jaxllama.kernels.matmul import matmul
from jaxllama.kernels.qk_norm import fused_qk_norm
from jaxllama.kernels.rms_norm import fused_rms_norm, rms_norm
from jaxllama.kernels.rope import Rotation, rotate
from jaxllama.model.execution import Execution
from jaxllama.model.settings import LORA_TARGETS, LoraSettings, ModelSettings
from jaxllama.parallel.layout import constrain


def recomputed(function: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Keeps only the inputs of something cheap for the backward pass.

    The compiler would see to that itself, but not across the barriers in `pacing.py`.
    """
    return jax.checkpoint(function, prevent_cse=False, static_argnums=static_argnums)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """In float32, since bfloat16 would round the factor itself. A factor of 1 adds nothing to the program."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class Projection(nnx.Module):
    """Every weight matmul in a block, with its LoRA adapter (Hu et al., 2021) if it has one."""

    def __init__(
        self,
        target: str,
        shape: tuple[int, int],
        axes: tuple[str, str],
        std: float,
        execution: Execution,
        rngs: nnx.Rngs,
        part: int = 0,
        has_bias: bool = False,
    ) -> None:
        key, lora = rngs(), execution.lora
        self.kernel = nnx.Param(std * jax.random.normal(key, shape), axes=axes, role="projection", part=part)
        self.has_bias = has_bias
        if has_bias:
            self.bias = nnx.Param(jnp.zeros(shape[1]), axes=axes[1:], role="bias")
        self.output_axes = ("batch", "sequence" if axes[1] == "width" else "length", axes[1])
        self.in_fp8 = Product(*axes, fused="fp8" in execution.fused) if execution.fp8 else None
        self.lora = lora if lora.rank and target in lora.chosen else None
        self.salt = list(LORA_TARGETS).index(target)  # so that each adapter drops other inputs
        if self.lora:  # as in PEFT: the second factor is zero, so the model starts unchanged
            bound = shape[0] ** -0.5
            first = jax.random.uniform(jax.random.fold_in(key, 1), (shape[0], lora.rank), minval=-bound, maxval=bound)
            self.lora_a = nnx.Param(first, axes=(axes[0], None), role="adapter")
            self.lora_b = nnx.Param(jnp.zeros((lora.rank, shape[1])), axes=(None, axes[1]), role="adapter")

    @property
    def extras(self) -> list[str]:
        """What makes this more than `x @ kernel`. Other weights and subclasses count by themselves."""
        own_call = ["its own __call__"] * (type(self).__call__ is not Projection.__call__)
        others = [name for name, value in vars(self).items() if isinstance(value, nnx.Variable | nnx.Module)]
        return [name for name in others if name != "kernel"] + own_call

    @property
    def matrix(self) -> Any:
        """For a fused kernel that does the matmul itself."""
        require(not self.extras, f"a fused kernel would leave out {self.extras}; set model.fused_kernels=False")
        return self._operand()

    def _operand(self) -> Any:
        kernel = self.kernel.get_value()
        return prepare(self.in_fp8, kernel) if self.in_fp8 and not isinstance(kernel, Kernel) else kernel

    def __call__(self, x: jax.Array, keys_B: jax.Array | None) -> jax.Array:
        """Whatever is added here without a weight must be named in `extras`."""
        y = fp8_matmul(self.in_fp8, x, self._operand()) if self.in_fp8 else matmul(x, self._operand())
        if self.has_bias:  # in float32, since its gradient is a sum over all tokens
            y = (y + self.bias[...]).astype(y.dtype)
        if self.lora:
            own_keys_B = fold_each(keys_B, 2**30 + self.salt)
            narrow = matmul(dropout(x, self.lora.dropout, own_keys_B), self.lora_a[...])
            y += matmul(self.lora.scale * narrow, self.lora_b[...])
        return checkpoint_name(constrain(y, *self.output_axes), "matmul")


_plain_rms_norm = recomputed(rms_norm, static_argnums=(0,))


class RMSNorm(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution) -> None:
        self.gain = nnx.Param(jnp.ones(settings.hidden_size), axes=(None,), role="norm")
        self.eps = settings.norm_eps
        self.normalize = fused_rms_norm if "rms_norm" in execution.fused else _plain_rms_norm

    @jax.named_scope("rms_norm")
    def __call__(self, x_BTD: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The residual and its norm. Each device normalizes its part of the sequence, and matmuls get all of it."""
        x_BTD, y_BTD = self.normalize(self.eps, constrain(x_BTD, "batch", "sequence", "width"), self.gain[...])
        return x_BTD, constrain(constrain(y_BTD, "batch", "sequence", "width"), "batch", "length", "width")


class HeadNorm(nnx.Module):
    """For queries or keys: over each head with a gain that they share, or over all together. RoPE follows it."""

    def __init__(self, settings: ModelSettings, execution: Execution, heads: int) -> None:
        size = settings.head_size * (heads if settings.qk_norm_all_heads else 1)
        self.gain = nnx.Param(jnp.ones(size), axes=(None,), role="norm")
        self.eps, self.is_fused = settings.norm_eps, "qk_norm" in execution.fused

    @jax.named_scope("qk_norm")
    def __call__(self, x_BTHE: jax.Array, rotation: Rotation | None) -> jax.Array:
        gain = self.gain[...]
        if self.is_fused and rotation:
            return fused_qk_norm(self.eps, x_BTHE, gain, rotation)
        _, normalized = _plain_rms_norm(self.eps, x_BTHE.reshape(*x_BTHE.shape[:2], -1, len(gain)), gain)
        return rotate(normalized.reshape(x_BTHE.shape), rotation)


class LayerNorm(nnx.Module):
    """For the embedding alone, as in BLOOM and Open-Llama, which both fix its epsilon."""

    def __init__(self, settings: ModelSettings) -> None:
        self.gain = nnx.Param(jnp.ones(settings.hidden_size), axes=(None,), role="norm")
        self.bias = nnx.Param(jnp.zeros(settings.hidden_size), axes=(None,), role="norm")

    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        return jax.nn.standardize(x_BTD.astype(jnp.float32), epsilon=1e-5) * self.gain[...] + self.bias[...]


def token_table(settings: ModelSettings, role: str, init: str, std: float, rngs: nnx.Rngs) -> nnx.Param:
    """One vector per token, for the embedding or the output head."""
    initializers = {
        "normal": jax.nn.initializers.normal(std),
        "xavier_normal": jax.nn.initializers.variance_scaling(1, "fan_avg", "normal"),  # torch's is not truncated
        "xavier_uniform": jax.nn.initializers.xavier_uniform(),
    }
    table_VD = initializers[init](rngs(), (settings.vocab_size, settings.hidden_size))
    return nnx.Param(table_VD, axes=("vocab", "width"), role=role)


def token_rows(table: nnx.Param | None, lora: LoraSettings) -> nnx.Param | None:
    """Stand in for the new tokens' rows of a table that LoRA freezes, as PEFT's trainable tokens do."""
    if table is None or not (lora.rank and lora.token_rows):
        return None
    return nnx.Param(table[lora.token_rows.start : lora.token_rows.stop], axes=(None, "width"), role="token")
