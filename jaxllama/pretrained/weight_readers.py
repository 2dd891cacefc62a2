"""A checkpoint's weights, from any origin, read a part at a time."""

import dataclasses
import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxllama.checkpoint.folders import Damaged, StepFolders
from jaxllama.checkpoint.slices import StoredArray
from jaxllama.common import hub
from jaxllama.common.console import log
from jaxllama.common.errors import UserError, require
from jaxllama.config.schema import Config
from jaxllama.hf import expert_tensors, names, weight_files
from jaxllama.hf.tensor_reader import Index, TensorReader
from jaxllama.model.blueprint import Weights, WeightSpec
from jaxllama.pretrained.model_source import ModelSource, describe
from jaxllama.pretrained.new_rows import new_rows
from jaxllama.run_dir.lora_base import base_folders

_BUFFER = re.compile(r"\brotary_emb\.|\._extra_state$")  # saved beside the weights, and never read
_TABLES = ("embedding", "head")
_SLICE_ROWS = 4096


class Pretrained(ABC):
    @abstractmethod
    def read(self, name: str, layer: int | None, index: Index) -> np.ndarray:
        """Part of one layer of a stacked weight, or with no `layer`, of another weight."""

    def load(self, abstract: Mapping[str, Any]) -> Weights:
        """Each host reads only its devices' shards, and holds those of one weight at a time."""
        return {
            name: jax.make_array_from_callback(leaf.shape, leaf.sharding, functools.partial(self._shard, name, leaf))
            for name, leaf in abstract.items()
        }

    def _shard(self, name: str, leaf: Any, index: Any) -> np.ndarray:
        if not names.is_stacked(name):
            return self.read(name, None, index).astype(leaf.dtype)
        shard = np.empty(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)  # stacking the layers would hold it twice
        for place, layer in enumerate(range(leaf.shape[0])[index[0]]):
            shard[place] = self.read(name, layer, index[1:])
        return shard


class _HuggingFace(Pretrained):
    def __init__(self, tensors: TensorReader, specs: Mapping[str, WeightSpec], rows: int) -> None:
        """The file's tables have so many `rows`. The model's may have more."""
        self._tensors = tensors
        expert_tensors.unstack(tensors)
        as_mixtral = any(".block_sparse_moe." in name for name in tensors.shapes)
        self._names = {name: names.by_place(name, spec.shape, as_mixtral=as_mixtral) for name, spec in specs.items()}
        self._shapes = {name: spec.shape for name, spec in specs.items()}
        (table,), (head,) = (names.tensor_names(name, 1) for name in ("embedding", "head"))
        if "head" not in specs:  # a tied model may store its one matrix under either name, or under both
            require(
                not tensors.differ(head, table),
                f"{tensors.path} is said to be tied, but its head differs; in a copy of that folder, set "
                "tie_word_embeddings to false in config.json",
            )
            self._names["embedding"] = {(): head if head in tensors.shapes and table not in tensors.shapes else table}
        ours = [name for name in tensors.shapes if name.startswith(("model.", "lm_head.")) and not _BUFFER.search(name)]
        for name in filter(tensors.not_floats.__contains__, ours):
            raise UserError(f"{tensors.path}: {name} is {tensors.not_floats[name]}; give a model that is not quantized")
        for name, spec in specs.items():
            for place, theirs in self._names[name].items():
                expected = spec.shape[len(place) :][::-1] if place else spec.shape
                expected = (rows, *expected[1:]) if name in _TABLES else expected
                found = tensors.shapes.get(theirs, "nothing")
                require(found == expected, f"{tensors.path} has {found} for {theirs}, but the model needs {expected}")
        # transformers would pass over these too, but they show that the config describes another model.
        unused = set(ours).difference([head], *(own.values() for own in self._names.values()))
        require(not unused, f"{tensors.path} has tensors that its config does not, such as {min(unused, default='')}")
        if others := [name for name in tensors.shapes if name not in ours and not _BUFFER.search(name)]:
            log.info(f"{tensors.path} has {len(others)} tensor(s) beside the model, such as {min(others)}; left out")

    def read(self, name: str, layer: int | None, index: Index) -> np.ndarray:
        if layer is None:
            return self._tensors.read(self._names[name][()], index)
        if (layer,) in self._names[name]:
            return self._tensors.read(self._names[name][layer,], index[::-1]).T
        experts = range(self._shapes[name][1])[index[0]]
        return np.stack([self._tensors.read(self._names[name][layer, expert], index[:0:-1]).T for expert in experts])


class _Run(Pretrained):
    def __init__(self, origin: ModelSource, merged: bool) -> None:
        assert origin.record and origin.run_config
        self._path = StepFolders(origin.run_dir).path(origin.record["step"])
        self._lora = origin.run_config.lora if merged else None
        places = [(self._path, "weights", origin.record)]
        if origin.run_config.lora.rank:
            base = base_folders(origin.run_dir)
            with _naming_damage(base.path(0)):
                places.append((base.path(0), "frozen", base.record(0)))
        self._arrays = {
            name: (path, StoredArray(path, group, name, recorded))
            for path, group, record in places
            for name, recorded in record["arrays"][group].items()
        }
        self._verified: set[str] = set()
        self._rows = origin.shape["vocab_size"]

    def _stored(self, name: str, index: tuple[Any, ...]) -> np.ndarray:
        path, array = self._arrays[name]
        with _naming_damage(path):
            if name not in self._verified:
                array.verify()
                self._verified.add(name)
            return array.read(index)

    def read(self, name: str, layer: int | None, index: Index) -> np.ndarray:
        values = self._stored(name, index if layer is None else (layer, *index))
        if self._lora and f"{name}_rows" in self._arrays:
            ids, trained = np.arange(self._rows)[index[0]], self._lora.token_rows
            is_new, values = (ids >= trained.start) & (ids < trained.stop), values.astype(np.float32)
            values[is_new] = self._stored(f"{name}_rows", (slice(None), *index[1:]))[ids[is_new] - trained.start]
            return values
        module = name.removesuffix("kernel")
        if not self._lora or f"{module}lora_a" not in self._arrays:
            return values
        down, up = (
            self._stored(f"{module}lora_a", (layer, index[0])),
            self._stored(f"{module}lora_b", (layer, ..., index[1])),
        )
        return values.astype(np.float32) + np.float32(self._lora.scale) * (down @ up)


class _Mean(Pretrained):
    """Of several steps of a run, with its adapters merged."""

    def __init__(self, origin: ModelSource) -> None:
        self._steps = [_Run(dataclasses.replace(origin, record=record), merged=True) for record in origin.averaged]

    def read(self, name: str, layer: int | None, index: Index) -> np.ndarray:
        total = self._steps[0].read(name, layer, index).astype(np.float64)
        for step in self._steps[1:]:
            total += step.read(name, layer, index)
        return (total / len(self._steps)).astype(np.float32)


class _Extended(Pretrained):
    """With new rows in its tables, each the mean of the learned ones (Hewitt, 2021).

    A new token's logit is then the mean of the old ones, so N new tokens beside V add at most log(1 + N / V) to a loss.
    """

    def __init__(self, weights: Pretrained, stored_rows: int, rows: int, new: range) -> None:
        self._weights, self._stored_rows, self._rows, self._new = weights, stored_rows, rows, new
        self._mean = functools.cache(self._mean_of)

    def _mean_of(self, name: str) -> np.ndarray:
        """Each host reads the whole table, a slice at a time, so that the mean does not depend on the mesh."""
        count = self._new.start
        slices = (slice(first, min(first + _SLICE_ROWS, count)) for first in range(0, count, _SLICE_ROWS))
        sums = (self._weights.read(name, None, (rows, slice(None))).sum(axis=0, dtype=np.float64) for rows in slices)
        return (np.sum(list(sums), axis=0) / count).astype(np.float32)

    def read(self, name: str, layer: int | None, index: Index) -> np.ndarray:
        if (table := name.removesuffix("_rows")) not in _TABLES:
            return self._weights.read(name, layer, index)
        ids = (range(self._rows) if name == table else self._new)[index[0]]
        values = np.tile(self._mean(table)[index[1]], (len(ids), 1))
        # Spare rows may remain after the new ones.
        for start, stop in ((0, self._new.start), (self._new.stop, self._stored_rows)):
            stop = min(stop, ids.stop)
            for first in range(max(start, ids.start), stop, _SLICE_ROWS):
                last = min(first + _SLICE_ROWS, stop)
                values[first - ids.start : last - ids.start] = self._weights.read(
                    table, None, (slice(first, last), index[1])
                )
        return values


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise UserError(
            f"{path} is damaged: {damage}; restore it from a copy, or name another step as RUN_DIR@STEP"
        ) from damage


def fetch(origin: ModelSource) -> str:
    """The local path of the weights, downloading them if they are on the hub."""
    if origin.record or os.path.isfile(origin.name):
        return origin.name
    folder = hub.folder_of(origin.name, "*.json")
    # The folder is named after its commit, and the hub's main branch may move meanwhile.
    commit = "" if os.path.isdir(origin.name) else os.path.basename(folder)
    weight_files.find(folder, functools.partial(hub.folder_of, origin.name, revision=commit))
    return folder


def open_weights(origin: ModelSource, specs: Mapping[str, WeightSpec], *, merged: bool = True) -> Pretrained:
    """`specs` are the weights that will be read. With `merged`, a run's adapters are added into its base."""
    if origin.averaged:
        assert merged, "the mean of the adapters' factors is not the mean of their products"
        return _Mean(origin)
    if origin.record:
        return _Run(origin, merged)
    return _HuggingFace(TensorReader(fetch(origin)), specs, origin.shape["vocab_size"])


def open_for_run(config: Config, specs: Mapping[str, WeightSpec]) -> Pretrained:
    """The weights of `init_from`, with rows for `data.extra_tokens`."""
    origin = describe(config.init_from)
    weights = open_weights(
        origin, {name: spec for name, spec in specs.items() if spec.role not in ("adapter", "token")}
    )
    if not (new := new_rows(config, origin)):
        return weights
    stored, rows = origin.shape["vocab_size"], config.model.vocab_size
    growth = f"grows from {stored:,} to {rows:,} rows" if rows > stored else "has spare rows for them"
    log.info(f"the new ids {new[0]:,} to {new[-1]:,} start at the mean of the others; the embedding {growth}")
    return _Extended(weights, stored, rows, new)
