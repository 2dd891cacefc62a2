"""Checks an export by reading it back as its users will."""

import hashlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllama.common.errors import RunError
from jaxllama.common.host_memory import free_bytes
from jaxllama.data.tokenizers.base import Tokenizer
from jaxllama.hf.tensor_reader import TensorReader

# The kinds of text on which converted tokenizers are known to go wrong.
PROBES = (
    "Hello world",
    " a leading space, and a trailing one ",
    "def f(x):\n    if x:\n\t\treturn  1234567.5\n\n",
    "naïve café 🦙🎉 你好，世界。",
)
_LOGIT_TOLERANCE = 1e-3  # of the largest logit, with both sides in float32 on the same weights


def digest(tensor: np.ndarray) -> str:
    """Of the values in their logical order, whatever their order in memory."""
    summary = hashlib.sha256(f"{tensor.dtype} {tensor.shape}".encode())
    for first in range(0, len(tensor), 1024):
        summary.update(tensor[first : first + 1024].tobytes())
    return summary.hexdigest()


def check_tensors(folder: str, expected: Mapping[str, str]) -> None:
    written = TensorReader(folder)
    for name in sorted({*expected, *written.shapes}):
        if name not in written.shapes or expected.get(name) != digest(written.read(name)):
            raise RunError(f"the export's {name} does not read back as it was written; check the disk and try again")


def check_tokenizer(folder: str, tokenizer: Tokenizer, add_bos: bool) -> None:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    for text, ids in zip(PROBES, tokenizer.encode(PROBES), strict=True):
        found, expected = loaded(text)["input_ids"], [*[tokenizer.bos_id] * add_bos, *map(int, ids)]
        if found != expected:
            raise RunError(f"the exported tokenizer would give {found} for {text!r}, but training gave {expected}")


def logits_obstacle(parameters: int, is_adapter: bool) -> str | None:
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    if 12 * parameters > free_bytes():
        return "the model does not fit in memory"
    if is_adapter:
        try:
            importlib.import_module("peft")
        except ImportError as error:  # also of a peft that is too old for this transformers
            return f"peft cannot be imported ({error})"
    return None


def load_model(folder: str) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True, dtype=torch.float32)


def load_adapter(folder: str, base_config: dict[str, Any], base_tensors: Mapping[str, np.ndarray]) -> Any:
    """Onto the run's own copy of the base, since the original may be gone or on the hub."""
    import peft
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tensors = {name: torch.from_numpy(tensor) for name, tensor in base_tensors.items()}
    config = transformers.LlamaConfig.from_dict(base_config)
    base = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")


def compare_logits(model: Any, tokens_BT: np.ndarray, ours_BTV: np.ndarray) -> float:
    """Returns the largest difference from transformers."""
    import torch

    with torch.no_grad():
        difference = float(np.abs(model(torch.tensor(tokens_BT).long()).logits.numpy() - ours_BTV).max())
    if not difference <= _LOGIT_TOLERANCE * max(1, np.abs(ours_BTV).max()):
        raise RunError(f"transformers' logits differ from ours by {difference:.3g}, so the export was not kept")
    return difference
