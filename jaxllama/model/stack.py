"""Runs blocks whose weights are stacked along a leading layer axis."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllama.model import streaming
from jaxllama.model.execution import Execution
from jaxllama.model.layer_kinds import Kind, Kinds
from jaxllama.model.pacing import run_paced
from jaxllama.parallel.layout import as_stored, is_sharded

_policies = jax.checkpoint_policies
# What each policy keeps of a block for the backward pass; the rest is computed again.
_KEPT = {
    "keep_matmuls": _policies.save_only_these_names("matmul"),
    "keep_qkv": _policies.save_only_these_names("qkv", "attention_output"),
    "full": _policies.nothing_saveable,
}


def run_stack(
    blocks: Any,
    stream: Any,
    context: Any,
    numbers_L: jax.Array,
    kinds: Sequence[Kind],
    cache: Any,
    execution: Execution,
    stages: int,
) -> tuple[Any, Any]:
    """Applies `block(stream, context, its number, its cache, its kind)` for a stage's layers, and stacks the caches."""
    runs = execution.remat.runs(len(numbers_L), stages) if cache is None else [("none", len(numbers_L))]
    policies = [policy for policy, count in runs for _ in range(count)]
    blocks, stacks = streaming.separate(blocks)
    # Not a pipeline's stages: JAX cannot trace a custom gradient around `shard_map` once their `vmap` has returned.
    if execution.unroll and (is_sharded() or execution.streams) and cache is None and stages == 1:
        traced_once = {policy: jax.jit(_layer(policy, _INPUT_ONLY, execution.gathers_layers)) for policy, _ in runs}
        each = enumerate(zip(_unstack(blocks), kinds, strict=True))
        own = [((block, np.int32(number), None, Kinds.of([kind])), stacks) for number, (block, kind) in each]
        waits = execution.gathers_layers or execution.streams
        return run_paced([traced_once[name] for name in policies], waits, stream, own, context), None
    unroll = execution.unroll and not execution.streams  # nothing would stop it from fetching all the layers at once

    def step(policy: str) -> Callable[..., Any]:
        # A rolled loop already stops the compiler from merging the recomputation with the original.
        layer = _layer(policy, unroll and _INPUT_ONLY)
        return lambda stream, own: layer(context, stream, (own, stacks))

    layers = {policy: step(policy) for policy, _ in runs}
    loops = _loops(policies, kinds, by_kind=unroll and cache is None)
    parts = _split((blocks, numbers_L, cache), [len(own_kinds) for _, own_kinds in loops])
    for (policy, own_kinds), part in zip(loops, parts, strict=True):
        stream, cache = jax.lax.scan(layers[policy], stream, (*part, Kinds.of(own_kinds)), unroll=unroll)
    return stream, cache


def _loops(policies: Sequence[str], kinds: Sequence[Kind], *, by_kind: bool) -> list[tuple[str, list[Kind]]]:
    """The policy and the layers of each loop.

    A rolled loop branches on the kind, since cutting its stack would copy the weights. Unrolled layers need no branch.
    """
    groups = itertools.groupby(zip(policies, kinds, strict=True), lambda layer: (layer[0], by_kind and layer[1]))
    return [(policy, [kind for _, kind in layers]) for (policy, _), layers in groups]


# A barrier on the weights too would copy them out of their stack, and hold back their gathers.
_INPUT_ONLY = (False, True, False)


def _layer(policy: str, prevent_cse: Any, gathers: bool = False) -> Callable[..., tuple[Any, Any]]:
    def layer(context: Any, stream: Any, own: tuple[Any, ...]) -> tuple[Any, Any]:
        (block, number, *rest), stacks = own
        stream, block = streaming.fetch(block, stacks, number, stream)  # here, so that remat fetches it again
        return (_still_split(block) if gathers else block)(stream, context, number, *rest)

    return layer if policy == "none" else jax.checkpoint(layer, policy=_KEPT[policy], prevent_cse=prevent_cse)


def _still_split(block: Any) -> Any:
    """Or a kernel's wish for a whole weight would spread back, and it would stay gathered until the backward pass."""

    def split(param: nnx.Param) -> Any:
        return param.replace(as_stored(param[...], param.axes))

    return jax.tree.map(split, block, is_leaf=lambda node: isinstance(node, nnx.Param))


def _pieces(cut: Callable[[jax.Array], Sequence[jax.Array]], stacks: Any) -> list[Any]:
    arrays, structure = jax.tree.flatten(stacks)
    return [jax.tree.unflatten(structure, piece) for piece in zip(*map(cut, arrays), strict=True)]


def _split(stacks: Any, counts: list[int]) -> list[Any]:
    return _pieces(lambda stack: jax.lax.split(stack, counts), stacks) if len(counts) > 1 else [stacks]


_unstack = functools.partial(_pieces, jnp.unstack)
