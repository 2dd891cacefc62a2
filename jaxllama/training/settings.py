"""The `train`, `eval`, `stop` and `log` sections of the config."""

import re
from dataclasses import dataclass

from jaxllama.common import paths
from jaxllama.common.dtypes import DTYPES
from jaxllama.common.errors import UserError, require, require_at_least, require_choice

BUDGET_UNITS = ("steps", "samples", "tokens")  # those that need no knowledge of the data
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def _counts(key: str, text: str, names: str) -> tuple[int, ...]:
    """As many whole numbers as `names` has words, or none for an empty text."""
    try:
        numbers = [float(word) for word in text.split()]
    except ValueError:
        numbers = [-1]
    valid = len(numbers) in (0, len(names.split())) and all(number >= 0 and number.is_integer() for number in numbers)
    require(valid, f"{key}={text!r} is not understood; it must be the whole numbers '{names}'")
    return tuple(map(int, numbers))


def _ranges(key: str, text: str) -> list[range]:
    """Inclusive ranges of steps, sorted. Those that overlap are merged, and those that only touch are not."""
    matches = [re.fullmatch(r"(\d{1,18})-(\d{1,18})", word) for word in text.replace(",", " ").split()]
    bounds = [(int(match[1]), int(match[2])) for match in matches if match]
    if len(bounds) < len(matches) or not all(1 <= first <= last for first, last in bounds):
        raise UserError(f"{key}={text!r} is not understood; write ranges of steps from 1, such as '2-2 4-7'")
    merged: list[range] = []
    for first, last in sorted(bounds):
        earlier = merged.pop() if merged and first in merged[-1] else range(first, first)
        merged.append(range(earlier.start, max(earlier.stop, last + 1)))
    return merged


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 0  # a budget; 0: none of this kind. The first reached ends the run
    samples: int = 0  # a budget in rows, never exceeded
    tokens: int = 0  # a budget that ends with the step that reaches it
    epochs: float = 0.0  # a budget in passes over the training data, in place of those three
    batch_size: int = 8  # rows in a step, over all devices
    microbatch_size: int = 0  # the most rows in a pass on each shard; 0: one pass; -1: the fastest that fits
    rampup: str = ""  # `START INCREMENT SAMPLES`
    curriculum: str = ""  # `FIRST LAST STEPS MULTIPLE`
    skip_steps: str = ""  # ranges, such as `2-2 4-7`
    dtype: str = "bfloat16"  # or `float16`, `float32`; `optimizer.state_dtype` is that of the master weights
    fp8: bool = False  # the blocks' matrix products in 8-bit floats; evaluation stays in `bfloat16`
    offload_parameters: bool = False  # keep the blocks' matrices in the host's memory, and fetch them layer by layer
    loss_scale: str = "65536 1000 2"  # `INITIAL WINDOW HYSTERESIS`, for `float16`
    z_loss: float = 0.0  # the weight of the squared log-normalizer
    balance_loss: float = 0.01  # with experts, the weight of the loss that spreads tokens over them
    router_z_loss: float = 0.001  # and of their router's squared log-normalizer
    spike_sigmas: float = 0.0  # skip an update whose loss or gradient norm is this many deviations too high; 0: never
    max_nonfinite_steps: int = 10  # this many skipped updates in a row end the run

    def __post_init__(self) -> None:
        require_at_least(0, "train", self, "steps", "samples", "tokens", "epochs", "z_loss", "spike_sigmas")
        require_at_least(0, "train", self, "balance_loss", "router_z_loss")
        for unit in filter(lambda unit: self.epochs and getattr(self, unit), BUDGET_UNITS):
            raise UserError(
                f"train.epochs={self.epochs:g} and train.{unit}={getattr(self, unit)} are both budgets; "
                "set one of them to 0"
            )
        require(self.epochs <= 1e9, f"train.epochs={self.epochs:g} is too large; it counts passes over the data")
        require_at_least(-1, "train", self, "microbatch_size")
        require_at_least(1, "train", self, "batch_size", "max_nonfinite_steps")
        require_choice("train.dtype", self.dtype, DTYPES)
        require(
            not self.fp8 or self.dtype == "bfloat16",
            f"train.fp8 cannot be combined with train.dtype={self.dtype}; use bfloat16",
        )
        start, increment, _ = self.ramp or (self.batch_size, 1, 0)
        require(
            0 < start <= self.batch_size and increment and (self.batch_size - start) % increment == 0,
            f"train.rampup={self.rampup!r} must go from a START above 0 to train.batch_size={self.batch_size} "
            "in whole INCREMENTs",
        )
        require(
            not 0 < self.samples < start,
            f"train.samples={self.samples} is less than the first batch of {start} rows; raise it",
        )
        first, last, steps, multiple = self.lengths or (1, 1, 1, 1)
        require(
            0 < first <= last and steps and multiple and first % multiple == 0,
            f"train.curriculum={self.curriculum!r} must have 0 < FIRST <= LAST, STEPS above 0, "
            "and FIRST a multiple of MULTIPLE",
        )
        initial, _, hysteresis = self.scaling or (0, 0, 0)
        require(
            1 <= initial < 2**127 and hysteresis,
            f"train.loss_scale={self.loss_scale!r} must be 'INITIAL WINDOW HYSTERESIS', the first and last above 0",
        )
        _ = self.skips

    @property
    def ramp(self) -> tuple[int, ...]:
        return _counts("train.rampup", self.rampup, "START INCREMENT SAMPLES")

    @property
    def lengths(self) -> tuple[int, ...]:
        return _counts("train.curriculum", self.curriculum, "FIRST LAST STEPS MULTIPLE")

    @property
    def scaling(self) -> tuple[int, ...]:
        return _counts("train.loss_scale", self.loss_scale, "INITIAL WINDOW HYSTERESIS")

    @property
    def skips(self) -> list[range]:
        return _ranges("train.skip_steps", self.skip_steps)


@dataclass(frozen=True)
class EvalSettings:
    every_steps: int = 1000  # the end of the run is evaluated regardless
    batches: int = 20  # the most for each group; 0: no evaluation
    prompts: tuple[str, ...] = ()  # continued at each evaluation; as a flag, one text or `'["one", "two"]'`
    tasks: str = ""  # [task](tasks.md) names or files, separated by commas; each is scored whole at every evaluation

    def __post_init__(self) -> None:
        require_at_least(0, "eval", self, "every_steps", "batches")


@dataclass(frozen=True)
class StopSettings:
    kill_switch: str = ""  # stop when this path exists
    every_steps: int = 0  # save and exit at each multiple of this
    after_minutes: float = 0.0  # since this launch began
    hang_minutes: float = 30.0  # a step that takes longer dumps the stacks and ends the run

    def __post_init__(self) -> None:
        require_at_least(0, "stop", self, "every_steps", "after_minutes", "hang_minutes")

    def kill_switch_is_set(self) -> bool:
        return bool(self.kill_switch) and paths.exists(paths.absolute(self.kill_switch))


@dataclass(frozen=True)
class LogSettings:
    every_steps: int = 10  # between `train` lines
    level: str = "info"  # on process 0; losses and samples show at any level
    replica_level: str = "error"  # on the other processes
    weight_stats: bool = False  # also log `zero_gradients`, and the norms of each layer's weights and gradients
    wandb_project: str = ""  # log to Weights & Biases
    profile_steps: str = ""  # ranges of steps to trace, such as `20-22`

    def __post_init__(self) -> None:
        require_at_least(0, "log", self, "every_steps")
        require_choice("log.level", self.level.lower(), _LOG_LEVELS)
        require_choice("log.replica_level", self.replica_level.lower(), _LOG_LEVELS)
        _ = self.profiled

    @property
    def profiled(self) -> list[range]:
        return _ranges("log.profile_steps", self.profile_steps)
