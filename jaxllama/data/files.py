"""From a source's path to the files that it names."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jaxllama.common import paths
from jaxllama.common.errors import UserError, require

# What object stores and web servers call the field that changes when a file does.
_VERSION_FIELDS = ("mtime", "generation", "ETag", "etag", "LastModified", "blob_id", "Last-Modified", "Content-MD5")


@dataclass(frozen=True)
class File:
    path: str
    size: int
    version: str

    @property
    def name(self) -> str:
        path = self.path.partition("?")[0] if self.path.startswith("http") else self.path
        return posixpath.basename(path)

    def overlaps(self, other: "File") -> bool:
        return self.path == other.path


@contextmanager
def reaching(path: str) -> Iterator[None]:
    """Each file system has exceptions of its own, with no common base."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"cannot read {path} ({type(error).__name__}: {error}); check the path, the network and your access"
        ) from error


def _file(path: str, info: dict[str, Any]) -> File:
    if info.get("islink") and not paths.is_remote(path):  # what counts is the target's size and time
        target = os.stat(path)
        info = {"size": target.st_size, "mtime": target.st_mtime}
    return File(path, info.get("size") or 0, str(next((info[key] for key in _VERSION_FIELDS if key in info), "")))


def _local_matches(path: str) -> list[str]:
    return [path] if os.path.exists(path) else glob.glob(path, recursive=True)


def _is_hidden(relative_path: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in relative_path.split("/"))


def _raise(error: OSError) -> None:
    raise error


def _find_local(path: str) -> dict[str, File]:
    found = []
    for match in _local_matches(path):
        if not os.path.isdir(match):
            found.append(match)
            continue
        for folder, subfolders, names in os.walk(match, followlinks=True, onerror=_raise):
            subfolders[:] = [name for name in subfolders if not _is_hidden(name)]
            found += [os.path.join(folder, name) for name in names if not _is_hidden(name)]
    return {name: _file(name, {"islink": True}) for name in found}


def _find_remote(path: str) -> dict[str, File]:
    system = paths.filesystem(path)
    if path.startswith("http") and "*" not in path:
        return {path: _file(path, system.info(path))} if system.exists(path) else {}
    if glob.has_magic(path):
        listing = system.glob(path, detail=True)
    else:
        root = system._strip_protocol(path)
        listing = {n: info for n, info in system.find(path, detail=True).items() if not _is_hidden(n[len(root) :])}
    protocol = path.partition("://")[0]
    named = {name if "://" in name else f"{protocol}://{name.lstrip('/')}": info for name, info in listing.items()}
    return {name: _file(name, info) for name, info in named.items() if info["type"] == "file"}


def find(path: str) -> list[File]:
    """The files of a file name, glob, folder or Megatron prefix, in the order of their paths."""
    path = paths.absolute(path)
    search = _find_remote if paths.is_remote(path) else _find_local
    with reaching(path):
        found = search(path) or search(f"{path}.bin") or search(f"{path}.BIN")
    hint = ", and that a comma separates entries" if re.search(r"\s", path) else ""
    require(found, f"no file matches {path}; check the path{hint}")
    return [found[name] for name in sorted(found)]
