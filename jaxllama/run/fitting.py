"""Looks for settings under which a step fits its devices. None of them changes what is learned."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jaxllama.common.errors import UserError
from jaxllama.config.schema import Config
from jaxllama.model.settings import REMAT_POLICIES
from jaxllama.parallel.layout import Layout
from jaxllama.parallel.settings import MeshSettings
from jaxllama.training.engine import Engine, check_mesh
from jaxllama.training.footprint import Footprint

_LARGEST_TENSOR = 8  # beyond one host, its collectives cost more than they save


def find(config: Config, engine: Engine, slices: int, limit: float) -> dict[str, Any] | None:
    """Config keys. Cheap changes come first: the microbatch, remat, the mesh, offload."""
    remats = REMAT_POLICIES[REMAT_POLICIES.index(config.model.remat) :]
    for offloaded, layout in itertools.product(sorted({config.optimizer.offload, True}), _layouts(engine, slices)):
        _, rows = layout.batch_shape(config.train.batch_size, config.train.microbatch_size)
        most = rows // layout.row_shards
        for remat, halvings in itertools.product(remats, range(most.bit_length())):
            shape = layout.batch_shape(config.train.batch_size, most >> halvings)
            needed = sum(Footprint(engine, layout, shape, remat, offloaded).parts().values())
            if needed <= limit:
                keys = {f"mesh.{axis}": size for axis, size in layout.mesh.shape.items()}
                keys |= {"mesh.zero_stage": layout.settings.zero_stage, "model.remat": remat}
                keys |= {"train.microbatch_size": most >> halvings}
                return keys | ({"optimizer.offload": True} if offloaded else {})
    return None


def _layouts(engine: Engine, slices: int) -> Iterator[Layout]:
    own = engine.layout
    count = own.mesh.size
    powers = [2**exponent for exponent in range(count.bit_length())]
    meshes = [own.settings] + [
        dataclasses.replace(own.settings, data=slices, fsdp=-1, tensor=tensor, pipeline=pipeline, zero_stage=stage)
        for pipeline in powers
        for stage in ((1, 3) if pipeline > 1 else (3,))  # a pipeline under ZeRO 3 gathers weights at every tick
        for tensor in powers
        if tensor <= _LARGEST_TENSOR
    ]
    for mesh in meshes:
        if layout := _possible(engine, mesh):
            yield layout


def _possible(engine: Engine, mesh: MeshSettings) -> Layout | None:
    model, count = engine.blueprint.settings, engine.layout.mesh.size
    try:
        layout = Layout.imagine(mesh.for_width(model.hidden_size, count), count, engine.layout.device)
        check_mesh(model, layout)
    except UserError:
        return None
    return layout
