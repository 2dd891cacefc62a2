"""When the training state is saved, and under which names."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jaxllama.checkpoint.arrays import Groups
from jaxllama.checkpoint.settings import CheckpointSettings
from jaxllama.checkpoint.writer import Writer
from jaxllama.training.monitor import Result
from jaxllama.training.schedule import Step
from jaxllama.training.step import TrainState
from jaxllama.training.stopping import Verdict


def _group_and_name(path: tuple[Any, ...]) -> tuple[str, str]:
    group, _, name = jax.tree_util.keystr(path, simple=True, separator=".").partition(".")
    return (group, name) if name else ("counters", group)


def to_groups(state: TrainState) -> Groups:
    """Plain dictionaries, so that no library's types are stored. A test pins the names. Only what cannot be had
    again goes in, so not the frozen base or the cast weights.
    """
    groups: dict[str, dict[str, Any]] = {}
    for path, array in jax.tree.leaves_with_path(state._replace(frozen={}, cast=None)):
        group, name = _group_and_name(path)
        groups.setdefault(group, {})[name] = array
    return groups


def checkpoint_bytes(state: TrainState) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(to_groups(state)))


def from_groups(groups: Groups, abstract: TrainState) -> TrainState:
    def stored(path: tuple[Any, ...], _: Any) -> Any:
        group, name = _group_and_name(path)
        return groups[group][name]

    return jax.tree.map_with_path(stored, abstract._replace(frozen={}))


class Saver:
    def __init__(
        self, writer: Writer, settings: CheckpointSettings, last_step: int, record: Callable[[Step], dict[str, Any]]
    ) -> None:
        self._writer = writer
        self._settings = settings
        self._last_step = last_step
        self._record = record
        self._last_save = time.monotonic()
        self._healthy = True
        self._unproven = True  # so is the checkpoint that this launch starts from

    def time_is_up(self) -> bool:
        return 0 < 60 * self._settings.every_minutes < time.monotonic() - self._last_save

    def on_step(self, result: Result) -> None:
        self._writer.check()
        self._healthy = not result.stats.skipped_in_a_row
        # Finite weights can still be ruined ones. Older checkpoints stay until a step from the new one has worked.
        if self._unproven and self._healthy:
            self._unproven = False
            self._writer.prune()

    def is_due(self, step: Step, verdict: Verdict) -> bool:
        intervals = (self._settings.every_steps, self._settings.keep_every_steps)
        periodic = verdict.timed_save or any(every and step.number % every == 0 for every in intervals)
        return periodic or bool(verdict.reason) or step.number == self._last_step

    def run(self, step: Step, state: TrainState) -> None:
        self._writer.save(step.number, to_groups(state), self._record(step))
        self._last_save, self._unproven = time.monotonic(), True

    def finish(self, *, is_last: bool) -> None:
        if is_last and self._unproven and self._healthy:
            self._writer.prune()
        self._writer.wait()
