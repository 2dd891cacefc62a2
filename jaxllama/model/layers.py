"""The layers that own weights. Each weight names its logical axes and its role."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllama.kernels.matmul import matmul
from jaxllama.model.settings import ModelSettings
from jaxllama.parallel.layout import constrain


class Projection(nnx.Module):
    """Every weight matmul in a block."""

    def __init__(self, shape: tuple[int, int], axes: tuple[str, str], std: float, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(std * jax.random.normal(rngs(), shape), axes=axes, role="projection")
        self.output_axis = axes[1]

    def __call__(self, x: jax.Array) -> jax.Array:
        return constrain(matmul(x, self.kernel[...]), "batch", "length", self.output_axis)


class RMSNorm(nnx.Module):
    def __init__(self, settings: ModelSettings) -> None:
        self.gain = nnx.Param(jnp.ones(settings.hidden_size), axes=(None,), role="norm")
        self.eps = settings.norm_eps

    @jax.named_scope("rms_norm")
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        wide_BTD = x_BTD.astype(jnp.float32)
        scale_BT1 = jax.lax.rsqrt(jnp.mean(wide_BTD**2, axis=-1, keepdims=True) + self.eps)
        return (wide_BTD * scale_BT1 * self.gain[...]).astype(x_BTD.dtype)


class LayerNorm(nnx.Module):
    """For the embedding alone, as in BLOOM and Open-Llama, which both fix its epsilon."""

    def __init__(self, settings: ModelSettings) -> None:
        self.gain = nnx.Param(jnp.ones(settings.hidden_size), axes=(None,), role="norm")
        self.bias = nnx.Param(jnp.zeros(settings.hidden_size), axes=(None,), role="norm")

    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        return jax.nn.standardize(x_BTD, epsilon=1e-5) * self.gain[...] + self.bias[...]


def token_table(settings: ModelSettings, role: str, init: str, rngs: nnx.Rngs) -> nnx.Param:
    """One vector per token, for the embedding or the output head."""
    initializers = {
        "normal": jax.nn.initializers.normal(settings.init_std),
        "xavier_normal": jax.nn.initializers.variance_scaling(1, "fan_avg", "normal"),  # torch's is not truncated
        "xavier_uniform": jax.nn.initializers.xavier_uniform(),
    }
    table_VD = initializers[init](rngs(), (settings.vocab_size, settings.hidden_size))
    return nnx.Param(table_VD, axes=("vocab", "width"), role=role)
