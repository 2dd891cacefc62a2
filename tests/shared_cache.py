"""Lets pytest's workers, and the processes of the scenarios, share one compilation cache."""

import fcntl
import hashlib
import os
from pathlib import Path

import jax
from jax._src import compiler
from jax._src.lru_cache import LRUCache

_put, _compile = LRUCache.put, compiler.backend_compile_and_load


def _write_whole(path, entry):
    """JAX would let one process read an entry that another has half written."""
    (partial := path.with_name(f"{os.urandom(8).hex()}.partial")).write_bytes(entry)
    partial.replace(path)


def _put_whole(cache, key, entry):
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if str(cache.path) != folder:  # a test of the cache itself
        return _put(cache, key, entry)
    _write_whole(Path(folder, f"{key}-cache"), entry)


def _compile_once(backend, module, devices, options, callbacks):
    """The processes of one run on CPUs read no cache, so each would compile the same programs.

    Even the one that compiles then loads, because a loaded program's collectives miss a compiled one's.
    """
    if not jax.distributed.is_initialized() or backend.platform != "cpu" or callbacks:
        return _compile(backend, module, devices, options, callbacks)
    what = (jax.__version__, os.environ.get("XLA_FLAGS"), [x.id for x in devices], options.SerializeAsString())
    path = Path(os.environ["JAX_COMPILATION_CACHE_DIR"], hashlib.sha256(f"{what}{module}".encode()).hexdigest())
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _write_whole(path, _compile(backend, module, devices, options, callbacks).serialize())
    return backend.deserialize_executable(path.read_bytes(), devices, options)


LRUCache.put, compiler.backend_compile_and_load = _put_whole, _compile_once
