"""From a source's path to its tokens: what kind of source it is, and tokenizing it if it needs that."""

from dataclasses import dataclass

from jaxllama.common.console import log, size
from jaxllama.common.errors import require
from jaxllama.data import files, tokenizing
from jaxllama.data.corpus import Corpus, ShardedCorpus, SyntheticCorpus
from jaxllama.data.encoding import Encoder
from jaxllama.data.files import File
from jaxllama.data.store import TokenStore

SYNTHETIC = "synthetic"


@dataclass(frozen=True)
class Listing:
    """What a path names: text files, Megatron prefixes, or neither for `synthetic`."""

    path: str
    text_files: tuple[File, ...] = ()
    megatron_prefixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str) -> "Listing":
        if path == SYNTHETIC:
            return cls(path)
        found = files.find(path)
        indexed = [file for file in found if file.name.endswith((".bin", ".idx"))]
        others = [file for file in found if not file.name.endswith((".bin", ".idx"))]
        if indexed and others:
            require(
                False,
                f"{path} holds both Megatron files ({indexed[0].name}) and others ({others[0].name}); "
                "choose one kind with a glob such as *.bin or *.jsonl",
            )
        return cls(path, tuple(others), tuple(sorted({file.path[: -len(".bin")] for file in indexed})))


class Catalog:
    def __init__(self, listings: list[Listing], encoder: Encoder, cache_dir: str) -> None:
        self._listings = {listing.path: listing for listing in listings}
        self._vocab_size = encoder.tokenizer.vocab_size
        self._stores = {x.path: TokenStore(cache_dir, x.text_files, encoder) for x in listings if x.text_files}

    def prepare(self, workers: int = 0, share: tuple[int, int] = (0, 1)) -> bool:
        """Tokenizes what is missing. Returns whether everything is there now."""
        complete = True
        for path, store in self._stores.items():
            if not store.is_complete:
                text_files = self._listings[path].text_files
                total = size(sum(file.size for file in text_files))
                log.info(f"tokenizing {path}: {len(text_files):,} file(s), {total}, into {store.folder}")
                complete &= tokenizing.fill(store, path, workers, share)
        return complete

    def open(self, path: str) -> Corpus:
        if prefixes := self._listings[path].megatron_prefixes:
            return ShardedCorpus.from_megatron(prefixes, self._vocab_size)
        if path == SYNTHETIC:
            return SyntheticCorpus(self._vocab_size)
        corpus, tally = self._stores[path].open()
        if tally.empty:
            log.info(f"{path}: skipped {tally.empty:,} empty document(s)")
        if tally.bad:
            log.warning(f"{path}: skipped {tally.bad:,} bad record(s); the first is {tally.first_bad}")
        return corpus
