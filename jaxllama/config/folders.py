"""Decides where a run and its cache are."""

import dataclasses
import posixpath

from jaxllama.common import paths
from jaxllama.config.schema import Config


def with_folders(config: Config, several_hosts: bool) -> Config:
    run_dir = paths.absolute(config.run_dir)
    cache_dir = (
        paths.absolute(config.data.cache_dir) if config.data.cache_dir else _default_cache(run_dir, several_hosts)
    )
    return dataclasses.replace(config, run_dir=run_dir, data=dataclasses.replace(config.data, cache_dir=cache_dir))


def _default_cache(run_dir: str, several_hosts: bool) -> str:
    """Hosts rarely share a home folder, but they must share run_dir. One host finds there what several prepared."""
    parent = posixpath.dirname(run_dir)
    shared = posixpath.join(run_dir if parent.endswith(":") else parent, "jaxllama-cache")  # a bucket has no parent
    return shared if several_hosts or paths.exists(shared) else paths.user_cache()
