"""Our weights under Hugging Face's names and layouts."""

from collections.abc import Iterable, Iterator

import numpy as np

_WHOLE = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.gain": "model.norm.weight",
    "head": "lm_head.weight",
}
_PER_LAYER = {
    "blocks.attention_norm.gain": "input_layernorm",
    "blocks.attention.query.kernel": "self_attn.q_proj",
    "blocks.attention.key.kernel": "self_attn.k_proj",
    "blocks.attention.value.kernel": "self_attn.v_proj",
    "blocks.attention.output.kernel": "self_attn.o_proj",
    "blocks.mlp_norm.gain": "post_attention_layernorm",
    "blocks.mlp.gate.kernel": "mlp.gate_proj",
    "blocks.mlp.up.kernel": "mlp.up_proj",
    "blocks.mlp.down.kernel": "mlp.down_proj",
}


def to_hugging_face(name: str, slices: Iterable[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors of one weight, which comes in consecutive slices along its first axis."""
    if name in _WHOLE:
        yield _WHOLE[name], np.concatenate(list(slices))
        return
    for index, layer in enumerate(layer for layers in slices for layer in layers):
        # torch keeps a matrix as [out, in]. safetensors would write a transposed view in its original order.
        yield f"model.layers.{index}.{_PER_LAYER[name]}.weight", np.ascontiguousarray(layer.T)
