"""The `optimizer` section of the config."""

import re
from dataclasses import dataclass

from jaxllama.common.errors import require, require_at_least, require_choice, require_positive
from jaxllama.optim.optimizers import OPTIMIZERS


def _factors(key: str, text: str) -> dict[str, float]:
    words = re.sub(r"\s*[=:]\s*", "=", text.lower()).replace(",", " ").replace(";", " ").split()
    try:
        factors = {name: float(factor) for name, factor in (word.split("=") for word in words)}
    except ValueError:
        factors = {}
    require(
        len(factors) == len(words) and all(0 <= factor < 1e30 for factor in factors.values()),
        f"{key}={text!r} is not understood; give each group once, with a factor of 0 or more: 'embedding=40,norm=0.5'",
    )
    return factors


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = "adamw"  # or `adamw8bit`, `muon`
    learning_rate: float = 3e-4  # the peak
    min_learning_rate: float = 0.0  # where the decay ends
    schedule: str = "cosine"  # or `linear`, `constant`, `wsd`
    schedule_unit: str = "steps"  # or `samples`, `tokens`
    warmup: int = 0  # linear from 0
    warmup_unit: str = ""  # empty: `schedule_unit`
    decay_end: int = 0  # from the start of the run; 0: the budget
    cooldown: float = 0.0  # the length of `wsd`'s linear decay; below 1, its share of the run
    beta1: float = 0.9  # Adam's decay of the gradients' mean
    beta2: float = 0.95  # and of their squares' mean
    eps: float = 1e-8  # Adam's epsilon
    momentum: float = 0.95  # Muon's
    weight_decay: float = 0.1  # on everything but norms
    group_rates: str = ""  # as in `embedding=40,norm=4`; also `head`, `projection`, `router`, `adapter`, `token`
    group_decays: str = ""  # factors on `weight_decay`, in the same form
    clip_norm: float = 1.0  # 0: no clipping
    state_dtype: str = "float32"  # or `bfloat16`: the matrices' master weights and moments, rounded stochastically
    offload: bool = False  # keep the moments in the host's memory

    def __post_init__(self) -> None:
        require_at_least(0, "optimizer", self, "learning_rate", "min_learning_rate", "warmup", "decay_end", "cooldown")
        require_at_least(0, "optimizer", self, "weight_decay", "clip_norm")
        _ = self.rate_factors, self.decay_factors
        require_positive("optimizer", self, "eps")
        require_choice("optimizer.name", self.name, OPTIMIZERS)
        require_choice("optimizer.state_dtype", self.state_dtype, ("float32", "bfloat16"))
        require_choice("optimizer.warmup_unit", self.warmup_unit or "steps", ("steps", "samples", "tokens"))
        require_choice("optimizer.schedule", self.schedule, ("cosine", "linear", "constant", "wsd"))
        require_choice("optimizer.schedule_unit", self.schedule_unit, ("steps", "samples", "tokens"))
        for name, beta in (("beta1", self.beta1), ("beta2", self.beta2), ("momentum", self.momentum)):
            require(0 <= beta < 1, f"optimizer.{name}={beta} is out of range; use at least 0 and less than 1")
        require(
            self.min_learning_rate <= self.learning_rate,
            f"optimizer.min_learning_rate={self.min_learning_rate} is above "
            f"optimizer.learning_rate={self.learning_rate}; lower it",
        )
        require(
            not self.decay_end or self.warmup < self.decay_end or self.warmup_unit not in ("", self.schedule_unit),
            f"optimizer.decay_end={self.decay_end} counts from the start of the run, "
            f"so it must be above optimizer.warmup={self.warmup}",
        )
        require(
            (self.schedule == "wsd") == (self.cooldown > 0),
            f"optimizer.cooldown={self.cooldown:g} does not go with optimizer.schedule={self.schedule}: "
            "it is the length of wsd's decay, so set it for wsd and leave it at 0 otherwise",
        )
        require(
            self.cooldown < 1 or self.cooldown % 1 == 0,
            f"optimizer.cooldown={self.cooldown} is not understood; give a whole number, or a share of the run below 1",
        )

    @property
    def rate_factors(self) -> dict[str, float]:
        return _factors("optimizer.group_rates", self.group_rates)

    @property
    def decay_factors(self) -> dict[str, float]:
        return _factors("optimizer.group_decays", self.group_decays)
