"""What a run's lines and launches say together: which steps still count, and when each was done."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllama.comparison.launches import Launch
from jaxllama.comparison.lines import Lines
from jaxllama.training.timesheet import PHASES


@dataclass(frozen=True)
class _Stint:
    """A launch, up to its last line. A killed one's record is a little behind."""

    launch: Launch
    seconds: float
    last_step: int


class History:
    """The run's clock counts the seconds of its own launches, and stands still between them."""

    def __init__(self, lines: Lines, launches: list[Launch], origin: int, log_every: int) -> None:
        self.origin = origin  # the step that a fork began from
        self._written = written = lines.train
        self._starts = np.maximum.accumulate([launch.started for launch in launches])
        following = [*(launch.number for launch in launches[1:]), None]
        limits = [
            x.updated if to not in (None, x.number + 1) else math.inf
            for x, to in zip(launches, following, strict=False)
        ]
        self._limits = np.append(limits, math.inf)
        self._owner = self._launch_of(written)
        self._stints = [self._stint(index, launch) for index, launch in enumerate(launches)]

        # A line that no launch's record covers is timed by its own figures.
        gaps = np.diff(written["step"], prepend=origin)
        self._returns = np.flatnonzero(gaps[1:] <= 0) + 1
        # Piece by piece, because mypy checks an argument again for each of NumPy's overloads, which can take minutes.
        done = written["step"] - origin
        after_return = np.minimum(log_every or 1, done)
        steps = np.where(gaps > 0, gaps, after_return)
        training, paused = steps * written["step_seconds"], written["paused_seconds"]
        self._untraced = self._owner < 0
        self._training = np.where(self._untraced, training, 0)
        self._paused = np.where(self._untraced, paused, 0)
        self._untraced_clock = np.nancumsum(self._training + self._paused)

        self._counts = self._still_count(written)
        self.train = written if self._counts.all() else written.compress(self._counts)
        self.train_seconds = self.seconds_of(written)[self._counts]
        self.train_seconds[np.isnan(self._training[self._counts])] = math.nan
        kept = {key: _latest_of_each_step(rows[self._still_count(rows)]) for key, rows in lines.scores.items()}
        self.scores = {key: rows for key, rows in kept.items() if len(rows)}
        self.recent = lines.recent

    def _launch_of(self, rows: np.ndarray) -> np.ndarray:
        """Each row's launch, or -1 if that has left no record."""
        owner = np.searchsorted(self._starts, rows["time"], "right") - 1
        # A launch whose record is missing must not lengthen the one before it.
        is_past_end = rows["time"] > self._limits[owner]
        return np.where(np.isnan(rows["time"]) | is_past_end, -1, owner)

    def _stint(self, index: int, launch: Launch) -> _Stint:
        own = np.flatnonzero(self._owner == index)[-1:]
        end = max([launch.updated, *self._written["time"][own].tolist()])
        last_step = max([launch.last_step, *self._written["step"][own].tolist()])
        return _Stint(launch, end - launch.started, int(last_step))

    def _resumed_from(self) -> np.ndarray:
        """For each launch, and for one yet to come: the earliest step that it or a later one resumed from."""
        firsts = [float(stint.launch.first_step) for stint in self._stints]
        for index, stint in enumerate(self._stints):
            # One that did no step may have ended before it found its checkpoint, and then it has only guessed.
            if stint.last_step <= firsts[index] and (stint is not self._stints[-1] or not firsts[index]):
                firsts[index] = math.inf
        return _lowest_from_here(np.array(firsts))

    def _still_count(self, rows: np.ndarray) -> np.ndarray:
        """Not those that the run has gone back on, even if it has yet to reach their steps again."""
        returns = self._written[self._returns]
        next_return = np.searchsorted(returns["place"], rows["place"], "right")
        redone_from = _lowest_from_here(returns["step"])[next_return]
        later = np.maximum.accumulate(self._launch_of(rows)) + 1
        return (rows["step"] < redone_from) & (rows["step"] <= self._resumed_from()[later])

    def seconds_of(self, rows: np.ndarray) -> np.ndarray:
        seconds, owner = np.append(0, self._untraced_clock)[rows["place"].astype(int)], self._launch_of(rows)
        earlier = np.cumsum([0, *(stint.seconds for stint in self._stints)])
        traced = earlier[owner] + rows["time"] - np.append(self._starts, math.nan)[owner]
        return seconds + np.where(owner < 0, 0 if len(self._written) else math.nan, traced)

    def seconds_at(self, step: int) -> float:
        """NaN if no line says."""
        rows, seconds = self.train, self.train_seconds
        if not len(rows):
            rows = max(self.scores.values(), key=len, default=rows)
            seconds = self.seconds_of(rows)
        if not len(rows):
            return 0 if step == self.origin else math.nan
        return float(np.interp(step, np.append(self.origin, rows["step"]), np.append(0, seconds)))

    @property
    def is_traced(self) -> bool:
        """Whether the launches' records cover all of the run."""
        if not self._stints or self._untraced.any():
            return False
        return self._stints[0].launch.first_step <= self.origin and all(
            stint.launch.number == number for number, stint in enumerate(self._stints, 1)
        )

    @property
    def began(self) -> float | None:
        return float(self._starts[0]) if self.is_traced else None

    @property
    def last_step(self) -> int:
        """The furthest that the run is known to have been."""
        return int(max([self._written["step"].max(initial=self.origin), *(x.last_step for x in self._stints)]))

    def wall_time(self) -> dict[str, Any]:
        """The parts add up to `total`. Unless `complete`, each figure is what is on record, and None if nothing is."""
        seconds = {phase: sum(stint.launch.seconds.get(phase, 0) for stint in self._stints) for phase in PHASES}
        lost_steps, lost = self._lost_untraced()
        for stint, kept_to in zip(self._stints, self._resumed_from()[1:].tolist(), strict=True):
            launch = stint.launch
            unrecorded = stint.seconds - (launch.updated - launch.started)
            seconds["training"] += unrecorded
            if (steps := stint.last_step - max(kept_to, launch.first_step)) > 0:
                lost_steps += int(steps)
                lost += (launch.seconds.get("training", 0) + unrecorded) * steps / (stint.last_step - launch.first_step)
        seconds["training"] = max(0, seconds["training"] + float(np.nansum(self._training)) - lost)
        seconds |= {"evaluating_and_saving": float(np.nansum(self._paused)), "lost": lost}
        ends = self._starts + [stint.seconds for stint in self._stints]
        waits = self._starts[1:] - ends[:-1]
        between = float(np.maximum(0, waits).sum())
        seconds |= {"total": sum(seconds.values()), "between_launches": between}
        counts = {"launches": len(self._stints), "lost_steps": lost_steps}
        if self.is_traced:
            return {"complete": True, **counts, "seconds": seconds | {"evaluating_and_saving": None}}
        known: dict[str, Any] = {name: count or None for name, count in counts.items()}
        return {"complete": False, **known, "seconds": {name: amount or None for name, amount in seconds.items()}}

    def _lost_untraced(self) -> tuple[int, float]:
        """The steps and their seconds. More may have been done after a launch's last line."""
        steps, returns = self._written["step"], self._returns[self._untraced[self._returns]]
        lost = (steps[returns - 1] - steps[returns] + 1).sum()
        if self._untraced.any():
            lost += max(0, steps[self._untraced][-1] - self._resumed_from()[0])
        return int(lost), float(np.nansum(self._training[~self._counts]))


def _lowest_from_here(values: np.ndarray) -> np.ndarray:
    """With one more entry, infinity, for the end."""
    return np.minimum.accumulate(np.append(values, math.inf)[::-1])[::-1]


def _latest_of_each_step(rows: np.ndarray) -> np.ndarray:
    return rows[::-1][np.unique(rows["step"][::-1], return_index=True)[1]]
