"""Refuses, before a pod is paid for, what its hosts would refuse."""

from collections.abc import Sequence

from jaxllama.common import paths
from jaxllama.common.console import log
from jaxllama.config.folders import with_folders
from jaxllama.config.schema import Config
from jaxllama.data.listing import list_sources
from jaxllama.data.tokenizers import training
from jaxllama.parallel.targets import Target
from jaxllama.run import prepare
from jaxllama.run.adoption import adopt


def check_model(config: Config, target: Target) -> None:
    """The mesh, and the room for the state. This reaches no server, so `init_from` must have been adopted."""
    from jaxllama.parallel.layout import Layout  # JAX is slow to import, and the other verbs do not need it
    from jaxllama.run import assembly
    from jaxllama.training import memory

    config = assembly.with_vocab_size(config, assembly.stated_vocab_size(config) or 1)
    engine = assembly.engine_on(Layout.for_target(config.mesh, config.model.hidden_size, target), config)
    memory.check_state_fits(engine)
    for waste in engine.wastes():
        log.warning(waste)


def check_with_data(config: Config, target: Target, flags: Sequence[str]) -> None:
    """With the cache that the hosts will use, which is not this machine's own."""
    config = with_folders(adopt(config, flags), several_hosts=True)
    check_model(config, target)
    listings = list_sources(config.data)
    for path in (path for path, listing in listings.items() if listing.size and not paths.is_remote(path)):
        log.warning(f"{path} is not shipped, so the hosts must have it at that path; a gs:// path is safer")
    if training.is_still_to_train(config.data, listings):
        unprepared = sum(listing.size for listing in listings.values())
    else:
        unprepared = prepare.open_catalog(config).unprepared_bytes()
    prepare.check_small_enough(config, unprepared, flags)
