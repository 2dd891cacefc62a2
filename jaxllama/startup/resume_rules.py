"""What may change when a run is resumed or forked. A key that is not listed here may not."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxllama.common import paths
from jaxllama.common.errors import UserError, require
from jaxllama.config import schema
from jaxllama.config.recipe import check_rates_suit
from jaxllama.config.schema import Config
from jaxllama.model.settings import FORKABLE_KEYS, FREE_KEYS
from jaxllama.startup import stage_rules
from jaxllama.training.schedule import Epoch, Position, Schedule

# These do not change what is learned.
_FREE_SECTIONS = ("mesh", "checkpoint", "eval", "stop", "log", "distributed")
_FREE_KEYS = (
    "run_dir",
    "fork_from",
    "init_from",
    *(f"model.{key}" for key in FREE_KEYS),
    "data.valid",
    "data.test",
    "data.cache_dir",
    "data.prepare_limit_gib",
    "train.microbatch_size",
    "train.max_nonfinite_steps",
    "train.offload_parameters",
    "optimizer.offload",
)
# These are judged by the tokens that they give, so that files can move.
DATA_KEYS = (
    "data.train",
    "data.stages",
    "data.split",
    "data.tokenizer",
    "data.text_field",
    "data.add_bos",
    "data.add_eos",
    "data.skip_bad_records",
)
# These are judged by the learning rates that they give.
_BUDGET_KEYS = ("train.steps", "train.samples", "train.tokens", "train.epochs")
_DECAY_END = "optimizer.decay_end"
_SKIPS = "train.skip_steps"  # free ahead of the checkpoint
_BATCH_KEYS = ("train.batch_size", "train.rampup", "train.curriculum", "data.seq_len")
_FORK_FIXED_KEYS = (
    *("optimizer.name", "optimizer.state_dtype"),
    *("lora.rank", "lora.alpha", "lora.targets", "data.extra_tokens"),
)


def differences(saved: Config, now: Config, among: Callable[[str], bool], between: str = "; ") -> str:
    before, after = (schema.flatten(schema.to_dict(config)) for config in (saved, now))
    changed = [key for key in after if before[key] != after[key] and among(key)]
    return between.join(f"{key} was {before[key]!r} and is now {after[key]!r}" for key in changed)


def _is_shape(key: str) -> bool:
    return key.startswith("model.") and key.removeprefix("model.") not in FORKABLE_KEYS


def _is_fixed_in_a_fork(key: str) -> bool:
    return key in _FORK_FIXED_KEYS or _is_shape(key)


def refusal(run_dir: str, step: int, problem: str, key: str | None = "fork_from") -> UserError:
    """`key` is the one with which a new run could go on from this one, if there is any."""
    kept = "training state" if key == "fork_from" else "weights"
    advice = f"; to carry the {kept} over to it, add --config.{key}={run_dir}@{step}" if key else ""
    return UserError(f"cannot resume {run_dir}: {problem}. Undo the change, or choose a new run_dir{advice}")


def _key_to_go_on_with(saved: Config, now: Config) -> str | None:
    if differences(saved, now, _is_shape):
        return None
    return "init_from" if differences(saved, now, _is_fixed_in_a_fork) else "fork_from"


def schedule_of(config: Config, origin: Position) -> Schedule:
    return Schedule(config.train, config.optimizer, config.data.seq_len, origin)


def resumed_schedule(record: dict[str, Any], now: Config | None = None) -> Schedule:
    """By default under the checkpoint's own config. Of the data, only stages can change the length of an epoch."""
    config = now or schema.from_dict(record["config"])
    schedule = schedule_of(config, Position(**record["schedule_origin"]))
    is_known = record.get("epoch") and record["config"]["data"].get("stages", "") == config.data.stages
    return dataclasses.replace(schedule, epoch=Epoch(**record["epoch"])) if is_known else schedule


def is_final(record: dict[str, Any]) -> bool:
    return record["step"] >= resumed_schedule(record).last_step


def check_resume(record: dict[str, Any], now: Config) -> None:
    saved = schema.from_dict(record["config"])
    require(
        not now.fork_from or _checkpoint_named(now.fork_from) == _checkpoint_named(saved.fork_from),
        f"cannot resume {now.run_dir} with fork_from={now.fork_from}: it has a checkpoint of its own, and "
        + (f"was forked from {saved.fork_from}" if saved.fork_from else "is no fork")
        + ". To resume it, leave fork_from out; to fork, choose a new run_dir",
    )
    judged_otherwise = (*_FREE_KEYS, *DATA_KEYS, *_BUDGET_KEYS, _DECAY_END, _SKIPS)
    changes = differences(
        saved, now, lambda key: key not in judged_otherwise and key.split(".")[0] not in _FREE_SECTIONS
    )
    if changes:
        raise refusal(now.run_dir, record["step"], changes, _key_to_go_on_with(saved, now))

    _check_skips(saved, now, record["step"])
    check_stage_places(record, now)
    if (schedule := resumed_schedule(record, now)).knows_its_end:
        check_resumed_budget(record, now, schedule)


def check_stage_places(record: dict[str, Any], now: Config) -> None:
    saved, step = schema.from_dict(record["config"]).data, record["step"]
    if moved := stage_rules.moved_on_resume(saved, now.data, resumed_schedule(record), step):
        raise refusal(now.run_dir, step, moved)


def check_resumed_budget(record: dict[str, Any], now: Config, new: Schedule) -> None:
    saved, old = schema.from_dict(record["config"]), resumed_schedule(record)
    budget_changes = differences(saved, now, lambda key: key in _BUDGET_KEYS)
    if not budget_changes and now.train.epochs and old.epoch != new.epoch:
        budget_changes = (
            f"with the sources of data.stages, train.epochs={now.train.epochs:g} was {old.last_step:,} steps and is "
            f"now {new.last_step:,}"
        )
    if not _moves_learning_rate(old, new) or (budget_changes and now.optimizer.decay_end):
        return
    if not budget_changes:
        raise refusal(now.run_dir, record["step"], differences(saved, now, lambda key: key == _DECAY_END))
    raise UserError(
        f"cannot resume {now.run_dir}: {budget_changes}, and that would move the learning rate. Choose with "
        f"--config.{_DECAY_END}={old.decay_end} to keep the decay as it was, or --config.{_DECAY_END}={new.decay_end} "
        f"to fit it to the new budget. For another schedule, use a new run_dir with "
        f"fork_from={now.run_dir}@{record['step']}"
    )


def _checkpoint_named(fork_from: str) -> tuple[str, int]:
    run_dir, _, step = fork_from.rpartition("@")
    return paths.absolute(run_dir), int(step or -1)


def _check_skips(saved: Config, now: Config, step: int) -> None:
    before, after = ([skip for skip in config.train.skips if skip.start <= step] for config in (saved, now))
    require(
        before == after,
        f"{differences(saved, now, lambda key: key == _SKIPS)}, but the checkpoint is at step {step}, and a skip acts "
        f"at its first step. Keep the earlier ranges and add later ones, or use fork_from with an earlier step",
    )


def _moves_learning_rate(old: Schedule, new: Schedule) -> bool:
    decays = old.optimizer.schedule != "constant"
    past_warmup = getattr(old.position(old.last_step - 1), old.optimizer.schedule_unit) > old.warmup_end
    return decays and past_warmup and old.decay_end != new.decay_end


def check_fork(record: dict[str, Any], now: Config) -> None:
    saved = schema.from_dict(record["config"])
    tokens = differences(saved, now, lambda key: key == "data.extra_tokens")
    require(
        not tokens,
        f"fork_from={now.fork_from} keeps that run's tokenizer, but {tokens}. Undo the change; or to add tokens, take "
        f"only the weights, with init_from={now.fork_from} in place of fork_from",
    )
    changes = differences(saved, now, _is_fixed_in_a_fork)
    require(
        not changes, f"fork_from={now.fork_from} keeps that run's model and optimizer, but {changes}; undo the change"
    )
    check_rates_suit(now, saved, f"fork_from={now.fork_from}")
    _check_skips(saved, now, record["step"])
    schedule = schedule_of(now, Position(**record["position"]))
    stage_rules.check_fork(saved.data, now.data, schedule.origin)
    if now.optimizer.warmup_unit not in ("", now.optimizer.schedule_unit) and now.optimizer.warmup:
        before = schedule_of(saved, Position(**record["schedule_origin"])).warmup_end
        shapes = differences(saved, now, lambda key: key in _BATCH_KEYS)
        require(
            not shapes or getattr(schedule.origin, now.optimizer.warmup_unit) <= now.optimizer.warmup,
            f"{shapes}, which would move the end of a warm-up that is over; clear optimizer.warmup_unit and give "
            f"optimizer.warmup in the schedule's unit (it was {before})",
        )
    if schedule.knows_its_end:
        check_forked_budget(now, schedule)


def check_forked_budget(now: Config, schedule: Schedule) -> None:
    schedule.check_decay()
    require(
        schedule.last_step > schedule.origin.steps,
        f"fork_from={now.fork_from} has already spent the budget, which counts from the start of that run "
        f"({', '.join(f'{v:,} {k}' for k, v in dataclasses.asdict(schedule.origin).items() if k != 'row')}); "
        + ("raise train.epochs" if now.train.epochs else "raise train.steps, train.samples or train.tokens"),
    )
