"""JAX's stand-ins for absent GPUs drop a sharding's memory kind. Running this file makes them keep it."""

import jax
from jax._src.interpreters import pxla
from jax.sharding import NamedSharding

_on_host = {}


def _with_kind(sharding, kind):
    copy = NamedSharding(sharding.mesh, sharding.spec)
    return _on_host.setdefault(id(copy), copy) if kind == "pinned_host" else copy


def _kind(sharding):
    return "pinned_host" if id(sharding) in _on_host else "device" if type(sharding.mesh) is jax.sharding.Mesh else None


def _key(sharding):
    return sharding.mesh, sharding.spec, sharding.memory_kind


NamedSharding.with_memory_kind, NamedSharding.memory_kind = _with_kind, property(_kind)
NamedSharding.__eq__ = lambda one, other: isinstance(other, NamedSharding) and _key(one) == _key(other)
NamedSharding.__ne__ = lambda one, other: not one.__eq__(other)
NamedSharding.__hash__ = lambda sharding: hash(_key(sharding))
pxla._maybe_get_and_check_out_shardings = lambda executable, shardings, *rest: shardings
pxla.are_all_shardings_default_mem_kind = lambda *shardings: False
