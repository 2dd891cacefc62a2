"""The config: `defaults()` for a config file to edit, and the frozen `Config` that the rest of the code reads."""

from jaxllama.config.schema import defaults

__all__ = ["defaults"]
