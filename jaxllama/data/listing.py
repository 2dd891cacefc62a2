"""What a source's path names: files to tokenize, Megatron datasets, or `synthetic`."""

from dataclasses import dataclass

from jaxllama.common import paths
from jaxllama.common.errors import UserError
from jaxllama.data import examples, files, sources
from jaxllama.data.files import File
from jaxllama.data.folder_layouts import data_files, is_indexed
from jaxllama.data.readers import tfds
from jaxllama.data.settings import DataSettings

SYNTHETIC = "synthetic"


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
        found = data_files(path, files.find(path))
        indexed, others = [f for f in found if is_indexed(f)], [f for f in found if not is_indexed(f)]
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
            listings[path] = listings.get(path) or Listing.of(path, paired=settings.examples == "pairs")
        except UserError as error:
            remedy = f". To use other data, set --config.{key}=PATH" if paths.is_remote(path) else ""
            raise UserError(f"{key}: {error}{remedy}") from error
    return listings


def _pair(path: str) -> tuple[str, str]:
    prefix, suffix = path[:-4], path[-4:]
    return (f"{prefix}.BIN", f"{prefix}.IDX") if suffix.isupper() else (f"{prefix}.bin", f"{prefix}.idx")
