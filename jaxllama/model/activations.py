"""The gate's function in each GLU variant (Shazeer, 2020). They are handed `jax.nn`, so that settings can list them."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Activation(NamedTuple):
    apply: Callable[[Any, Any], Any]
    hugging_face_name: str


ACTIVATIONS = {
    "swiglu": Activation(lambda nn, gate: nn.silu(gate), "silu"),
    "geglu": Activation(lambda nn, gate: nn.gelu(gate, approximate=False), "gelu"),
    "reglu": Activation(lambda nn, gate: nn.relu(gate), "relu"),
    "liglu": Activation(lambda nn, gate: gate, "linear"),
}
