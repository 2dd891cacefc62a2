"""Refuses, before a pod is paid for, what its hosts would refuse."""

import shlex
from collections.abc import Sequence

from jaxllama.common import paths
from jaxllama.common.console import log, size
from jaxllama.config.folders import with_folders
from jaxllama.config.schema import Config
from jaxllama.data.listing import list_sources
from jaxllama.data.tokenizers import training
from jaxllama.parallel.targets import Target
from jaxllama.run import prepare
from jaxllama.run.adoption import adopt


def keep_to_the_cpu() -> None:
    """This machine's own accelerators may be busy. Not through the environment, which `--env` can pass to the pod."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def check_model(config: Config, target: Target, flags: Sequence[str]) -> None:
    """The mesh, and the room for the state. This reaches no server, so `init_from` must have been adopted."""
    from jaxllama.parallel.layout import Layout  # JAX is slow to import, and the other verbs do not need it
    from jaxllama.run import assembly
    from jaxllama.training import memory
    from jaxllama.training.footprint import Footprint

    config = assembly.with_vocab_size(config, assembly.stated_vocab_size(config) or 1)
    engine = assembly.engine_on(Layout.for_target(config.mesh, config.model.hidden_size, target), config)
    memory.check_state_fits(engine)
    for waste in engine.wastes():
        log.warning(waste)
    needed = sum(Footprint.of(engine).parts().values())
    if needed > engine.memory_limit:  # an estimate, so no ground for refusing
        command = shlex.join(["jaxllama", "plan", *flags, f"--target={target.name.removeprefix('1x')}"])
        log.warning(
            f"by the estimate this run does not fit: it needs about {size(needed)} per device, of "
            f"{size(engine.memory_limit)}. This looks for settings that do:\n  {command}"
        )


def check_with_data(config: Config, target: Target, flags: Sequence[str]) -> None:
    """With the cache that the hosts will use, which is not this machine's own."""
    config = with_folders(adopt(config, flags), several_hosts=True)
    check_model(config, target, flags)
    listings = list_sources(config.data)
    for path in (path for path, listing in listings.items() if listing.size and not paths.is_remote(path)):
        log.warning(f"{path} is not shipped, so the hosts must have it at that path; a gs:// path is safer")
    if training.is_still_to_train(config.data, listings):
        unprepared = sum(listing.size for listing in listings.values())
    else:
        unprepared = prepare.open_catalog(config).unprepared_bytes()
    prepare.check_small_enough(config, unprepared, flags)
