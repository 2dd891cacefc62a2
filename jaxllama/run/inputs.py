"""A run's tokenizer and data. One process does the slow parts while the others wait."""

from collections.abc import Sequence

from jaxllama.common.errors import require
from jaxllama.config.schema import Config
from jaxllama.data import datasets
from jaxllama.data.catalog import Catalog, encoder_for
from jaxllama.data.datasets import Datasets
from jaxllama.data.listing import list_sources
from jaxllama.data.tokenizers import loading, training
from jaxllama.parallel import processes
from jaxllama.run.directory import RunDirectory
from jaxllama.run.history import History
from jaxllama.run.prepare import check_small_enough


def open_catalog(config: Config, history: History, directory: RunDirectory, flags: Sequence[str]) -> Catalog:
    """A run keeps its tokenizer for good, so resuming needs neither the original file nor the hub."""
    listings = list_sources(config.data)

    def settle_tokenizer() -> None:
        saved = history.config
        if saved is None:
            if training.is_still_to_train(config.data, listings):
                check_small_enough(config, sum(listing.size for listing in listings.values()), flags)
            loading.save(training.obtain(config.data, listings), directory.tokenizer)
            return
        own = loading.restore(f"{history.run_dir}/tokenizer")
        require(
            config.data.tokenizer == saved.data.tokenizer
            or training.obtain(config.data, listings).fingerprint == own.fingerprint,
            f"data.tokenizer was {saved.data.tokenizer!r} in {history.run_dir} and is now {config.data.tokenizer!r}, "
            "which has other ids. Undo the change, or start afresh in a new run_dir; fork_from keeps the tokenizer",
        )
        if history.is_fork:
            loading.save(own, directory.tokenizer)

    processes.on_leader(settle_tokenizer)
    return Catalog(listings, encoder_for(config.data, loading.restore(directory.tokenizer)), config.data.cache_dir)


def open_datasets(config: Config, catalog: Catalog, flags: Sequence[str]) -> Datasets:
    def prepare() -> None:
        check_small_enough(config, catalog.unprepared_bytes(), flags)
        catalog.prepare()

    processes.on_leader(prepare)
    prepare()  # nothing is left to do, unless this host has a cache of its own
    opened = datasets.build(config.data, catalog, config.seed)
    groups = [opened.train, *opened.valid.values(), *opened.test.values()]
    views = processes.gather([group.order_digest(0) for group in groups])
    for index, view in enumerate(views):
        require(view == views[0], f"process {index} reads other data than process 0; give all hosts the same files")
    return opened
