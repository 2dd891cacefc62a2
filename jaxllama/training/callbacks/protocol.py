"""What a callback is, and what it sees. Saving, evaluating, sampling and profiling are callbacks too. No JAX here."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxllama.common.errors import UserError, require

Line = dict[str, Any]  # of metrics.jsonl


class Result(NamedTuple):
    """One step's outcome, as Python numbers. The fields mean what they do in metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    batch_size: int
    seq_len: int
    samples: int
    tokens: int
    skipped_steps: int
    nan_steps: int
    skipped_in_a_row: int  # not counting spikes, or the overflows that lower a loss scale
    extras: dict[str, float]
    step_seconds: float
    data_seconds: float  # the host's wait for batches since the last result; the device may have been busy meanwhile
    paused_seconds: float  # in callbacks' `run` since the last result
    is_spike: bool = False  # its update was left out, by `train.spike_sigmas`
    source_losses: Mapping[str, float] = {}  # of the sources that gave this step targets, if the run has several
    source_tokens: Mapping[str, float] = {}  # how many each gave, counted by their weights in the loss


@dataclass(frozen=True)
class RunView:
    """A run after some step. The names that begin with an underscore are for jaxllama's own callbacks."""

    step: int
    last_step: int
    _write: Callable[[Line], None]
    _request_stop: Callable[[], None]
    _state: Any = None
    _stop_reason: str = ""
    _timed_save: bool = False

    @property
    def is_stopping(self) -> bool:
        """Whether this is the last step of this launch, because the run has finished or was asked to stop."""
        return bool(self._stop_reason) or self.step >= self.last_step

    @property
    def weights(self) -> dict[str, Any]:
        """JAX arrays by name. The next step overwrites them, so copy what you want to keep."""
        require(self._state, "a result comes one step late, when its weights are gone; read view.weights in run()")
        return self._state.on_device

    @property
    def _weights(self) -> dict[str, Any]:
        """Where they are kept, which may be the host."""
        return self._state.all_weights

    def log(self, name: str, value: float) -> None:
        """Writes a figure of this step to the console, metrics.jsonl, TensorBoard and W&B."""
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise UserError(f"the value logged as {name!r} is not one number; reduce it first") from None
        self._write({"kind": "custom", "step": self.step, "name": str(name), "value": number})

    def request_stop(self) -> None:
        """The run saves and stops within two steps. It is enough for one host to ask."""
        self._request_stop()

    def _after(self, step: int, state: Any = None, stop_reason: str = "", timed_save: bool = False) -> "RunView":
        return dataclasses.replace(self, step=step, _state=state, _stop_reason=stop_reason, _timed_save=timed_save)


class Callback:
    """Override the methods that you need. Every host calls them."""

    def on_start(self, view: RunView) -> None:
        """Before this launch's first step."""

    def on_result(self, view: RunView, result: Result) -> None:
        """For every step, once the next one is under way. It must be quick, and cannot read the weights."""

    def is_due(self, view: RunView) -> bool:
        """Whether training should pause for `run` after this step. All hosts must give the same answer."""
        return False

    def run(self, view: RunView) -> None:
        """With training paused, and all results up to this step delivered."""

    def on_end(self, view: RunView) -> None:
        """After this launch's last step, unless the run has failed."""


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Refuses what would never be called."""
    require(isinstance(callbacks, Iterable), "callbacks must be a list; write callbacks=[MyCallback()]")
    for callback in (listed := list(callbacks)):
        require(isinstance(callback, Callback), f"{callback!r} is no callback; give an instance of jaxllama.Callback")
        kind = type(callback)
        for name in (name for name in dir(kind) if name.startswith("on_") and not hasattr(Callback, name)):
            raise UserError(f"{kind.__name__}.{name} would never be called; use on_start, on_result, run or on_end")
        require(
            kind.run is Callback.run or kind.is_due is not Callback.is_due,
            f"{kind.__name__}.run would never be called; add is_due, to say after which steps",
        )
    return listed
