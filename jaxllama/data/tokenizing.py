"""Fills a token store: this process reads and writes in order, and workers tokenize in between."""

import collections
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import loky

from jaxllama.common.console import progress
from jaxllama.common.errors import RunError
from jaxllama.data import store as token_store
from jaxllama.data.encoding import Chunk, Encoded, Encoder
from jaxllama.data.files import File
from jaxllama.data.readers import formats
from jaxllama.data.readers.records import BadRecord
from jaxllama.data.store import TokenStore

_CHUNK_BYTES = 2**19
_SMALL_BYTES = 4 * 2**20  # done before workers would have started


class _Job(NamedTuple):
    task: int
    part: int
    chunk: Chunk
    ends_task: bool


def _jobs(task: int, files: list[File], encoder: Encoder, on_read: Callable[[int], None]) -> Iterator[_Job]:
    chunk: Chunk = []
    part = in_chunk = in_part = 0
    for file in files:
        for record in formats.read(file, encoder.fields, on_read):
            if in_chunk >= _CHUNK_BYTES or in_part >= token_store.SHARD_BYTES:
                yield _Job(task, part, chunk, ends_task=False)
                chunk, in_chunk = [], 0
            if in_part >= token_store.SHARD_BYTES:
                part, in_part = part + 1, 0
            chunk.append((file.path, record))
            size = max(record.size, 16)  # empty records take memory too
            in_chunk, in_part = in_chunk + size, in_part + size
            if isinstance(record.content, BadRecord) and not encoder.skip_bad_records:
                yield _Job(task, part, chunk, ends_task=False)  # it will raise, after any earlier error in the chunk
                return
    yield _Job(task, part, chunk, ends_task=True)


def fill(store: TokenStore, label: str, workers: int = 0, share: tuple[int, int] = (0, 1)) -> bool:
    """Writes the missing shards that fall to machine `share[0]` of `share[1]`. Returns whether the store is whole."""
    machine, machines = share
    written = store.written()
    sizes = [sum(file.size for file in files) for files in store.tasks]

    def is_ours(task: int, part: int) -> bool:
        # Reading is a hundred times quicker than tokenizing, so all machines read a huge file and take turns at it.
        return (task + (part if is_huge(task) else 0)) % machines == machine

    def is_huge(task: int) -> bool:
        return sizes[task] > 4 * token_store.SHARD_BYTES

    tasks = [task for task in store.open_tasks() if is_huge(task) or is_ours(task, 0)]
    total = sum(sizes[task] for task in tasks)
    workers = workers or (1 if total < _SMALL_BYTES else loky.cpu_count())
    try:
        with progress(f"tokenizing {label}", total) as advance, _encoding(store.encoder, workers) as encode_all:
            jobs = (job for task in tasks for job in _jobs(task, store.tasks[task], store.encoder, advance))
            wanted = (job for job in jobs if is_ours(job.task, job.part) and (job.task, job.part) not in written)
            for (task, part), results in itertools.groupby(encode_all(wanted), key=lambda result: result[0][:2]):
                store.write_shard(task, part, ((encoded, job.ends_task) for job, encoded in results))
        return store.seal()
    except OSError as error:
        raise RunError(
            f"cannot write tokens to {store.folder} ({error}); make room or set data.cache_dir, and run again: "
            "finished shards are kept"
        ) from error


_worker_encoder: Encoder


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _encode_in_worker(chunk: Chunk) -> Encoded:
    return _worker_encoder.encode(chunk)


@contextmanager
def _encoding(encoder: Encoder, workers: int) -> Iterator[Callable[[Iterable[_Job]], Iterator[tuple[_Job, Encoded]]]]:
    """Yields a function that encodes jobs in order, holding only a few at a time."""
    if workers == 1:
        yield lambda jobs: ((job, encoder.encode(job.chunk)) for job in jobs)
        return
    # Unlike multiprocessing, loky neither forks a process that runs JAX nor runs the user's script again.
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(encoder, os.getpid()), env={"TOKENIZERS_PARALLELISM": "false"}
    )

    def encode_all(jobs: Iterable[_Job]) -> Iterator[tuple[_Job, Encoded]]:
        running: collections.deque[tuple[_Job, Any]] = collections.deque()
        for job in jobs:
            running.append((job, pool.submit(_encode_in_worker, job.chunk)))
            if len(running) > 4 * workers:
                oldest, future = running.popleft()
                yield oldest, future.result()
        yield from ((job, future.result()) for job, future in running)

    try:
        yield encode_all
    finally:
        pool.shutdown()
