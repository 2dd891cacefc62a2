"""From a run directory to a Hugging Face folder. It only reads the run, so a live one is safe to export."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError

from jaxllama.checkpoint.folders import Damaged, StepFolders
from jaxllama.checkpoint.slices import read_slices
from jaxllama.common import paths
from jaxllama.common.console import log
from jaxllama.common.errors import RunError, UserError, require
from jaxllama.config import schema
from jaxllama.data.encoding import Encoder
from jaxllama.data.tokenizers import loading
from jaxllama.hf import config_json, names, tensor_files, tokenizer_files
from jaxllama.run.directory import check_config_version


def export(checkpoint: str, out: str, step: int | None = None, dtype: str = "bfloat16") -> None:
    run_dir, out = paths.absolute(checkpoint), paths.absolute(out)
    require(not paths.is_remote(out), f"--out={out} is not a local folder; export here, then upload the folder")
    require(
        not os.path.lexists(out) or (os.path.isdir(out) and not os.listdir(out)),
        f"--out={out} already exists, and export replaces nothing; remove it or choose another",
    )
    check_config_version(run_dir)
    folders = StepFolders(run_dir)
    while True:
        chosen = _choose_step(folders, step)
        try:
            with _whole_or_nothing(out) as folder:
                _write(run_dir, folders.path(chosen), folders.record(chosen), folder, dtype)
        except Damaged as damage:
            if chosen in folders.steps():
                raise UserError(f"{folders.path(chosen)} is damaged: {damage}; choose another with --step") from None
            log.warning(f"the run deleted step {chosen} while it was being read")
        else:
            log.info(f"exported step {chosen} of {run_dir} to {out}")
            return


def _choose_step(folders: StepFolders, step: int | None) -> int:
    steps = folders.steps()
    require(steps, f"{folders.root} holds no checkpoint; set --checkpoint to the run_dir of a run that has saved")
    require(
        step is None or step in steps, f"--step={step} is not in {folders.root}; it has {', '.join(map(str, steps))}"
    )
    return steps[-1] if step is None else step


@contextmanager
def _whole_or_nothing(out: str) -> Iterator[str]:
    out = os.path.realpath(out)
    partial = f"{os.path.dirname(out)}/.{os.path.basename(out)}.{uuid.uuid4().hex[:8]}.partial"
    try:
        os.makedirs(partial)
        yield partial
        os.rename(partial, out)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out} ({error}); make room or choose another --out") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(run_dir: str, path: str, record: dict[str, Any], folder: str, dtype: str) -> None:
    config = schema.from_dict(record["config"])
    tokenizer = loading.restore(f"{run_dir}/tokenizer")
    model = config_json.to_hugging_face(config.model, config.data.seq_len)
    special = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    paths.write_json(f"{folder}/config.json", {**model, **special, "torch_dtype": dtype, "dtype": dtype})
    paths.write_json(f"{folder}/generation_config.json", special)
    add_bos = Encoder.create(config.data, tokenizer).add_bos
    tokenizer_files.write(folder, tokenizer, add_bos, model["max_position_embeddings"])

    def cast(name: str, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            result = values.astype(jnp.dtype(dtype))
        overflowed = dtype == "float16" and (np.isinf(result) & np.isfinite(values)).any()
        require(not overflowed, f"{name} has values too large for --dtype=float16; use bfloat16")
        return result

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, recorded in record["arrays"]["weights"].items():
            yield from names.to_hugging_face(name, (cast(name, part) for part in read_slices(path, name, recorded)))

    tensor_files.write(folder, tensors())
