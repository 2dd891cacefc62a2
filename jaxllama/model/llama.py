"""The Llama architecture (Touvron et al., 2023), with grouped-query attention."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxllama.kernels.attention import attend
from jaxllama.model.layers import Projection, RMSNorm, token_table
from jaxllama.model.positions import Rotation
from jaxllama.model.settings import ModelSettings
from jaxllama.model.stack import run_stack
from jaxllama.parallel.layout import constrain


@dataclass(frozen=True)
class Execution:
    """How the model is computed. None of it changes the weights' shapes or meaning."""

    dtype: str = "float32"
    attention: str = "reference"
    unroll: bool = False


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    rotation: Rotation
    segments_BT: jax.Array | None


class Attention(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        D, E, std = settings.hidden_size, settings.head_size, settings.init_std
        H, K = settings.num_heads, settings.num_kv_heads
        self.query = Projection((D, H * E), ("width", "heads"), std, rngs)
        self.key = Projection((D, K * E), ("width", "heads"), std, rngs)
        self.value = Projection((D, K * E), ("width", "heads"), std, rngs)
        self.output = Projection((H * E, D), ("heads", "width"), std, rngs)
        self.head_size = E
        self.kernel = execution.attention

    @jax.named_scope("attention")
    def __call__(self, x_BTD: jax.Array, context: Context) -> jax.Array:
        B, T, _ = x_BTD.shape
        q_BTHE = context.rotation.apply(self.query(x_BTD).reshape(B, T, -1, self.head_size))
        k_BSKE = context.rotation.apply(self.key(x_BTD).reshape(B, T, -1, self.head_size))
        v_BSKE = self.value(x_BTD).reshape(B, T, -1, self.head_size)
        q_BTHE, k_BSKE, v_BSKE = (checkpoint_name(x, "qkv") for x in (q_BTHE, k_BSKE, v_BSKE))
        mixed_BTHE = attend(self.kernel, q_BTHE, k_BSKE, v_BSKE, context.segments_BT)
        return checkpoint_name(self.output(mixed_BTHE.reshape(B, T, -1)), "attention_output")


class MLP(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        D, F, std = settings.hidden_size, settings.mlp_size, settings.init_std
        self.gate = Projection((D, F), ("width", "mlp"), std, rngs)
        self.up = Projection((D, F), ("width", "mlp"), std, rngs)
        self.down = Projection((F, D), ("mlp", "width"), std, rngs)

    @jax.named_scope("mlp")
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x_BTD)) * self.up(x_BTD))


class Block(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(settings)
        self.attention = Attention(settings, execution, rngs)
        self.mlp_norm = RMSNorm(settings)
        self.mlp = MLP(settings, rngs)

    def __call__(self, x_BTD: jax.Array, context: Context) -> jax.Array:
        x_BTD += self.attention(self.attention_norm(x_BTD), context)
        return x_BTD + self.mlp(self.mlp_norm(x_BTD))


class Llama(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.execution = execution
        self.embedding = token_table(settings, "embedding", rngs)
        layer_keys = jax.random.split(rngs(), settings.num_layers)
        self.blocks = jax.vmap(lambda key: Block(settings, execution, nnx.Rngs(key)))(layer_keys)
        self.final_norm = RMSNorm(settings)
        if not settings.tie_embeddings:
            self.head = token_table(settings, "head", rngs)

    def __call__(
        self, tokens_BT: jax.Array, positions_BT: jax.Array | None = None, segments_BT: jax.Array | None = None
    ) -> jax.Array:
        """Returns hidden states. The loss applies `head_VD`, so that it can choose how many logits to hold."""
        if positions_BT is None:
            positions_BT = jnp.arange(tokens_BT.shape[1])[None]
        context = Context(Rotation.at(positions_BT, self.settings), segments_BT)
        x_BTD = self.embedding[...][tokens_BT].astype(self.execution.dtype)
        x_BTD = constrain(x_BTD, "batch", "length", "width")
        x_BTD = run_stack(self.blocks, x_BTD, context, remat=self.settings.remat, unroll=self.execution.unroll)
        return self.final_norm(x_BTD)

    @property
    def head_VD(self) -> jax.Array:
        return (self.embedding if self.settings.tie_embeddings else self.head)[...]
