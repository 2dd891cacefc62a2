"""The Llama architecture (Touvron et al., 2023), with grouped-query attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxllama.kernels.attention import Pattern, attend
from jaxllama.kernels.dropout import dropout, split_each
from jaxllama.model import positions
from jaxllama.model.layers import LayerNorm, Projection, RMSNorm, token_table
from jaxllama.model.settings import ModelSettings
from jaxllama.model.stack import run_stack
from jaxllama.parallel.layout import constrain

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": functools.partial(jax.nn.gelu, approximate=False),
    "reglu": jax.nn.relu,
    "liglu": lambda gate: gate,
}


@dataclass(frozen=True)
class Execution:
    """How the model is computed. None of it changes the weights' shapes or meaning."""

    dtype: str = "float32"
    attention: str = "reference"
    unroll: bool = False


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    rotate: Callable[[jax.Array], jax.Array]
    pattern: Pattern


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
        self.dropout_rate = settings.attention_dropout

    @jax.named_scope("attention")
    def __call__(self, x_BTD: jax.Array, context: Context, keys_B: jax.Array | None) -> jax.Array:
        B, T, _ = x_BTD.shape
        q_BTHE = context.rotate(self.query(x_BTD).reshape(B, T, -1, self.head_size))
        k_BSKE = context.rotate(self.key(x_BTD).reshape(B, T, -1, self.head_size))
        v_BSKE = self.value(x_BTD).reshape(B, T, -1, self.head_size)
        q_BTHE, k_BSKE, v_BSKE = (checkpoint_name(x, "qkv") for x in (q_BTHE, k_BSKE, v_BSKE))
        pattern = context.pattern._replace(dropout_keys_BH=split_each(keys_B, q_BTHE.shape[2]))
        mixed_BTHE = attend(self.kernel, q_BTHE, k_BSKE, v_BSKE, pattern, self.dropout_rate)
        return checkpoint_name(self.output(mixed_BTHE.reshape(B, T, -1)), "attention_output")


class MLP(nnx.Module):
    def __init__(self, settings: ModelSettings, rngs: nnx.Rngs) -> None:
        D, F, std = settings.hidden_size, settings.mlp_size, settings.init_std
        self.gate = Projection((D, F), ("width", "mlp"), std, rngs)
        self.up = Projection((D, F), ("width", "mlp"), std, rngs)
        self.down = Projection((F, D), ("mlp", "width"), std, rngs)
        self.activation = ACTIVATIONS[settings.activation]
        self.dropout_rate = settings.hidden_dropout

    @jax.named_scope("mlp")
    def __call__(self, x_BTD: jax.Array, keys_B: jax.Array | None) -> jax.Array:
        hidden_BTF = self.activation(self.gate(x_BTD)) * self.up(x_BTD)
        return dropout(self.down(hidden_BTF), self.dropout_rate, keys_B)


class Block(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(settings)
        self.attention = Attention(settings, execution, rngs)
        self.mlp_norm = RMSNorm(settings)
        self.mlp = MLP(settings, rngs)

    def __call__(self, x_BTD: jax.Array, context: Context, keys_B: jax.Array | None) -> jax.Array:
        attention_keys_B, mlp_keys_B = (None, None) if keys_B is None else jax.vmap(jax.random.split, 0, 1)(keys_B)
        x_BTD += self.attention(self.attention_norm(x_BTD), context, attention_keys_B)
        return x_BTD + self.mlp(self.mlp_norm(x_BTD), mlp_keys_B)


class Llama(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.execution = execution
        self.embedding = token_table(settings, "embedding", settings.embedding_init, rngs)
        self.embedding_norm = LayerNorm(settings) if settings.embedding_norm else None
        layer_keys = jax.random.split(rngs(), settings.num_layers)
        self.blocks = jax.vmap(lambda key: Block(settings, execution, nnx.Rngs(key)))(layer_keys)
        self.final_norm = RMSNorm(settings)
        self.head = None if settings.tie_embeddings else token_table(settings, "head", "normal", rngs)

    def __call__(
        self,
        tokens_BT: jax.Array,
        positions_BT: jax.Array | None = None,
        segments_BT: jax.Array | None = None,
        in_prefix_BT: jax.Array | None = None,
        dropout_keys_B: jax.Array | None = None,
    ) -> jax.Array:
        """Returns hidden states. The loss applies `head_VD`, so that it can choose how many logits to hold."""
        settings = self.settings
        if positions_BT is None:
            positions_BT = jnp.arange(tokens_BT.shape[1])[None]
        rotate, slopes_H = positions.ENCODINGS[settings.position](positions_BT, settings)
        context = Context(rotate, Pattern(segments_BT, in_prefix_BT, slopes_H))
        drops = settings.hidden_dropout or settings.attention_dropout
        keys_BL = split_each(dropout_keys_B if drops else None, settings.num_layers)

        x_BTD = constrain(self.embedding[...][tokens_BT], "batch", "length", "width")
        x_BTD = (self.embedding_norm(x_BTD) if self.embedding_norm else x_BTD).astype(self.execution.dtype)
        x_BTD = run_stack(self.blocks, x_BTD, context, keys_BL, remat=settings.remat, unroll=self.execution.unroll)
        return self.final_norm(x_BTD)

    @property
    def head_VD(self) -> jax.Array:
        return (self.embedding if self.head is None else self.head)[...]
