"""Reads parts of tensors from safetensors files, or from torch's own, without loading any file whole."""

import os
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllama.common import paths
from jaxllama.common.errors import UserError, require

Index = tuple[slice, ...]


class TensorReader:
    def __init__(self, path: str) -> None:
        """`path` is a Hugging Face folder or a `.pt` file."""
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[Index], np.ndarray]] = {}
        for file in _weight_files(path) if os.path.isdir(path) else [path]:
            require(os.path.isfile(file), f"{file} is missing; copy or download the model again")
            (self._add_safetensors if file.endswith(".safetensors") else self._add_torch)(file)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        return self._readers[name](index or (slice(None),))

    def _add_safetensors(self, file: str) -> None:
        def read(name: str, index: Index) -> np.ndarray:
            with safe_open(file, "np") as opened:  # each time, so that pages once read do not stay in memory
                return opened.get_slice(name)[index]

        try:
            with safe_open(file, "np") as opened:
                for name in opened.keys():  # noqa: SIM118 - it is not a dictionary
                    dtype = opened.get_slice(name).get_dtype()
                    require(
                        dtype in ("F32", "F16", "BF16"),
                        f"{file}: {name} is {dtype}; give a model that is not quantized",
                    )
                    self.shapes[name] = tuple(opened.get_slice(name).get_shape())
                    self._readers[name] = lambda index, name=name: read(name, index)  # type: ignore[misc]
        except SafetensorError as error:
            raise UserError(f"{file} is cut short or damaged ({error}); copy or download it again") from error

    def _add_torch(self, file: str) -> None:
        try:
            import torch
        except ImportError:
            raise UserError(f"{file} is in torch's format; run `pip install torch` to read it") from None

        def read(tensor: Any, index: Index) -> np.ndarray:
            part = tensor[index].detach()
            return (
                part.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
                if part.dtype == torch.bfloat16
                else part.numpy()
            )

        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            found = {name: (tuple(tensor.shape), tensor) for name, tensor in tensors.items()}
        except Exception as error:
            raise UserError(
                f"{file} is not a plain dictionary of tensors ({type(error).__name__}), and code in a checkpoint is "
                "never run; save just the model's state_dict()"
            ) from error
        for name, (shape, tensor) in found.items():
            self.shapes[name] = shape
            self._readers[name] = lambda index, tensor=tensor: read(tensor, index)  # type: ignore[misc]


def _weight_files(folder: str) -> list[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if os.path.exists(f"{folder}/{name}"):
            return [f"{folder}/{name}"]
        if os.path.exists(index := f"{folder}/{name}.index.json"):
            listed = paths.read_json(index).get("weight_map")
            require(listed, f"{index} has no weight_map; copy or download the model again")
            return [f"{folder}/{os.path.basename(file)}" for file in sorted(set(listed.values()))]
    adapter = f"{folder}/adapter_model.safetensors"
    require(os.path.exists(adapter), f"{folder} has no model.safetensors or pytorch_model.bin; check the path")
    return [adapter]
