"""What a source's path names: files to tokenize, Megatron datasets, or `synthetic`."""

import posixpath
import re
from dataclasses import dataclass

from jaxllama.common import paths
from jaxllama.common.console import log
from jaxllama.common.errors import UserError, require
from jaxllama.data import examples, files, sources
from jaxllama.data.files import File
from jaxllama.data.readers import formats, tfds
from jaxllama.data.settings import DataSettings

SYNTHETIC = "synthetic"

# What comes with a download or a Spark job, and is not part of the data.
_SIDECAR = re.compile(
    r"(readme|licen[sc]e|citation)(\.(md|txt|rst|cff))?|_.*|.*\.(md5|sha\d*|crc)|dataset_infos?\.json", re.I
)


@dataclass(frozen=True)
class Listing:
    path: str
    text_files: tuple[File, ...] = ()
    megatron_pairs: tuple[tuple[str, str], ...] = ()  # each .bin with its .idx

    @classmethod
    def of(cls, path: str, paired: bool = False) -> "Listing":
        if path == SYNTHETIC:
            return cls(path)
        if path.startswith(tfds.PREFIX):
            return cls(path, tuple(tfds.find(path)))
        t0 = [f"{paths.absolute(path)}{suffix}.bin" for suffix in examples.T0_SUFFIXES]
        if paired and any(map(paths.exists, t0)):
            return cls(path, (), tuple(map(_pair, t0)))
        found = _without_sidecars(path, _saved_dataset(path, files.find(path)))
        indexed, others = [f for f in found if _is_indexed(f)], [f for f in found if not _is_indexed(f)]
        if indexed and others:
            raise UserError(
                f"{path} holds both Megatron files ({indexed[0].name}) and others ({others[0].name}); "
                "choose one kind with a glob such as *.bin or *.jsonl"
            )
        return cls(path, tuple(others), tuple(sorted({_pair(file.path) for file in indexed})))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.text_files)


def list_sources(settings: DataSettings) -> dict[str, Listing]:
    """Every path that the settings name, once."""
    groups = {
        "data.train": [sources.parse_sources("data.train", settings.train)],
        "data.valid": list(sources.parse_groups("valid", settings.valid).values()),
        "data.test": list(sources.parse_groups("test", settings.test).values()),
    }
    listings: dict[str, Listing] = {}
    for key, path in [(name, entry.path) for name in groups for group in groups[name] for entry in group]:
        try:
            listings[path] = listings.get(path) or Listing.of(path, paired=settings.objective == "pairs")
        except UserError as error:
            remedy = f". To use other data, set --config.{key}=PATH" if paths.is_remote(path) else ""
            raise UserError(f"{key}: {error}{remedy}") from error
    return listings


def _is_indexed(file: File) -> bool:
    return file.name.lower().endswith((".bin", ".idx"))


def _pair(path: str) -> tuple[str, str]:
    prefix, suffix = path[:-4], path[-4:]
    return (f"{prefix}.BIN", f"{prefix}.IDX") if suffix.isupper() else (f"{prefix}.bin", f"{prefix}.idx")


def _saved_dataset(path: str, found: list[File]) -> list[File]:
    """In a folder that a library saved, the library's own files say what the data is."""
    named = {
        name: [file for file in found if file.name == name]
        for name in ("dataset_info.json", "state.json", "features.json")
    }
    if not named["dataset_info.json"]:
        return found
    if named["features.json"]:
        raise UserError(
            f"{path} holds a TensorFlow dataset; write tfds:{posixpath.dirname(named['features.json'][0].path)}"
        )
    folders = [posixpath.dirname(file.path) for file in named["state.json"]]
    if not folders:
        return found
    require(
        len(folders) == 1, f"{path} holds several splits, which should not be mixed; name one: {', '.join(folders)}"
    )
    # The folder may also hold the caches of `map` and `filter`, which repeat the rows.
    wanted = [
        f"{folders[0]}/{entry['filename']}" for entry in paths.read_json(f"{folders[0]}/state.json")["_data_files"]
    ]
    present = {file.path: file for file in found}
    for name in wanted:
        require(name in present, f"{name} is missing; copy or save the dataset again")
    return [present[name] for name in wanted]


def _without_sidecars(path: str, found: list[File]) -> list[File]:
    sidecars = [f for f in found if _SIDECAR.fullmatch(f.name) and not (f.name.startswith("_") and "." in f.name)]
    data = [file for file in found if file not in sidecars] if sidecars else found
    if not sidecars or not any(formats.holds_records(f) or _is_indexed(f) or f.name.startswith("part-") for f in data):
        return found
    log.info(f"{path}: leaving out {', '.join(sorted({file.name for file in sidecars})[:10])}")
    return data
