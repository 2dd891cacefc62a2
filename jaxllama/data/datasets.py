"""From the `data` settings to the training mixture and the held-out groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from jaxllama.common.console import log
from jaxllama.common.errors import require
from jaxllama.data import sources, spans
from jaxllama.data.corpus import Corpus
from jaxllama.data.mixture import Mixture
from jaxllama.data.rows import Windows
from jaxllama.data.settings import DataSettings
from jaxllama.data.sources import Source
from jaxllama.data.spans import Span

_WHOLE = (Fraction(1),)
_EVALUATION_SEED = 0  # the same rows whatever the run's seed, so that runs can be compared


@dataclass(frozen=True)
class Datasets:
    train: Mixture
    valid: dict[str, Mixture]
    test: dict[str, Mixture]


def _entries(settings: DataSettings) -> tuple[list[Source], dict[str, list[Source]], dict[str, list[Source]]]:
    return (
        sources.parse_sources("data.train", settings.train),
        sources.parse_groups("valid", settings.valid),
        sources.parse_groups("test", settings.test),
    )


def source_paths(settings: DataSettings) -> list[str]:
    """Every path that the settings name, once."""
    train, valid, test = _entries(settings)
    return list(dict.fromkeys(entry.path for group in (train, *valid.values(), *test.values()) for entry in group))


def build(settings: DataSettings, open_corpus: Callable[[str], Corpus], seed: int) -> Datasets:
    train, valid, test = _entries(settings)
    corpora = {path: open_corpus(path) for path in source_paths(settings)}
    shares = sources.parse_split("" if valid else settings.split)
    uses: list[tuple[Source, Sequence[Fraction]]] = [(entry, shares) for entry in train]
    uses += [(entry, _WHOLE) for group in (*valid.values(), *test.values()) for entry in group]
    # All ranges of one corpus must be cut the same way, or those that only touch would overlap.
    by_tokens = {
        corpora[e.path].fingerprint for e, cut in uses if not spans.has_enough_documents(corpora[e.path], e, cut)
    }

    def select(group: list[Source], cut: Sequence[Fraction], part: int) -> list[Span]:
        chosen = [(corpora[entry.path], entry) for entry in group]
        return [spans.select(c, entry, cut, by_documents=c.fingerprint not in by_tokens)[part] for c, entry in chosen]

    def held_out(kind: str, groups: dict[str, list[Source]], part: int) -> dict[str, Mixture]:
        if shares[part]:
            return {kind: _held_out("data.split", train, select(train, shares, part), settings.seq_len)}
        return {
            name: _held_out(f"data.{kind}", group, select(group, _WHOLE, 0), settings.seq_len)
            for name, group in groups.items()
        }

    datasets = Datasets(
        _training(train, select(train, shares, 0), settings.seq_len, seed),
        held_out("valid", valid, 1),
        held_out("test", test, 2),
    )
    twice = datasets.valid.keys() & datasets.test.keys()
    require(not twice, f"data.valid and data.test both have a group called {', '.join(twice)}; rename one")
    return datasets


def _mix(group: list[Source], parts: list[Windows], seed: int) -> Mixture:
    return Mixture(parts, [e.weight or Fraction(part.count) for e, part in zip(group, parts, strict=True)], seed)


def _training(group: list[Source], chosen: list[Span], seq_len: int, seed: int) -> Mixture:
    for span in chosen:
        require(
            span.tokens > seq_len,
            f"data.train: {span.label} gives {max(0, span.tokens):,} training tokens, too few for one row of "
            f"data.seq_len={seq_len} and its last target; add data or lower data.seq_len",
        )
    return _mix(group, [Windows(span, seq_len) for span in chosen], seed)


def _held_out(key: str, group: list[Source], chosen: list[Span], seq_len: int) -> Mixture:
    for span in chosen:
        require(span.tokens > 1, f"{key} leaves no tokens of {span.label} to evaluate on; add data or widen its share")
    return _mix(group, [Windows(span, seq_len, keep_tail=True) for span in chosen], _EVALUATION_SEED)


def describe(datasets: Datasets, last_row: int) -> None:
    """Logs each source's size and expected epochs, and warns of held-out data that is trained on."""
    taken = datasets.train.taken(last_row)
    for part, share in zip(datasets.train.parts, datasets.train.shares, strict=True):
        epochs = taken[part.identity] / part.count
        log.info(
            f"train: {part.span.label}: {part.span.tokens:,} tokens, {float(share):.1%} of rows, {epochs:.3g} epochs"
        )
    for name, group in {**datasets.valid, **datasets.test}.items():
        for part in group.parts:
            log.info(f"{name}: {part.span.label}: {part.span.tokens:,} tokens")
            for trained in datasets.train.parts:
                if shared := part.span.overlap(trained.span):
                    log.warning(
                        f"{name} overlaps training: {shared:,} tokens of {part.span.label} are also in "
                        f"{trained.span.label}, so its loss will look better than it is"
                    )
