"""`metrics.jsonl` and TensorBoard's event files, on a disk or on an object store, which cannot append."""

import importlib
import json
import math
import os
import re
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, BinaryIO

from jaxllama.common import paths, tfrecord, threads
from jaxllama.common.console import log
from jaxllama.common.segments import Segments
from jaxllama.training.callbacks.protocol import Line
from jaxllama.training.metrics.reporting import sample_text, tagged_numbers

UPLOAD_SECONDS = 30.0
_ON_OTHER_AXES = ("train/loss", "train/learning_rate", "train/grad_norm", "train/batch_size")


class _Segments(Segments):
    """Uploaded in a thread, so that training never waits for the network."""

    def __init__(self, path_of: Callable[[int], str], header: bytes = b"") -> None:
        super().__init__(path_of, header)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True, name="metrics")
        self._thread.start()

    def _repeat(self) -> None:
        while not self._closing.wait(UPLOAD_SECONDS):
            self.flush()

    def flush(self) -> None:
        try:
            self.upload()
        except Exception as error:  # nothing is dropped, and the last upload does raise
            log.warning(f"metrics could not be uploaded ({error}); trying again later")

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.upload()


def _encode(line: Line) -> bytes:
    """JSON has no NaN or infinity, so those become null."""
    plain = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
    return json.dumps(plain).encode() + b"\n"


class AppendedLines:
    def __init__(self, run_dir: str) -> None:
        self._file = open(f"{run_dir}/metrics.jsonl", "a+b", buffering=0)  # noqa: SIM115 - open for the whole run
        # A crash or a full disk may have left half a line, which would spoil the next one too.
        start = self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - 2**20))
        self._file.truncate(start + self._file.read().rfind(b"\n") + 1)

    def write(self, line: Line) -> None:
        self._file.write(_encode(line))

    def flush(self) -> None:
        """Each line is written at once."""

    def close(self) -> None:
        self._file.close()


class SegmentedLines:
    """Writes numbered files under `metrics/`, and folds them into `metrics.jsonl` as a launch starts and ends."""

    def __init__(self, run_dir: str) -> None:
        self._whole, self._folder = f"{run_dir}/metrics.jsonl", f"{run_dir}/metrics"
        self._fold()
        self._segments = _Segments(self._path_of)

    def _path_of(self, number: int) -> str:
        return f"{self._folder}/{number:08}.jsonl"

    def write(self, line: Line) -> None:
        self._segments.write(_encode(line))

    def _fold(self) -> None:
        """If this is cut short before it removes any, the newest lines come twice, and each supersedes its own copy."""
        ours = (name for name in paths.names_in(self._folder) if re.fullmatch(r"[0-9]{8}\.jsonl", name))
        if not (segments := [f"{self._folder}/{name}" for name in ours]):
            return
        earlier = paths.read_bytes(self._whole) if paths.exists(self._whole) else b""
        earlier = earlier[: earlier.rfind(b"\n") + 1]  # a run that was copied from a disk may end in half a line
        contents = threads.each(paths.read_bytes, segments)
        if segments[0] != self._path_of(0):  # what a fold has left, with gaps, would read as a return to earlier steps
            folded = set(earlier.splitlines())
            contents = [content for content in contents if not folded.issuperset(content.splitlines())]
        paths.write_bytes(self._whole, b"".join([earlier, *contents]))
        paths.remove(segments[0])
        threads.each(paths.remove, segments[1:])

    def flush(self) -> None:
        self._segments.flush()

    def close(self) -> None:
        self._segments.close()
        self._fold()


def json_lines(run_dir: str) -> AppendedLines | SegmentedLines:
    return SegmentedLines(run_dir) if paths.is_remote(run_dir) else AppendedLines(run_dir)


def _verbatim(text: str) -> str:
    """Indented, or TensorBoard would take it as Markdown."""
    return "".join(f"    {row}\n" for row in text.split("\n"))


def _import_tensorboardx() -> None:
    """It would import torch if that is installed, which takes seconds and half a gigabyte, and is of no use here."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("tensorboardX")
        finally:
            del sys.modules["torch"]


def _event(step: int, **content: object) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    return tfrecord.framed(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _next_event_file(folder: str) -> str:
    """TensorBoard reads files in the order of their names, so this comes last even if the clock has not moved on."""
    stamps = (re.match(r"events\.out\.tfevents\.([0-9]+)\.", name) for name in paths.names_in(folder))
    stamp = max([int(time.time()), *(int(earlier[1]) + 1 for earlier in stamps if earlier)])
    return f"{folder}/events.out.tfevents.{stamp}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"


class TensorBoard:
    def __init__(self, run_dir: str, config: dict[str, Any]) -> None:
        _import_tensorboardx()
        from tensorboardX import summary

        # Neither of tensorboardX's writers will do. SummaryWriter's thread dies on a full disk, and training then
        # blocks on its queue for ever. EventsWriter calls fsync, which waits for a checkpoint on the same disk.
        path, header = _next_event_file(f"{run_dir}/tensorboard"), _event(0, file_version="brain.Event:2")
        self._events: _Segments | BinaryIO
        if paths.is_remote(run_dir):
            self._events = _Segments(lambda number: f"{path}.{number:08}", header)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._events = open(path, "wb", buffering=0)  # noqa: SIM115 - open for the whole run
            self._events.write(header)
        self._add(0, summary=summary.text("config", _verbatim(json.dumps(config, indent=2))))

    def _add(self, step: int, **content: object) -> None:
        self._events.write(_event(step, **content))

    def write(self, line: Line) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.summary_pb2 import Summary

        if line["kind"] == "sample":
            shown = _verbatim(sample_text(line))
            self._add(line["step"], summary=summary.text(f"sample/{line['name']}", shown))
            return
        numbers = tagged_numbers(line)
        axes = {"": line["step"]} | {
            f"_vs_{unit}": line[unit] for unit in ("samples", "tokens") if line["kind"] == "train"
        }
        for suffix, place in axes.items():
            tags = [tag for tag in numbers if not suffix or tag in _ON_OTHER_AXES]
            values = [Summary.Value(tag=tag + suffix, simple_value=numbers[tag]) for tag in tags]
            self._add(place, summary=Summary(value=values))

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()
