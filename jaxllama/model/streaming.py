"""Weights that stay in the host's memory, and come to the device a layer at a time."""

from typing import Any, NamedTuple

import jax

from jaxllama.kernels.carrier import in_place_of
from jaxllama.parallel import offload
from jaxllama.parallel.layout import is_sharded


class Streamed(NamedTuple):
    carrier: Any  # in the compute precision. It is never read, and so takes no memory, but it takes the gradient
    stack: Any


def _is_streamed(node: Any) -> bool:
    return isinstance(node, Streamed)


def separate(blocks: Any) -> tuple[Any, list[jax.Array | None]]:
    """The blocks with carriers for weights, and for each array of those its stack on the host, if it has one.

    A stack must stay whole until it is fetched from: the compiler would have the host cut it.
    """
    carried = jax.tree.map(lambda node: node.carrier if _is_streamed(node) else node, blocks, is_leaf=_is_streamed)
    return carried, [node.stack if _is_streamed(node) else None for node in jax.tree.leaves(blocks, _is_streamed)]


def fetch(block: Any, stacks: list[jax.Array | None], number: jax.Array, stream: Any) -> tuple[Any, Any]:
    """A layer's input, and that layer of what `separate` was given."""
    layers = [None if stack is None else offload.read(stack, number, 1) for stack in stacks]
    # Without a barrier, a kernel would do the copying. One GPU would also wait for the copy as soon as it had asked,
    # so there the barrier holds the input too. On a mesh that would hold back the gathers.
    if jax.tree.leaves(layers):
        layers, held = jax.lax.optimization_barrier((layers, None if is_sharded() else stream))
        stream = held or stream
    arrays, structure = jax.tree.flatten(block)
    pairs = zip(arrays, layers, strict=True)
    filled = [old if layer is None else in_place_of(old, layer[0].astype(old.dtype)) for old, layer in pairs]
    return stream, jax.tree.unflatten(structure, filled)
