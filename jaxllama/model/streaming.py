"""Weights that stay in the host's memory, and come to the device a layer at a time."""

from typing import Any, NamedTuple

import jax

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
    nodes, structure = jax.tree.flatten(blocks, _is_streamed)
    carried = structure.unflatten(node.carrier if _is_streamed(node) else node for node in nodes)
    return carried, [node.stack if _is_streamed(node) else None for node in nodes]


def fetch(block: Any, stacks: list[jax.Array | None], number: jax.Array, stream: Any) -> tuple[Any, Any]:
    """A layer's input, and that layer of what `separate` was given."""
    layers = [None if stack is None else offload.read(stack, number, 1) for stack in stacks]
    if is_sharded():  # or a kernel would do the copying. They must not wait for the input, but be gathered before it
        layers = jax.lax.optimization_barrier(layers)
    elif jax.tree.leaves(layers):  # or the GPU would also wait for them as soon as it had asked
        layers, stream = jax.lax.optimization_barrier((layers, stream))
    arrays, structure = jax.tree.flatten(block)
    return stream, structure.unflatten(
        array if layer is None else _in_place_of(array, layer[0].astype(array.dtype))
        for array, layer in zip(arrays, layers, strict=True)
    )


@jax.custom_jvp
def _in_place_of(carrier: jax.Array, values: jax.Array) -> jax.Array:
    return values


_in_place_of.defjvps(lambda tangent, *_: tangent, None)
