"""Llama pretraining in JAX and Flax.

The commands, the config keys, `jaxllama.config.defaults` and the files of a run directory are public.
Every other module is internal and may change in any release.
"""
