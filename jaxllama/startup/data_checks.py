"""Refuses data that would train without an error and mislead. No JAX here.

A run that has begun goes on with its rows, since an unattended restart must not fail. It only gets a warning.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxllama.common import threads
from jaxllama.common.console import log
from jaxllama.common.errors import require
from jaxllama.config import schema
from jaxllama.config.schema import Config
from jaxllama.data.batches.datasets import Datasets
from jaxllama.data.batches.rows import Packs, Rows, ranges_by_corpus
from jaxllama.data.batches.staged import distinct_parts
from jaxllama.data.corpus.spans import Span
from jaxllama.data.prepare import split_names
from jaxllama.data.prepare.listing import Listing
from jaxllama.data.prepare.readers import formats
from jaxllama.data.prepare.readers.names import suffixes
from jaxllama.data.sources import Source
from jaxllama.pretrained import model_source
from jaxllama.startup.resolve import saved_record

_MOST_LEFT_OUT = 0.2  # of a source's examples. Beyond the long tail, what is left is another dataset.


def _enforce(config: Config, keys: Sequence[str], problems: Iterator[str], *, free_on_resume: bool = False) -> None:
    """Refuses the first problem, unless the run or its parent was saved with these same settings."""
    if (problem := next(problems, None)) is None:
        return
    run_dir, record = saved_record(config)
    saved = schema.from_dict(record["config"]).data if record else None
    is_as_before = saved and all(getattr(saved, key) == getattr(config.data, key) for key in keys)
    free_on_resume = free_on_resume or "stages" in keys  # those to come may be new
    # A resume's training data may have moved; its tokens are compared elsewhere.
    require(is_as_before or (run_dir == config.run_dir and not free_on_resume), problem)
    log.warning(f"this run goes on with the data of {run_dir}, which a new run would refuse: {problem}")


def check_files(config: Config, listings: Mapping[str, Listing]) -> None:
    """Before anything is tokenized."""
    train, *stages = config.data.training_groups
    first_paths = {entry.path for entry in train}
    later = [entry for stage in stages for entry in stage if entry.path not in first_paths]
    for key, entries in (("train", train), ("stages", later)):
        _enforce(config, [key], _publishers_splits(key, entries, listings))
        _enforce(config, [key], _copies(key, entries, listings))


def _publishers_splits(key: str, entries: Sequence[Source], listings: Mapping[str, Listing]) -> Iterator[str]:
    return (
        f"data.{key}={entry.path} holds {len(found):,} file(s) of a test or validation split, such as {found[0]}; "
        "name the training files alone, as in FOLDER/train* or FOLDER/train/, and give those to data.valid or "
        "data.test. To train on them all the same, list them as an entry of their own"
        for entry in entries
        if (found := split_names.held_out_among_others(listings[entry.path]))
    )


def _copies(key: str, entries: Sequence[Source], listings: Mapping[str, Listing]) -> Iterator[str]:
    """An archive beside what was unpacked from it, or one shard in two formats."""
    for entry in entries:
        seen: dict[str, str] = {}
        for file in filter(formats.holds_records, listings[entry.path].text_files):
            stem = file.path.lower().removesuffix("".join(suffixes(file)))
            if (first := seen.setdefault(stem, file.path)) != file.path:
                yield (
                    f"data.{key}={entry.path} has both {first} and {file.name}, which look like copies, so text would "
                    "repeat, also between data.split's parts; choose one kind with a glob, or list each as an entry"
                )


def check_rows(config: Config, data: Datasets, listings: Mapping[str, Listing], eos_id: int | None) -> None:
    _enforce(
        config,
        ["valid", "test", "stages", *["train", "split"] * _is_forking(config)],
        _leaks(config, data, listings),
        free_on_resume=True,
    )
    for key, parts in (("train", data.train.parts), ("stages", data.training_parts[len(data.train.parts) :])):
        _enforce(config, [key, "seq_len"], _long_examples(key, parts))
        _enforce(config, [key, "tokenizer", "objective", "add_eos"], _endless_replies(config, parts, eos_id))
    for repeat in _repeats(config, data, listings):
        log.warning(repeat)


def _repeats(config: Config, data: Datasets, listings: Mapping[str, Listing]) -> Iterator[str]:
    """Only a warning, since a late stage often dwells on the best part of an earlier source."""
    earlier: dict[object, list[Span]] = collections.defaultdict(list)
    count, read = 0, _ranges_read(saved_record(config)[1] if data.stages else {})
    for index in range(len(data.training)):
        parts = distinct_parts(data.training[: index + 1])
        new, count = [part.span for part in parts[count:]], len(parts)
        for span in new if index else ():
            others = (other for mark in _marks(span, listings) for other in earlier[mark])
            shared = [
                f"{x} with the earlier {other.label}" for other in others if (x := _overlap(span, other, listings))
            ]
            if (span.start, span.stop) not in (cuts := read[span.corpus.fingerprint]):
                shared += ["tokens that were trained on" for cut in cuts if _shared_tokens(span, *cut)]
            if shared:
                yield (
                    f"data.stages: {config.data.later_stages[index - 1].name} may repeat text, since {span.label} "
                    f"starts from its own beginning, and shares {shared[0]}. A source goes on where it was only if it "
                    "has the same files and range"
                )
        for span in new:
            for mark in _marks(span, listings):
                earlier[mark].append(span)


def _ranges_read(record: Mapping[str, Any]) -> dict[str, list[tuple[int, ...]]]:
    """The spans of which the run or its ancestors have trained on any rows."""
    return ranges_by_corpus([identity for identity, rows in record["data"]["taken"].items() if rows] if record else ())


def _is_forking(config: Config) -> bool:
    return saved_record(config)[0] != config.run_dir


def _leaks(config: Config, data: Datasets, listings: Mapping[str, Listing]) -> Iterator[str]:
    run_dir, record = saved_record(config)
    earlier = _ranges_read(record)
    is_fork = record and run_dir != config.run_dir
    groups = schema.from_dict(record["config"]).data.training_groups if is_fork else []
    begun = groups[: 1 + len(record["data"].get("earlier_stages", ()))] if is_fork else []
    entries, parts = [entry for group in begun for entry in group], data.training_parts
    # Both are looked up by file, since comparing each source with each other one takes minutes for a thousand.
    parents_sources, training = collections.defaultdict(set), collections.defaultdict(list)
    for listing in threads.each(lambda x: listings.get(x.path) or Listing.if_there(x.path), entries):
        for path in (theirs := frozenset(file.path for file in listing.text_files)):
            parents_sources[path].add(theirs)
    for index, part in enumerate(parts):
        for mark in _marks(part.span, listings):
            training[mark].append(index)
    for name, group in (data.valid | data.test).items():
        for span in (part.span for part in group.parts):
            related = sorted({index for mark in _marks(span, listings) for index in training[mark]})
            for index in related:
                trained, key = parts[index].span, "data.train" if index < len(data.train.parts) else "data.stages"
                if shared := _overlap(span, trained, listings):
                    yield (
                        f"{name} would be trained on, so its loss would look better than it is: {span.label} and "
                        f"{key}'s {trained.label} share {shared}. Leave those out of {key}, or hold a part "
                        "out with data.split or with ranges, as in '1 0:0.99 PATH' and '1 0.99:1 PATH'"
                    )
            files = {file.path for file in listings[span.source.path].text_files}
            # The same files as a whole are judged by their ranges.
            has_files = any(files != theirs for theirs in {x for path in files for x in parents_sources[path]})
            if has_files or any(_shared_tokens(span, *cut) for cut in earlier[span.corpus.fingerprint]):
                yield f"{name} has text of {span.label} that {run_dir} has trained on; hold out other text"


def _marks(span: Span, listings: Mapping[str, Listing]) -> list[str]:
    """Spans that have none of these in common share nothing."""
    listing = listings[span.source.path]
    return [span.corpus.fingerprint, *(x.path for x in listing.text_files), *(x for x, _ in listing.token_pairs)]


def _shared_tokens(span: Span, start: int, stop: int) -> int:
    return max(0, min(span.stop, stop) - max(span.start, start))


def _overlap(held_out: Span, trained: Span, listings: Mapping[str, Listing]) -> str:
    if held_out.corpus.fingerprint == trained.corpus.fingerprint:
        tokens = _shared_tokens(held_out, trained.start, trained.stop)
        return f"{tokens:,} tokens" if tokens else ""
    ours, theirs = listings[held_out.source.path], listings[trained.source.path]
    by_path = {file.path: file for file in theirs.text_files}
    shared = [file.path for file in ours.text_files if file.path in by_path and file.overlaps(by_path[file.path])]
    shared += [data for data, _ in set(ours.token_pairs) & set(theirs.token_pairs)]
    return f"{len(shared):,} file(s), such as {min(shared)}" if shared else ""


def _long_examples(key: str, parts: Sequence[Rows]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Packs) and part.too_long > _MOST_LEFT_OUT * part.examples:
            yield (
                f"data.{key}: {part.too_long:,} of the {part.examples:,} examples of {part.span.label} do not fit in a "
                f"row of data.seq_len={part.objective.seq_len}; raise it to {part.length_for(1 - _MOST_LEFT_OUT):,} or "
                f"more ({part.length_for(1):,} fits all), or remove the long examples"
            )


def _endless_replies(config: Config, parts: Sequence[Rows], eos_id: int | None) -> Iterator[str]:
    if config.data.examples != "chat":
        return
    for part in parts:
        rows = map(part.row, range(min(part.count, 4)))
        scored = {token for row in rows for token in row.targets[row.weights > 0].tolist()}
        if eos_id not in scored and scored.isdisjoint(_inherited_stop_ids(config)):
            yield (
                f"the replies of {part.span.label} do not end in EOS or another stop token, so the model would never "
                "learn to stop; make the chat template's end mark the tokenizer's eos_token, or with no template, set "
                "data.add_eos"
            )


def _inherited_stop_ids(config: Config) -> Sequence[int]:
    if run_dir := saved_record(config)[0]:
        return model_source.remembered(run_dir).get("stop_ids", ())
    return model_source.describe(config.init_from).stop_ids if config.init_from else ()
