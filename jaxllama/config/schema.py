"""The whole config, and its conversion to and from plain dictionaries."""

import dataclasses
import difflib
import operator
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jaxllama.checkpoint.settings import CheckpointSettings
from jaxllama.common.errors import UserError, require
from jaxllama.config import values
from jaxllama.data.settings import DataSettings
from jaxllama.model.settings import LoraSettings, ModelSettings
from jaxllama.optim.optimizers import OPTIMIZERS
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.parallel.settings import DistributedSettings, MeshSettings
from jaxllama.training.settings import EvalSettings, LogSettings, StopSettings, TrainSettings


@dataclass(frozen=True)
class Given:
    """What the user set, as opposed to what a default, a preset or a stored run supplied."""

    FLAG: ClassVar[str] = "a flag"

    values: Mapping[str, Any] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)  # where each key was set, for messages
    arguments: tuple[str, ...] = ()  # the command's, to repeat in advice

    def flags_only(self) -> "Given":
        return dataclasses.replace(self, values={k: v for k, v in self.values.items() if self.places[k] == self.FLAG})


@dataclass(frozen=True)
class Config:
    run_dir: str = ""  # a folder or a `gs://` path; empty: `runs/CONFIG_NAME`
    seed: int = 0  # for the weights, the order of rows, prefixes and dropout
    init_from: str = ""  # a model to start from: its weights, shape and tokenizer
    fork_from: str = ""  # `RUN_DIR@STEP`, to start from that checkpoint
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    stop: StopSettings = field(default_factory=StopSettings)
    log: LogSettings = field(default_factory=LogSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    given: Given = field(default_factory=Given, compare=False)

    def with_given(self, given: Given) -> "Config":
        return dataclasses.replace(self, given=given)

    def with_token_rows(self, rows: range) -> "Config":
        """Only LoRA sets them apart."""
        return (
            dataclasses.replace(self, lora=dataclasses.replace(self.lora, token_rows=rows)) if self.lora.rank else self
        )

    @property
    def parent_run_dir(self) -> str:
        return self.fork_from.rpartition("@")[0]

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed={self.seed} is out of range; use 0 to {2**32 - 1}")
        require(
            not self.fork_from or (self.fork_from.rpartition("@")[2].isdecimal() and "@" in self.fork_from[1:]),
            f"fork_from={self.fork_from!r} is not understood; write RUN_DIR@STEP, such as runs/7b@12000",
        )
        if self.lora.rank:
            require(
                OPTIMIZERS[self.optimizer.name].trains_adapters,
                f"optimizer.name={self.optimizer.name} cannot be combined with lora.rank: "
                "the matrices that it works on are frozen",
            )
        if self.optimizer.state_dtype == "bfloat16":
            require(
                self.train.dtype == "bfloat16",
                f"optimizer.state_dtype=bfloat16 cannot be combined with train.dtype={self.train.dtype}; use bfloat16",
            )
            require(
                not self.lora.rank,
                "optimizer.state_dtype=bfloat16 cannot be combined with lora.rank: adapters always keep float32, and "
                "the base has no master copy; leave it at float32",
            )
        if self.model.num_experts:
            require(not self.train.fp8, "train.fp8 cannot be combined with model.num_experts; turn it off")
            require(
                not self.lora.rank or {*self.lora.chosen} <= {*"qkvo"},
                f"lora.targets={self.lora.targets} cannot be combined with model.num_experts, since experts take no "
                "adapters; choose among q,k,v,o",
            )
        if lengths := self.train.lengths:
            require(
                lengths[1] <= self.data.seq_len,
                f"train.curriculum={self.train.curriculum!r} ends above data.seq_len={self.data.seq_len}; lower it",
            )
            require(
                self.data.objective == "causal",
                f"train.curriculum cannot be combined with data.objective={self.data.objective}: it cuts rows short",
            )
        scheme, is_url, _ = self.run_dir.partition("://")
        require(
            not is_url or scheme in ("gs", "file"),
            f"run_dir={self.run_dir!r} is not supported; use a folder or a gs:// path",
        )


SECTIONS: dict[str, Any] = {
    name: kind
    for name, kind in typing.get_type_hints(Config).items()
    if dataclasses.is_dataclass(kind) and kind is not Given
}


def _keys(kind: Any, prefix: str) -> dict[str, tuple[Any, Any]]:
    hints = typing.get_type_hints(kind)
    fields = (entry for entry in dataclasses.fields(kind) if entry.metadata.get("is_key", True))
    plain = [entry for entry in fields if not dataclasses.is_dataclass(hints[entry.name])]
    return {prefix + entry.name: (hints[entry.name], entry.default) for entry in plain}


# Each key's type and default, by its dotted name.
KEYS = _keys(Config, "") | {k: v for name, kind in SECTIONS.items() for k, v in _keys(kind, f"{name}.").items()}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping) and not prefix
        flat |= flatten(value, f"{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def check_key(key: str) -> None:
    if key not in KEYS:
        same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = same_name or difflib.get_close_matches(key, KEYS, n=1, cutoff=0)
        raise UserError(f"there is no config key {key!r}; did you mean {' or '.join(nearest)}?")


def from_flat(flat: Mapping[str, Any]) -> Config:
    """Keys that are left out take their defaults."""
    for key in flat:
        check_key(key)
    nested = nest({key: values.convert(key, KEYS[key][0], value) for key, value in flat.items()})
    return Config(**{name: SECTIONS[name](**value) if name in SECTIONS else value for name, value in nested.items()})


def from_dict(nested: Mapping[str, Any]) -> Config:
    return from_flat(flatten(nested))


def to_dict(config: Config) -> dict[str, Any]:
    return nest({key: operator.attrgetter(key)(config) for key in KEYS})
