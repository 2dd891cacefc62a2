"""Hugging Face's `config.json`."""

from typing import Any

from jaxllama.common.errors import require
from jaxllama.model.settings import ModelSettings, RopeScaling

_SAME_MEANING = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_size": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "init_std": "initializer_range",
    "tie_embeddings": "tie_word_embeddings",
    # transformers 5 would write `rope_parameters`, which 4.57 ignores without a word. Both read this spelling.
    "rope_theta": "rope_theta",
}
_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "liglu": "linear"}


def _rope_scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    llama3 = {
        "low_freq_factor": scaling.low_frequency_factor,
        "high_freq_factor": scaling.high_frequency_factor,
        "original_max_position_embeddings": int(scaling.original_length),
    }
    return {"rope_type": scaling.kind, "factor": scaling.factor, **(llama3 if scaling.kind == "llama3" else {})}


def to_hugging_face(settings: ModelSettings, seq_len: int) -> dict[str, Any]:
    require(
        settings.position == "rope", "Hugging Face's Llama has only RoPE, so it cannot express model.position=alibi"
    )
    require(not settings.embedding_norm, "Hugging Face's Llama has no norm after its embedding (model.embedding_norm)")
    scaling = RopeScaling.parse(settings.rope_scaling)
    # transformers expects a Llama 3 model to reach beyond the length that its scaling starts from.
    reach = int(scaling.original_length * scaling.factor) if scaling and scaling.kind == "llama3" else 0
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(settings, ours) for ours, theirs in _SAME_MEANING.items()},
        "hidden_act": _ACTIVATIONS[settings.activation],
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": _rope_scaling(scaling),
        "max_position_embeddings": max(seq_len, reach),
    }
