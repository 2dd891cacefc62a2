"""What a plot shows: for each figure, each run's values against tokens and against hours."""

import math
from dataclasses import dataclass

import numpy as np

from jaxllama.comparison.lines import ABSENT
from jaxllama.comparison.run import Run

TRAINING = ("train", "")
_MOST_POINTS = 500  # about one for each pixel of a panel's width
POINT = np.dtype([(field, float) for field in ("step", "tokens", "hours", "value", "highest")])


@dataclass(frozen=True)
class Curve:
    run: Run
    points: np.ndarray  # of `POINT`. A fork's begin with its parent's last one before the fork
    faults: np.ndarray  # the points at which a value was not finite
    is_joined: bool


def curves(runs: list[Run]) -> dict[tuple[str, str], list[Curve]]:
    """By kind and name. An ancestor that is not among the runs goes only as far as its last fork."""
    ends = dict.fromkeys(runs, math.inf)
    for run in runs:
        while parent := run.parent:
            ends[parent] = max(ends.get(parent, 0), run.history.origin)
            run = parent
    scored = dict.fromkeys(key for run in runs for key in run.history.scores)
    found: dict[tuple[str, str], list[Curve]] = {}
    for key in [TRAINING, *sorted(scored, key=lambda key: key[0])]:
        own = {run: _points(run, key) for run in ends}
        made = (_curve(run, own, end) for run, end in ends.items())
        found[key] = [curve for curve in made if curve]
    return found


def _points(run: Run, key: tuple[str, str]) -> np.ndarray:
    history = run.history
    if key == TRAINING:
        rows, tokens, seconds = history.train, history.train["tokens"], history.train_seconds
        loss, mean, most = rows["loss"], rows["loss_mean"], rows["loss_max"]
        value = np.where(mean == ABSENT, loss, mean)
        highest = np.where(most == ABSENT, loss, most)
    elif key in history.scores:
        rows = history.scores[key]
        tokens, seconds = run.tokens_at(rows["step"]), history.seconds_of(rows)
        value = highest = rows["loss" if key[0] == "eval" else "accuracy"]
    else:
        return np.empty(0, POINT)
    hours = (np.nan_to_num(run.inherited_seconds) + seconds) / 3600
    table = np.column_stack([rows["step"], tokens, hours, value, highest])
    points = table.ravel().view(POINT)
    return points[value != ABSENT] if (value == ABSENT).any() else points


def _curve(run: Run, points: dict[Run, np.ndarray], end: float) -> Curve | None:
    if not len(own := _up_to(points[run], end)):
        return None
    # An ancestor's points are merged between its forks, so that each fork starts from a point that is drawn.
    forks = {fork.history.origin for fork in points if fork.parent is run}
    cuts = np.searchsorted(own["step"], sorted(forks), "right")
    thinned, faults = _thinned(own, np.concatenate([cuts - 1, cuts]))
    fork, joint = run, own[:0]
    while (parent := fork.parent) and not len(joint):
        fork, joint = parent, _up_to(points[parent], fork.history.origin)[-1:]
    return Curve(run, np.concatenate([joint, thinned]), faults, bool(len(joint)))


def _up_to(points: np.ndarray, step: float) -> np.ndarray:
    return points[: np.searchsorted(points["step"], step, "right")]


def _thinned(points: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours become their mean, which keeps their highest value. Also returns those that had a fault."""
    even = np.linspace(0, len(points), _MOST_POINTS, endpoint=False).astype(int)
    starts = np.union1d(even, breaks)
    starts = starts[(starts >= 0) & (starts < len(points))]
    sizes, is_finite = np.diff(starts, append=len(points)), np.isfinite(points["value"])
    merged = np.empty(len(starts), POINT)
    for field in ("step", "tokens", "hours"):
        merged[field] = np.add.reduceat(points[field], starts) / sizes
    finite = np.add.reduceat(is_finite, starts, dtype=int)
    values, counts = np.where(is_finite, points["value"], 0), np.where(finite, finite, np.nan)
    merged["value"] = np.add.reduceat(values, starts) / counts
    merged["highest"] = np.fmax.reduceat(points["highest"], starts)
    is_fault = ~is_finite | ~np.isfinite(points["highest"])
    return merged, merged[np.logical_or.reduceat(is_fault, starts)]
