"""The `train`, `eval`, `stop` and `log` sections of the config."""

from dataclasses import dataclass

from jaxllama.common.errors import require, require_at_least, require_choice


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 0
    samples: int = 0
    tokens: int = 0
    batch_size: int = 8
    microbatch_size: int = 0
    dtype: str = "bfloat16"
    max_nonfinite_steps: int = 10

    def __post_init__(self) -> None:
        require_at_least(0, "train", self, "steps", "samples", "tokens", "microbatch_size")
        require_at_least(1, "train", self, "batch_size", "max_nonfinite_steps")
        require_choice("train.dtype", self.dtype, ("bfloat16", "float32"))
        require(
            not 0 < self.samples < self.batch_size,
            f"train.samples={self.samples} is less than one batch of train.batch_size={self.batch_size}; raise it",
        )


@dataclass(frozen=True)
class EvalSettings:
    every_steps: int = 1000
    batches: int = 20
    prompts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(0, "eval", self, "every_steps", "batches")


@dataclass(frozen=True)
class LogSettings:
    every_steps: int = 10

    def __post_init__(self) -> None:
        require_at_least(0, "log", self, "every_steps")


@dataclass(frozen=True)
class StopSettings:
    kill_switch: str = ""
    every_steps: int = 0
    after_minutes: float = 0.0
    hang_minutes: float = 30.0

    def __post_init__(self) -> None:
        require_at_least(0, "stop", self, "every_steps", "after_minutes", "hang_minutes")
