"""One launch of `train`: everything before the first step, and the status that it leaves behind."""

import functools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from jaxllama.commands.train_wiring import TrainingRun
from jaxllama.common.console import Transcript, log
from jaxllama.common.errors import Diverged, RunError, UserError, require
from jaxllama.common.outages import is_outage
from jaxllama.common.signals import Interrupted, Signals
from jaxllama.config.schema import Config
from jaxllama.data.batches import summary
from jaxllama.parallel import processes
from jaxllama.parallel.hardware import Hardware
from jaxllama.pretrained import model_source, weight_readers
from jaxllama.run_dir.directory import RunDirectory
from jaxllama.run_dir.launches import Launch
from jaxllama.startup import fitting, hosts, open_data, rehearsal, yardsticks
from jaxllama.startup.open_tasks import open_tasks
from jaxllama.startup.resolve import resolve, with_vocab_size
from jaxllama.startup.starting_point import StartingPoint
from jaxllama.training import host_checks, memory_checks
from jaxllama.training.callbacks.protocol import Callback
from jaxllama.training.metrics import wandb_writer
from jaxllama.training.timesheet import Timesheet
from jaxllama.training.watchdog import Watchdog

_STOPS = {
    "kill_switch": "the kill switch {stop.kill_switch} exists; remove it to go on",
    "callback": "a callback asked for it",
    "signal": "a signal asked for it",
    "time_limit": "stop.after_minutes={stop.after_minutes:g} has passed",
    "step_interval": "stop.every_steps={stop.every_steps}",
}


def train(
    config: Config,
    *,
    devices: Sequence[jax.Device] | None = None,
    signals: Signals | None = None,
    started: float | None = None,
    callbacks: Sequence[Callback] = (),
    command: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns the run's status, once it has finished or stopped cleanly.

    `started` is this launch's start on the monotonic clock. `command` is by default that of this process.
    """
    started = started or time.monotonic()
    timesheet = Timesheet(seconds_ago=time.monotonic() - started)
    with (
        Transcript().listening() as transcript,
        processes.failing_together(),
        (signals or Signals()).catching() as signals,
    ):
        rehearsal.check_schedule(config)
        wandb_writer.check_installed(config.log.wandb_project)
        config = hosts.start_runtime(config)
        directory = RunDirectory(config.run_dir)
        launch = Launch(directory, command or sys.orig_argv, devices or jax.devices(), timesheet, transcript)
        if processes.on_leader(config.stop.kill_switch_is_set):
            with directory.claimed(), launch.recorded():
                _stop_before_starting(config, directory, "kill_switch")
        else:
            _launch(resolve(config), directory, launch, devices, signals, started, callbacks)
        return processes.on_leader(directory.status)


def _launch(
    config: Config,
    directory: RunDirectory,
    launch: Launch,
    devices: Sequence[jax.Device] | None,
    signals: Signals,
    started: float,
    callbacks: Sequence[Callback],
) -> None:
    # A new run that cannot fit leaves no folder behind. An old one has a status, which must say so.
    if not processes.on_leader(directory.status):
        fitting.checked_plan(config, Hardware.of(devices))
    with directory.claimed(), launch.recorded(), _reporting_failure(directory):
        try:
            with processes.interruptible(signals):  # there is nothing to save yet
                run = _set_up(config, directory, launch, devices)
        except Interrupted:
            _stop_before_starting(config, directory, "signal")
            return
        if run:
            with memory_checks.explained_out_of_memory(run.engine.plan):
                reason = run.run(signals, started, callbacks)
            processes.on_leader(lambda: _conclude(config, directory, reason))


def _set_up(
    config: Config, directory: RunDirectory, launch: Launch, devices: Sequence[jax.Device] | None
) -> TrainingRun | None:
    """Quick refusals come before slow work. Returns nothing if the run has already finished."""
    start = StartingPoint(config, directory)
    rehearsal.check_lora(config, start, directory)
    if rehearsal.check_saved(config, start, directory):
        return None
    fitting.checked_plan(config, Hardware.of(devices))  # before any download
    catalog = open_data.open_catalog(config, start, directory)
    encoder = catalog.encoder
    config = with_vocab_size(config, encoder.tokenizer.vocab_size)
    start.check(config)
    fitting.announce(plan := fitting.checked_plan(config, Hardware.of(devices)))
    host_checks.warn_if_a_save_may_not_fit(plan)
    tasks = open_tasks(config, start, encoder.tokenizer)
    data = open_data.open_datasets(config, catalog)
    order = start.order(config, data)
    if rehearsal.says_finished(order.schedule, start, directory):
        return None
    schedule = order.schedule
    end = schedule.position(schedule.last_step)
    config = start.inherit(config)
    data, names = yardsticks.named(config, data, start)
    summary.describe(data, order.mixture, end.row)
    log.info(f"budget: {end.steps:,} steps, {end.tokens:,} tokens")
    if schedule.warmup_end >= schedule.decay_end:
        log.warning(f"the run ends within optimizer.warmup={config.optimizer.warmup}, before the learning rate peaks")
    elif config.optimizer.schedule != "constant" and schedule.learning_rate(schedule.last_step) == 0:
        log.warning(f"the learning rate is 0 from optimizer.decay_end={schedule.decay_end} on, before the budget's end")
    if config.init_from and not start.record:
        # Now, while a slow download is not taken for a hang. A hub model's folder is named after its revision.
        revisions = processes.gather(os.path.basename(weight_readers.fetch(model_source.describe(config.init_from))))
        require(
            len(set(revisions)) == 1, f"the hosts have different revisions of {config.init_from}; clear their caches"
        )
    for skip in config.train.skips:
        if skip.start > start.step:
            log.info(f"before step {skip.start}, {len(skip)} batch(es) of data will be skipped (train.skip_steps)")
    # The hosts tune their kernels together, so one that is stuck would hold the others here for a day.
    watchdog = Watchdog(config.stop.hang_minutes, launch.on_hang)
    with watchdog.watching(), launch.timesheet.during("compiling"):
        compiling = functools.partial(watchdog.progress, compiling_next=True)
        engine = fitting.fitting_engine(config, plan, compiling, saves=True)
    return TrainingRun(config, directory, launch, start, engine, encoder, data, order, names, watchdog, tasks)


def _stop_message(config: Config, directory: RunDirectory, reason: str) -> str:
    return f"stopped at step {directory.step}: {_STOPS[reason].format(stop=config.stop)}"


def _stop_before_starting(config: Config, directory: RunDirectory, reason: str) -> None:
    message = _stop_message(config, directory, reason)
    processes.on_leader(lambda: directory.report_early_end("stopped", reason, message))
    log.info(message)


def _conclude(config: Config, directory: RunDirectory, reason: str) -> None:
    message = _stop_message(config, directory, reason) if reason else f"finished at step {directory.step}"
    directory.write_status("stopped" if reason else "finished", reason, message)
    log.info(message + (". The same command carries on from there." if reason else f"; the run is in {directory.path}"))


@contextmanager
def _reporting_failure(directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except Diverged as error:
        directory.report_early_end("failed", "diverged", str(error))
        raise
    except Exception as error:
        # These two record no reason, so that launchers start the run again, as they do after a kill.
        if processes.has_lost_a_peer(error):  # a preemption, or an error that its own host has recorded
            raise RunError(f"contact with another host was lost ({error}); the same command resumes") from error
        if is_outage(error):
            raise RunError(f"a server or the network is down ({error}); the same command resumes") from error
        if isinstance(error, OSError):
            message = f"a storage fault ended the run ({error}); make room or repair it, then run the command again"
            directory.report_early_end("failed", "error", message)
            raise RunError(message) from error
        explained = isinstance(error, UserError | RunError)
        directory.report_early_end("failed", "error", str(error) if explained else f"{type(error).__name__}: {error}")
        raise
