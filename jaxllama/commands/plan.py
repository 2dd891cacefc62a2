"""What a run needs, and whether it fits, worked out without the hardware. Nothing is tokenized or trained."""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxllama.checkpoint import retention, storage
from jaxllama.checkpoint.folders import StepFolders
from jaxllama.commands import plan_text
from jaxllama.common import paths
from jaxllama.common.console import log, log_lines, size
from jaxllama.common.errors import RunError, UserError, require
from jaxllama.config.schema import Config
from jaxllama.data.batches import datasets, summary
from jaxllama.data.corpus import megatron
from jaxllama.data.prepare import tokenizer_training
from jaxllama.data.prepare.catalog import Catalog, encoder_for
from jaxllama.parallel import chips, targets
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.targets import Target
from jaxllama.run_dir.directory import RunDirectory
from jaxllama.startup import find_data, fitting, rehearsal, resume_rules, run_order, stage_rules
from jaxllama.startup.resolve import resolve, stated_vocab_size, with_vocab_size
from jaxllama.startup.run_order import RunOrder
from jaxllama.startup.starting_point import StartingPoint
from jaxllama.training import host_checks, memory_checks
from jaxllama.training.planning import footprint, plan_search, step_time
from jaxllama.training.planning.step_plan import StepPlan
from jaxllama.training.schedule import Position, Schedule
from jaxllama.training.stored_state import checkpoint_bytes

_GIB = 2**30
_DATA_SECONDS = 5  # a bucket or a hub that is slow or out of reach must not hold up the rest
_EPOCH_SECONDS = 120  # when the budget depends on the data, it is worth waiting for
_SLOW_DATA = "the data is slow to open; `jaxllama prepare` prints its size"
_WORTH_A_CHANGE = 1.02  # the estimate of time cannot tell closer plans apart


def plan(
    config: Config,
    *,
    target: Target | None = None,
    memory_gib: float | None = None,
    mfu: float = 0.4,
    compiled: bool = False,
) -> dict[str, Any]:
    """`memory_gib` stands for the memory of this machine's devices. A target has its own."""
    require(0 < mfu <= 1, f"--mfu={mfu:g} is out of range; use a share of the peak, such as 0.4")
    config = resolve(config, several_hosts=bool(target and target.device_count > 8))
    # Only for a fork, so that a new run can be planned without access to its bucket.
    start = StartingPoint(config, RunDirectory(config.run_dir)) if config.fork_from else None
    schedule = start.schedule(config) if start else resume_rules.schedule_of(config, Position())
    stage_steps = stage_rules.steps_of(config.data, schedule)
    opened = _in_background(lambda: _order(config, start), _DATA_SECONDS if schedule.knows_its_end else _EPOCH_SECONDS)
    config = with_vocab_size(config, stated_vocab_size(config) or find_data.tokenizer_of(config, {}).vocab_size)
    if start:
        start.check(config)
        start.inherit(config)
    if target and compiled:
        config, step = fitting.to_compile_for(config, target)
    else:
        step = fitting.choose(config, Hardware.named(target) if target else _own_hardware(memory_gib))
    fitting.announce(step)
    needed = footprint.total(step)
    if compiled:
        log.info(f"compiling the step for {step.hardware.count} x {step.hardware.chip.device_kind}")
        engine, needed = fitting.confirm(config, step)
        step = engine.plan
    host_problem = None if target else host_checks.shortage(step) or None  # a target says nothing of its hosts
    fits = (needed if compiled else footprint.ceiling(step)) <= step.hardware.memory and not host_problem
    room = memory_checks.room_after(step, needed)
    order, problem = opened()
    schedule, sources = (order.schedule, _sources(order)) if order else (schedule, [])
    end = schedule.position(schedule.last_step) if schedule.knows_its_end else None
    # A ramp's short steps are quicker, and a fork does not repeat its parent's. One step is enough to compare layouts.
    steps = (end.tokens - schedule.origin.tokens) / (config.train.batch_size * config.data.seq_len) if end else 1

    def hours_by_part(step: StepPlan) -> dict[str, float]:
        return {name: steps * seconds / 3600 for name, seconds in step_time.parts(step, mfu).items()}

    best = plan_search.recommend(step.spec, step.hardware, room)
    if best and not target and host_checks.shortage(best):
        best = None
    hours, best_hours = (sum(hours_by_part(one).values()) if one else math.inf for one in (step, best))
    if fits and hours < _WORTH_A_CHANGE * best_hours:
        best, best_hours = step, hours
    is_known = bool(end and chips.peak_flops(step.hardware.chip.device_kind))
    result = {
        "parameters": step.spec.blueprint.parameter_count,
        "steps": end and end.steps,
        "tokens": end and end.tokens,
        "stages": _stages(schedule, stage_steps),
        "sources": sources,
        "sources_problem": problem,
        **_as_chosen(step),
        **_storage(config, step, end, schedule.origin, sources),
        "gib_by_part": {name: count / _GIB for name, count in footprint.parts(step).items()},
        "gib_per_device": needed / _GIB,
        "compiled": compiled,
        "gib_limit": step.hardware.memory / _GIB,
        "mfu": mfu,
        "hours": hours if is_known else None,
        "hours_by_part": hours_by_part(step) if is_known else None,
        "fits": fits,
        "host_problem": host_problem,
        "recommended": best and best.settings(),
        "recommended_hours": best_hours if best and is_known else None,
        "suggestion": best.settings() if best and not fits else None,
    }
    log_lines(plan_text.as_text(result, step_time.assumptions(step, mfu)))
    summary.warn_of_unreached([after for after in stage_steps[1:] if end and after >= end.steps])
    need = "the compiler needs" if compiled else "by the estimate it needs"
    share = f"{need} {size(needed)} of {size(step.hardware.memory)}"
    if fits:
        advice = "this layout"
        if best and best is not step:
            advice = f"about {hours / best_hours:.2f} times as fast{host_checks.proviso(best)}, with"
        log_lines(f"fits: {share}\nrecommended: {advice}:\n  {memory_checks.as_flags(best or step)}")
    elif host_problem:
        log.info(f"does not fit: {host_problem}")
    elif needed <= step.hardware.memory:
        log.info(
            f"may not fit: {share}, which is too close to tell without --compile. {memory_checks.remedy(step, room)}"
        )
    else:
        log.info(f"does not fit: {need} {memory_checks.shortfall(step, needed)}")
    return result


def checked_plan(config: Config, *, target: Target | None, **options: Any) -> dict[str, Any]:
    """As `plan`, but raises one error for all that would keep `train` from starting."""
    result: dict[str, Any] = {}

    def check_fit() -> None:
        result.update(plan(config, target=target, **options))
        require(not result["host_problem"], result["host_problem"])
        need = f"{result['gib_per_device']:.1f} of {result['gib_limit']:.1f} GiB per device"
        require(result["fits"], f"the step needs {need}, and cannot be counted on to fit; see the advice above")

    def check_disk() -> None:
        if result:
            folders, one = StepFolders(paths.absolute(config.run_dir)), result["checkpoint_gib"] * _GIB
            held = min(round((result["checkpoints_disk_gib"] or 0) * _GIB / one), (config.checkpoint.keep or 1) + 1)
            storage.check_room(folders.root, round(one), max(1, held - len(folders.steps())))

    # The launchers start a process for each GPU, and several processes look for their tokens beside run_dir.
    rehearsal.rehearse(config, several_hosts=bool(target and target.device_count > 1), checks=[check_fit, check_disk])
    log.info("checked: nothing was found that train would refuse")
    return result


def _own_hardware(memory_gib: float | None) -> Hardware:
    chips.claim_gpu_memory()
    chips.hint_scheduler()
    own = Hardware.of()
    return dataclasses.replace(own, memory=int(targets.usable(own.chip, memory_gib) * _GIB)) if memory_gib else own


def _as_chosen(step: StepPlan) -> dict[str, Any]:
    exchanges = list(step_time.exchanges(step))
    sent = {axis: sum(x.sent for x in exchanges if x.axis == axis) / _GIB for axis in step.layout.mesh.shape}
    return {
        "devices": step.hardware.count,
        "mesh": dict(step.layout.mesh.shape),
        "zero_stage": step.layout.settings.zero_stage,
        "remat": str(step.remat),
        "microbatch_size": step.rows,
        "gib_sent_by_axis": sent,
    }


def _storage(
    config: Config, step: StepPlan, end: Position | None, origin: Position, sources: list[dict[str, Any]]
) -> dict[str, float | None]:
    """The disk, and the hosts' memory."""
    steps = end.steps - origin.steps if end else 0
    settings, one = config.checkpoint, checkpoint_bytes(step.placement.state) / _GIB
    milestones = steps // settings.keep_every_steps if settings.keep_every_steps else 0
    seconds = step_time.total(step) * steps
    by_time = seconds / (60 * settings.every_minutes) if settings.every_minutes else 0
    saves = 1 + math.floor(max(by_time, steps / settings.every_steps if settings.every_steps else 0))
    periods = map(retention.period, range(settings.keep_tiers)) if seconds > retention.HOUR else ()
    tiers = sum(1 + (seconds > period) for period in periods)
    # Old ones go only after the next is safe, and the last healthy one stays through a spike.
    kept = milestones + min(
        settings.keep + 2 + tiers + len(config.data.later_stages) if settings.keep else saves, saves
    )
    tokens = sum(source["tokens"] for source in sources) or (end or origin).tokens
    # `pairs` and `chat` mark their targets in the lowest bit.
    itemsize = np.dtype(megatron.dtype_for(config.model.vocab_size * (2 if config.data.examples else 1))).itemsize
    return {
        "checkpoint_gib": one,
        "checkpoints_disk_gib": one * kept if end else None,
        "tokens_disk_gib": tokens * itemsize / _GIB if end else None,
        "host_gib_per_device": step.placement.state_bytes["host"] / _GIB,
        "save_host_gib_per_device": host_checks.bytes_during_a_save(step) / _GIB,
    }


def _stages(schedule: Schedule, steps: list[int]) -> list[dict[str, int | None]]:
    """`data.train` and each stage, with the steps and tokens that it gets of this run."""
    if not schedule.knows_its_end:
        return [{"after_step": step, "steps": None, "tokens": None} for step in steps]
    edges = [schedule.position(min(step, schedule.last_step)) for step in (*steps, schedule.last_step)]
    return [
        {"after_step": step, "steps": stop.steps - start.steps, "tokens": stop.tokens - start.tokens}
        for step, start, stop in zip(steps, edges[:-1], edges[1:], strict=True)
    ]


def _order(config: Config, start: StartingPoint | None) -> RunOrder:
    require(config.data.train.strip(), "data.train is not set")
    listings = find_data.listings_of(config)
    require(not tokenizer_training.is_still_to_train(config.data, listings), "`jaxllama prepare` has not been run")
    catalog = Catalog(
        listings, encoder_for(config.data, find_data.tokenizer_of(config, listings)), config.data.cache_dir
    )
    require(not catalog.unprepared_bytes(), f"`jaxllama prepare` has not finished in {config.data.cache_dir}")
    catalog.prepare()  # at most joins the parts that other machines have finished
    data = datasets.build(config.data, catalog, config.seed)
    return start.order(config, data) if start else run_order.new(config, data)


def _sources(order: RunOrder) -> list[dict[str, Any]]:
    schedule, mixture, trained = order.schedule, order.mixture, order.tokens_by_source()
    taken = mixture.taken(schedule.position(schedule.last_step).row)
    return [
        {
            "source": part.span.label,
            "tokens": part.span.tokens,
            "trained_tokens": trained[part.identity],
            "epochs": taken[part.identity] / part.count,
            "shares": mixture.shares(part),
        }
        for part in mixture.parts
    ]


def _in_background(work: Callable[[], RunOrder], seconds: float) -> Callable[[], tuple[RunOrder | None, str | None]]:
    """Starts `work`, and returns a function that waits so long for its result, or says why there is none."""
    outcomes: list[tuple[RunOrder | None, str | None]] = [(None, _SLOW_DATA)]

    def run() -> None:
        try:
            outcomes.append((work(), None))
        except (UserError, RunError, OSError) as error:
            outcomes.append((None, str(error)))

    def answer() -> tuple[RunOrder | None, str | None]:
        thread.join(seconds)
        return outcomes[-1]

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return answer
