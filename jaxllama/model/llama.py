"""The Llama architecture (Touvron et al., 2023), with grouped-query attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxllama.kernels.attention import Pattern, attend, attend_to_cache
from jaxllama.kernels.dropout import dropout, split_each
from jaxllama.model import positions
from jaxllama.model.layers import LayerNorm, Projection, RMSNorm, token_table
from jaxllama.model.settings import LoraSettings, ModelSettings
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
    """How the model is computed and adapted. None of it changes the base weights' shapes or meaning."""

    dtype: str = "float32"
    attention: str = "reference"
    unroll: bool = False
    lora: LoraSettings = field(default_factory=LoraSettings)


class Context(NamedTuple):
    """What every layer needs to know about the rows."""

    rotate: Callable[[jax.Array], jax.Array]
    pattern: Pattern
    places_BT: jax.Array
    prefix_lengths_B: jax.Array | None = None  # while decoding


Cache = tuple[jax.Array, jax.Array] | None  # the keys and values so far


class Attention(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        D, E, std = settings.hidden_size, settings.head_size, settings.init_std
        H, K = settings.num_heads, settings.num_kv_heads
        self.query = Projection("q", (D, H * E), ("width", "heads"), std, execution.lora, rngs)
        self.key = Projection("k", (D, K * E), ("width", "heads"), std, execution.lora, rngs)
        self.value = Projection("v", (D, K * E), ("width", "heads"), std, execution.lora, rngs)
        self.output = Projection("o", (H * E, D), ("heads", "width"), std, execution.lora, rngs)
        self.head_size = E
        self.kernel = execution.attention
        self.dropout_rate = settings.attention_dropout

    @jax.named_scope("attention")
    def __call__(
        self, x_BTD: jax.Array, context: Context, keys_B: jax.Array | None, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        B, T, _ = x_BTD.shape
        q_BTHE = context.rotate(self.query(x_BTD, keys_B).reshape(B, T, -1, self.head_size))
        k_BSKE = context.rotate(self.key(x_BTD, keys_B).reshape(B, T, -1, self.head_size))
        v_BSKE = self.value(x_BTD, keys_B).reshape(B, T, -1, self.head_size)
        q_BTHE, k_BSKE, v_BSKE = (checkpoint_name(x, "qkv") for x in (q_BTHE, k_BSKE, v_BSKE))
        if cache is None:
            pattern = context.pattern._replace(dropout_keys_BH=split_each(keys_B, q_BTHE.shape[2]))
            mixed_BTHE = attend(self.kernel, q_BTHE, k_BSKE, v_BSKE, pattern, self.dropout_rate)
        else:
            slots = (jnp.arange(B)[:, None], context.places_BT)
            cache = (cache[0].at[slots].set(k_BSKE), cache[1].at[slots].set(v_BSKE))
            slopes_H = context.pattern.alibi_slopes_H
            mixed_BTHE = attend_to_cache(q_BTHE, *cache, context.places_BT, context.prefix_lengths_B, slopes_H)
        return checkpoint_name(self.output(mixed_BTHE.reshape(B, T, -1), keys_B), "attention_output"), cache


class MLP(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        D, F, std = settings.hidden_size, settings.mlp_size, settings.init_std
        self.gate = Projection("gate", (D, F), ("width", "mlp"), std, execution.lora, rngs)
        self.up = Projection("up", (D, F), ("width", "mlp"), std, execution.lora, rngs)
        self.down = Projection("down", (F, D), ("mlp", "width"), std, execution.lora, rngs)
        self.activation = ACTIVATIONS[settings.activation]
        self.dropout_rate = settings.hidden_dropout

    @jax.named_scope("mlp")
    def __call__(self, x_BTD: jax.Array, keys_B: jax.Array | None) -> jax.Array:
        hidden_BTF = self.activation(self.gate(x_BTD, keys_B)) * self.up(x_BTD, keys_B)
        return dropout(self.down(hidden_BTF, keys_B), self.dropout_rate, keys_B)


class Block(nnx.Module):
    def __init__(self, settings: ModelSettings, execution: Execution, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(settings)
        self.attention = Attention(settings, execution, rngs)
        self.mlp_norm = RMSNorm(settings)
        self.mlp = MLP(settings, execution, rngs)

    def __call__(
        self, x_BTD: jax.Array, context: Context, keys_B: jax.Array | None, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        attention_keys_B, mlp_keys_B = (None, None) if keys_B is None else jax.vmap(jax.random.split, 0, 1)(keys_B)
        attended_BTD, cache = self.attention(self.attention_norm(x_BTD), context, attention_keys_B, cache)
        x_BTD += attended_BTD
        return x_BTD + self.mlp(self.mlp_norm(x_BTD), mlp_keys_B), cache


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
        context = Context(rotate, Pattern(segments_BT, in_prefix_BT, slopes_H), positions_BT)
        drops = settings.hidden_dropout or settings.attention_dropout or self.execution.lora.dropout
        keys_LB = split_each(dropout_keys_B, settings.num_layers).T if drops and dropout_keys_B is not None else None  # type: ignore[union-attr]
        return self._run(tokens_BT, context, (keys_LB, None), settings.remat)[0]

    def decode(
        self, tokens_BT: jax.Array, places_BT: jax.Array, prefix_lengths_B: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Hidden states for tokens that go at these places of the cache, and the cache with them in it."""
        rotate, slopes_H = positions.ENCODINGS[self.settings.position](places_BT, self.settings)
        context = Context(rotate, Pattern(alibi_slopes_H=slopes_H), places_BT, prefix_lengths_B)
        return self._run(tokens_BT, context, (None, cache), "none")

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        shape = (self.settings.num_layers, rows, capacity, self.settings.num_kv_heads, self.settings.head_size)
        return jnp.zeros(shape, self.execution.dtype), jnp.zeros(shape, self.execution.dtype)

    def _run(self, tokens_BT: jax.Array, context: Context, per_layer: tuple, remat: str) -> tuple[jax.Array, Cache]:
        x_BTD = constrain(self.embedding[...][tokens_BT], "batch", "length", "width")
        x_BTD = (self.embedding_norm(x_BTD) if self.embedding_norm else x_BTD).astype(self.execution.dtype)
        x_BTD, cache = run_stack(self.blocks, x_BTD, context, per_layer, remat=remat, unroll=self.execution.unroll)
        return self.final_norm(x_BTD), cache

    @property
    def head_VD(self) -> jax.Array:
        return (self.embedding if self.head is None else self.head)[...]
