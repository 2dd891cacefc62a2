"""A tokenizer as the files that `AutoTokenizer` reads."""

from typing import Any

from tokenizers import processors

from jaxllama.common import paths
from jaxllama.data.tokenizers.base import Tokenizer


def write(folder: str, tokenizer: Tokenizer, add_bos: bool, max_length: int) -> None:
    converted = tokenizer.to_hugging_face()
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    special: dict[str, Any] = {role: converted.id_to_token(index) for role, index in ids.items() if index is not None}
    # A prompt must start as a training document did, whatever the tokenizer's own habit was.
    start = [special["bos_token"]] if add_bos else []
    converted.post_processor = processors.TemplateProcessing(
        single=[*start, "$A"],
        pair=[*start, "$A", *start, "$B:1"],
        special_tokens=[(token, tokenizer.bos_id) for token in start],
    )
    converted.save(f"{folder}/tokenizer.json")
    config: dict[str, Any] = {
        # The one class that takes tokenizer.json as it is, in transformers 4 and 5 alike.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **special,
        **{key: tokenizer.options[key] for key in ("pad_token", "chat_template") if key in tokenizer.options},
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
    }
    paths.write_json(f"{folder}/tokenizer_config.json", config)
