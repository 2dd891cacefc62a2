"""Llama pretraining in JAX and Flax.

The names below, `jaxllama.config.defaults`, the commands, the config keys and the files of a run directory are public.
Every other module is internal and may change in any release.
"""

from jaxllama._api import Model, export_model, load_config, load_model, train_model
from jaxllama.common.errors import RunError, UserError
from jaxllama.config import defaults

__all__ = ["Model", "RunError", "UserError", "defaults", "export_model", "load_config", "load_model", "train_model"]
