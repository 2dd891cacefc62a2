"""The steps and the rows of a run: a new one's, or those that go on from a checkpoint."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxllama.checkpoint.retention import Record
from jaxllama.common import threads
from jaxllama.common.console import log
from jaxllama.common.errors import require
from jaxllama.config import schema
from jaxllama.config.schema import Config
from jaxllama.data.batches.datasets import Datasets
from jaxllama.data.batches.mixture import Mixture, MixtureStart
from jaxllama.data.batches.rows import ranges_by_corpus
from jaxllama.data.batches.staged import StagedMixture
from jaxllama.data.prepare.listing import Listing
from jaxllama.parallel import processes
from jaxllama.startup import resume_rules, stage_rules
from jaxllama.training.schedule import Epoch, Position, Schedule

# With another of these, the same text gives other rows, and the rows that are unread cannot be told from the rest.
_RECUTTING_KEYS = ("data.seq_len", "data.objective", "data.text_field", "data.add_bos", "data.add_eos")


@dataclass(frozen=True)
class RunOrder:
    """The schedule and the row order that a run follows. Each may have taken over from another's at a fork."""

    schedule: Schedule
    mixture: StagedMixture

    def record(self, config: Config, step: int) -> Record:
        """What a checkpoint keeps beside its arrays, to resume from it or to refuse to.

        Stages to come may still change, so the digest is of the rows that would follow if the current one went on.
        """
        position, (*earlier, current) = self.schedule.position(step), self.mixture.begun(step)
        first_origin = dataclasses.asdict(self.mixture.stages[self.mixture.first].origin)
        stages = {"earlier_stages": [stage.sources for stage in earlier], "first_origin": first_origin}
        return {
            "config": schema.to_dict(config),
            "position": dataclasses.asdict(position),
            "schedule_origin": dataclasses.asdict(self.schedule.origin),
            "epoch": self.schedule.epoch and dataclasses.asdict(self.schedule.epoch),
            "data": {
                "sources": current.sources,
                "origin": dataclasses.asdict(current.origin),
                "taken": current.taken(position.row),
                "order": current.order_digest(position.row),
                **(stages if earlier else {}),
            },
        }

    def tokens_by_source(self) -> collections.Counter[str]:
        """What this run's own steps train on, by identity. Skipped rows and a curriculum's dropped tails are not."""
        tokens: collections.Counter[str] = collections.Counter()
        for rows, length in self.schedule.rows_by_length():
            before, after = self.mixture.taken(rows.start), self.mixture.taken(rows.stop)
            tokens.update({identity: (after[identity] - before[identity]) * length for identity in before})
        return tokens


def _order(config: Config, data: Datasets, start: Position, origin: MixtureStart) -> RunOrder:
    schedule = resume_rules.schedule_of(config, start)
    starts = [(step, schedule.position(step).row) for step in stage_rules.steps_of(config.data, schedule)]
    mixture = StagedMixture(data.training, starts, origin)
    sizes = {part.identity: part.count for part in mixture.parts}
    of_other_data = sum(rows for identity, rows in origin.taken.items() if identity not in sizes)
    epoch = Epoch(sum(sizes.values()), min(of_other_data, start.samples))  # rows that were skipped are no samples
    schedule = dataclasses.replace(schedule, epoch=epoch)
    if config.train.epochs:  # any other budget is checked before the data is opened
        schedule.check_decay()
    return RunOrder(schedule, mixture)


def _recorded_stages(record: Record) -> list[list[list[str]]]:
    return [*record["data"].get("earlier_stages", ()), record["data"]["sources"]]


def _has_the_recorded_rows(mixture: Mixture, record: Record) -> bool:
    data = record["data"]
    return mixture.sources == data["sources"] and mixture.order_digest(record["position"]["row"]) == data["order"]


def new(config: Config, data: Datasets) -> RunOrder:
    return _order(config, data, Position(), MixtureStart())


def resumed(config: Config, data: Datasets, run_dir: str, record: Record) -> RunOrder:
    origin = MixtureStart(**record["data"].get("first_origin", record["data"]["origin"]))
    order = _order(config, data, Position(**record["schedule_origin"]), origin)
    resume_rules.check_stage_places(record, config)
    begun = order.mixture.begun(record["step"])
    for index, (before, stage) in enumerate(zip(_recorded_stages(record), begun, strict=False)):
        if before != stage.sources:
            problem = _data_change(schema.from_dict(record["config"]), config, index, before, stage.sources)
            raise resume_rules.refusal(run_dir, record["step"], problem)
    if not _has_the_recorded_rows(begun[-1], record):
        problem = "this jaxllama would put the rows in another order than the one that saved it"
        raise resume_rules.refusal(run_dir, record["step"], problem)
    resume_rules.check_resumed_budget(record, config, order.schedule)
    return order


def _data_change(saved: Config, config: Config, index: int, *sources: list[list[str]]) -> str:
    """`sources` are those of stage `index`, as they were and as they are."""
    keys = {*resume_rules.DATA_KEYS, "data.valid"} - {"data.stages", *["data.train"] * bool(index)}
    changes = resume_rules.differences(saved, config, lambda key: key in keys)
    was, is_now = (", ".join(identity for identity, _ in stage)[:300] for stage in sources)
    if index:
        before, now = (x.data.later_stages[index - 1] for x in (saved, config))
        if before.sources != now.sources:
            changes = f"its sources were {before.text!r} and are now {now.text!r}"
        return f"in data.stages, {now.name} has begun, and is no longer the same: " + (
            changes or f"the files of {now.text!r} have changed (content was {was}, now {is_now})"
        )
    return "the training data is no longer the same: " + (
        changes
        or resume_rules.differences(saved, config, lambda key: key == "data.stages" and _is_recut(*sources))
        or f"the files of data.train={config.data.train!r} have changed (content was {was}, now {is_now}). If they "
        "have not, an earlier jaxllama read them by other rules: set data.cache_dir to a copy of the run's cache, "
        "or to a new one that you fill with that version's `prepare`"
    )


def _is_recut(before: list[list[str]], now: list[list[str]]) -> bool:
    """A new range with too few documents makes all ranges of its corpus fall between tokens."""
    return [identity.split()[0] for identity, _ in before] == [identity.split()[0] for identity, _ in now]


def forked(config: Config, data: Datasets, run_dir: str, record: Record) -> RunOrder:
    saved, position, taken = schema.from_dict(record["config"]), Position(**record["position"]), record["data"]["taken"]
    first = stage_rules.steps_of(config.data, resume_rules.schedule_of(config, position)).count(position.steps) - 1
    require(
        not (first and config.train.epochs),
        f"train.epochs would count the sources that data.stages has replaced by step {position.steps:,}, which the "
        "fork never reads; give train.steps or train.tokens, or name the fork's first sources in data.train",
    )
    _check_replaced_stages(saved, config, data.training[:first], record)
    _check_repeats(saved, config, data.training[first:], run_dir, record)
    origin = MixtureStart(**record["data"]["origin"])
    if config.seed != saved.seed:
        origin = MixtureStart(position.row, taken, [*origin.reseeds, (saved.seed, taken)])
    elif not _has_the_recorded_rows(data.training[first].starting_at(origin), record):
        origin = MixtureStart(position.row, taken, origin.reseeds)
    order = _order(config, data, position, origin)
    resume_rules.check_forked_budget(config, order.schedule)
    return order


def _check_replaced_stages(saved: Config, config: Config, replaced: Sequence[Mixture], record: Record) -> None:
    """A fork never reads these, so a change to one would do nothing."""
    stages, groups, parents = config.data.later_stages, config.data.training_groups, saved.data.training_groups
    for index, mixture in enumerate(replaced):
        require(
            groups[index] in parents or mixture.sources in _recorded_stages(record),
            f"the fork would never read {f'{stages[index - 1].name} of data.stages' if index else 'data.train'}, which "
            f"differs from its parent's, since {stages[len(replaced) - 1].name} has replaced it by then. Change that "
            "stage instead, or clear data.stages to train on data.train",
        )


def _check_repeats(saved: Config, config: Config, stages: Sequence[Mixture], run_dir: str, record: Record) -> None:
    """A source is known by its tokens, so one that has grown or been cut elsewhere would start again."""
    recorded, groups = _recorded_stages(record), saved.data.training_groups
    before = {identity for stage in recorded for identity, _ in stage}
    earlier, planned = (
        {(entry.path, entry.start, entry.end) for group in part for entry in group}
        for part in (groups[: len(recorded)], groups[len(recorded) :])
    )
    planned -= earlier  # the parent would have read these too, and was warned if they repeat text
    spans = {part.identity: part.span for stage in stages for part in stage.parts}
    new = [
        span
        for identity, span in spans.items()
        if identity not in record["data"]["taken"]
        and (span.source.path, span.source.start, span.source.end) not in planned
    ]
    keys = (*_RECUTTING_KEYS, *["data.tokenizer"] * (config.data.examples == "chat"))  # for its template
    changes = resume_rules.differences(saved, config, lambda key: key in keys) if before - spans.keys() else ""
    cuts = ranges_by_corpus(before)
    unknown = {span.source.path for span in new if span.corpus.fingerprint not in cuts}
    sharing = processes.on_leader(lambda: _may_share_files(unknown, {x for x, _, _ in earlier})) if unknown else []
    for span in new:
        overlaps = any(start < span.stop and span.start < stop for start, stop in cuts[span.corpus.fingerprint])
        if overlaps or span.source.path in sharing:
            require(
                changes,
                f"the fork would read {span.label} from its start again, since it has other files, or another "
                f"range or data.split, than in {run_dir}. Keep that source as it was, and add new files as an "
                f"entry of their own; or take only the weights, with init_from={config.fork_from}",
            )
            log.info(f"{changes}, so {span.label} is cut into new rows, and begins another epoch")


def _may_share_files(new: set[str], earlier: set[str]) -> list[str]:
    """Those of the new paths that do, by their files' names and sizes, since the files may have been copied."""

    def files(path: str) -> set[Any]:
        found = Listing.if_there(path)
        return {(file.name, file.size) for file in found.text_files} | {*found.token_pairs}

    theirs = set().union(*threads.each(files, earlier))
    return [path for path, ours in zip(new, threads.each(files, new), strict=True) if path in earlier or ours & theirs]
