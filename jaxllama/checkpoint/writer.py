"""Saves in the background, one checkpoint at a time, and never lets a failure pass unseen."""

import contextlib
import gc
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxllama.checkpoint import arrays, faults, fingerprint, folders, retention, slices, storage
from jaxllama.checkpoint.folders import Damaged, StepFolders
from jaxllama.checkpoint.settings import CheckpointSettings
from jaxllama.common import threads
from jaxllama.common.console import log, tolerated
from jaxllama.common.errors import Diverged, RunError
from jaxllama.parallel import processes


class Writer:
    def __init__(self, steps: StepFolders, settings: CheckpointSettings, on_saved: Callable[[int], None]) -> None:
        self._folders = steps
        self._settings = settings
        self._on_saved = on_saved
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self._pruning: Future[None] | None = None
        self._bytes = 0
        self._records: dict[int, retention.Record] = {}

    def get_ready(self, abstract: arrays.Groups) -> None:
        self._bytes = sum(array.size * array.dtype.itemsize for group in abstract.values() for array in group.values())
        processes.on_leader(lambda: storage.check_room(self._folders.root, self._bytes))
        # In the background, while the step compiles. If it fails, the first save is just slower.
        self._thread.submit(arrays.reserve_host_memory, abstract)

    def save(self, step: int, groups: arrays.Groups, record: dict[str, Any]) -> None:
        started = time.monotonic()
        self.wait()
        described = fingerprint.describe(groups)
        for name, array in ((name, array) for group in described.values() for name, array in group.items()):
            if not array["finite"]:
                raise Diverged(f"{name} is not finite after step {step}, so it was not saved")
        metadata = folders.seal(
            {**record, "step": step, "milestone": self._settings.is_milestone(step), "arrays": described}
        )
        try:
            response = arrays.start_writing(self._folders.path(step), groups, metadata)
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from error
        waits = arrays.is_written_in_place(groups)
        blocked = math.inf if waits else time.monotonic() - started
        self._saving = self._thread.submit(self._finish, step, response, described, started, blocked)
        if waits:
            self.wait()
            gc.collect()  # a step refuses to overwrite an array of which a view is left

    def _finish(self, step: int, response: Any, described: arrays.Groups, started: float, blocked: float) -> None:
        try:
            response.result()
        except Exception as error:
            raise self._failure(step, error) from error
        if processes.is_leader():
            self._read_back(step, described)
        seconds = time.monotonic() - started
        blocked = min(blocked, seconds)
        log.info(f"saved step {step} to {self._folders.path(step)} in {seconds:.1f} s; training waited {blocked:.1f} s")
        with tolerated("the status could not be updated"):
            self._on_saved(step)

    def _read_back(self, step: int, described: arrays.Groups) -> None:
        """Orbax reports success even when it has not found what the hosts wrote, and so has indexed none of it."""
        try:
            absent = slices.missing(self._folders.path(step), described)
        except ValueError as error:  # TensorStore's, which says nothing about the save
            log.warning(f"step {step} could not be read back ({faults.first_cause(error)})")
            return
        if absent:
            raise self._failure(step, FileNotFoundError(f"{absent[0]} is not there after it was written"))

    def _failure(self, step: int, error: Exception) -> RunError:
        if processes.is_leader():
            with contextlib.suppress(OSError):  # on a full disk, this makes room to report it
                self._folders.remove_unfinished()
        return RunError(
            f"cannot save step {step} to {self._folders.root} ({faults.first_cause(error)}). Earlier checkpoints are "
            "untouched; make room or repair the storage, then run the same command again."
        )

    def prune(self, is_spared: Callable[[retention.Record], bool]) -> None:
        """Deletes the checkpoints that are not to be kept, once the save in progress has succeeded."""
        saving = self._saving

        def prune_if_saved() -> None:
            if not (saving and saving.exception()):
                with tolerated("old checkpoints could not be deleted"):
                    self._prune(is_spared)

        if processes.is_leader():
            self._pruning = self._thread.submit(prune_if_saved)

    def _prune(self, is_spared: Callable[[retention.Record], bool]) -> None:
        def sound_record(step: int) -> retention.Record:
            with contextlib.suppress(Damaged):  # damage is never deleted
                return self._records.get(step) or self._folders.record(step)
            return {}

        records = threads.each(sound_record, self._folders.steps())
        self._records = {record["step"]: record for record in records if record}
        expendable = retention.expendable(self._records, self._settings, is_spared)
        in_tiers = retention.in_tiers(self._records, self._settings)
        for step in (step for step in expendable if step not in in_tiers):
            self._folders.delete(step)
        for step in sorted(in_tiers.intersection(expendable), reverse=True):  # the next save matters more than they
            if storage.free_bytes(self._folders.root) < 1.1 * self._bytes:
                log.warning(f"{self._folders.root} is short of room, so step {step} is not kept after all")
                self._folders.delete(step)

    def check(self) -> None:
        """Raises what went wrong in the background, without waiting."""
        for work in (self._saving, self._pruning):
            if work and work.done():
                work.result()

    def wait(self) -> None:
        for work in (self._saving, self._pruning):
            if work:
                work.result()

    def close(self) -> None:
        """Lets a save in progress end, even when the run has failed."""
        self._thread.shutdown()
