"""A run's tokenizer and data. One process does the slow parts while the others wait."""

from jaxllama.common.errors import require
from jaxllama.config.schema import Config
from jaxllama.data import datasets, sources
from jaxllama.data.catalog import Catalog, Listing
from jaxllama.data.datasets import Datasets
from jaxllama.data.encoding import Encoder
from jaxllama.data.settings import DataSettings
from jaxllama.data.tokenizers import loading, training
from jaxllama.data.tokenizers.base import Tokenizer
from jaxllama.parallel import processes
from jaxllama.run.directory import RunDirectory
from jaxllama.run.history import History


def list_sources(settings: DataSettings) -> dict[str, Listing]:
    return {path: Listing.of(path) for path in datasets.source_paths(settings)}


def new_tokenizer(settings: DataSettings, listings: dict[str, Listing]) -> Tokenizer:
    pieces = loading.pieces_to_train(settings.tokenizer)
    if pieces is None:
        return loading.load(settings.tokenizer)
    entries = sources.parse_sources("data.train", settings.train)
    return training.train(settings, [listings[path] for path in dict.fromkeys(e.path for e in entries)], pieces)


def run_tokenizer(config: Config, listings: dict[str, Listing], history: History, directory: RunDirectory) -> Tokenizer:
    """A run keeps its tokenizer for good, so resuming needs neither the original file nor the hub."""

    def settle() -> None:
        saved = history.config
        if saved is None:
            loading.save(new_tokenizer(config.data, listings), directory.tokenizer)
            return
        own = loading.restore(f"{history.run_dir}/tokenizer")
        require(
            config.data.tokenizer == saved.data.tokenizer
            or new_tokenizer(config.data, listings).fingerprint == own.fingerprint,
            f"data.tokenizer was {saved.data.tokenizer!r} in {history.run_dir} and is now {config.data.tokenizer!r}, "
            "which has other ids. Undo the change, or start afresh in a new run_dir; fork_from keeps the tokenizer",
        )
        if history.is_fork:
            loading.save(own, directory.tokenizer)

    processes.on_leader(settle)
    return loading.restore(directory.tokenizer)


def open_datasets(config: Config, listings: dict[str, Listing], encoder: Encoder) -> Datasets:
    catalog = Catalog(list(listings.values()), encoder, config.data.cache_dir)
    processes.on_leader(catalog.prepare)
    catalog.prepare()  # nothing is left to do, unless this host has a cache of its own
    opened = datasets.build(config.data, catalog.open, config.seed)
    groups = [opened.train, *opened.valid.values(), *opened.test.values()]
    views = processes.gather([group.order_digest(0) for group in groups])
    for index, view in enumerate(views):
        require(view == views[0], f"process {index} reads other data than process 0; give all hosts the same files")
    return opened
