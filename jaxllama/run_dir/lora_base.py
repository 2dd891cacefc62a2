"""The frozen base of a LoRA run. It is written once, as step 0 under `base/`, so that the run stands by itself."""

import jax

from jaxllama.checkpoint import arrays
from jaxllama.checkpoint.folders import Damaged, StepFolders
from jaxllama.checkpoint.settings import CheckpointSettings
from jaxllama.checkpoint.writer import Writer
from jaxllama.common.errors import UserError
from jaxllama.model.blueprint import Weights
from jaxllama.parallel import offload, processes


def base_folders(run_dir: str) -> StepFolders:
    return StepFolders(run_dir, "base")


def save(run_dir: str, frozen: Weights) -> None:
    """For a run with no checkpoint yet, so a base that an earlier launch left here belongs to nothing."""
    if frozen:
        folders = base_folders(run_dir)
        processes.on_leader(folders.remove_unfinished)
        processes.on_leader(lambda: folders.delete(0) if 0 in folders.steps() else None)
        writer = Writer(folders, CheckpointSettings(), on_saved=lambda step: None)
        writer.save(0, {"frozen": frozen}, {})
        writer.wait()
        writer.close()


def restore(run_dir: str, abstract: Weights) -> Weights:
    """In the types of `abstract`, since a fork may have another `train.dtype` than the run that wrote the base."""
    if not abstract:
        return {}
    folders = base_folders(run_dir)
    try:
        recorded = folders.record(0)["arrays"]
        as_stored = {
            name: jax.ShapeDtypeStruct(leaf.shape, recorded["frozen"][name]["dtype"], sharding=leaf.sharding)
            for name, leaf in abstract.items()
        }
        stored = dict(arrays.read(folders.path(0), {"frozen": as_stored}, recorded)["frozen"])
    except Damaged as damage:
        raise UserError(f"the frozen base {folders.path(0)} is damaged: {damage}; restore it from a copy") from None
    return {name: offload.converted(stored.pop(name), leaf.dtype) for name, leaf in abstract.items()}
