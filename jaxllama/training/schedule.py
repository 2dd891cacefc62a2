"""Everything that follows from the step number. It is host arithmetic, so token counts cannot overflow."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jaxllama.common.errors import require
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.training.settings import TrainSettings

# The share of the learning rate's range that is left, by the share of the decay that has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "wsd": lambda passed: 1 - passed,
}


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    row: int = 0  # the next row of the data


@dataclass(frozen=True)
class Step:
    number: int
    first_row: int
    batch_size: int
    seq_len: int
    learning_rate: float
    after: Position


@dataclass(frozen=True)
class Schedule:
    train: TrainSettings
    optimizer: OptimizerSettings
    seq_len: int
    origin: Position = Position()  # where these settings took over: the start, or the point of a fork

    def __post_init__(self) -> None:
        require(
            self.train.steps or self.train.samples or self.train.tokens,
            "the run has no budget; set train.steps, train.samples or train.tokens",
        )

    @property
    def last_step(self) -> int:
        """A sample budget is never exceeded; a token budget ends with the step that reaches it."""
        train, origin = self.train, self.origin
        steps_left = [
            (train.steps, train.steps - origin.steps),
            (train.samples, (train.samples - origin.samples) // train.batch_size),
            (train.tokens, -((origin.tokens - train.tokens) // (train.batch_size * self.seq_len))),
        ]
        return origin.steps + max(0, min(left for budget, left in steps_left if budget))

    @property
    def decay_end(self) -> int:
        return self.optimizer.decay_end or getattr(self.position(self.last_step), self.optimizer.schedule_unit)

    def position(self, steps: int) -> Position:
        origin = self.origin
        rows = (steps - origin.steps) * self.train.batch_size
        return Position(steps, origin.samples + rows, origin.tokens + rows * self.seq_len, origin.row + rows)

    def learning_rate(self, number: int) -> float:
        """Follows what earlier steps consumed, so with a warm-up the first step's rate is 0."""
        optimizer = self.optimizer
        done = getattr(self.position(number - 1), optimizer.schedule_unit)
        if done < optimizer.warmup:
            return optimizer.learning_rate * done / optimizer.warmup
        end = self.decay_end
        start = max(optimizer.warmup, end - optimizer.cooldown if optimizer.cooldown else 0)
        passed = min(1, max(0, done - start) / max(1, end - start))
        span = optimizer.learning_rate - optimizer.min_learning_rate
        return optimizer.min_learning_rate + span * _DECAYS[optimizer.schedule](passed)

    def step(self, number: int) -> Step:
        before, after = self.position(number - 1), self.position(number)
        return Step(number, before.row, self.train.batch_size, self.seq_len, self.learning_rate(number), after)

    def steps_after(self, number: int) -> Iterator[Step]:
        return map(self.step, range(number + 1, self.last_step + 1))
