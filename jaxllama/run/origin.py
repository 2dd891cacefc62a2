"""What a checkpoint says about its model and tokenizer. This reads no weights, and does not import JAX."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxllama.checkpoint.folders import Damaged, StepFolders
from jaxllama.common import paths
from jaxllama.common.errors import UserError, require
from jaxllama.config import schema
from jaxllama.config.schema import Config
from jaxllama.data.tokenizers import loading
from jaxllama.hf import config_json, hub
from jaxllama.hf.tensor_reader import TensorReader

# What belongs to the weights. The rest of `model` is about how they are trained.
SHAPE_KEYS = (
    *("num_layers", "hidden_size", "num_heads", "num_kv_heads", "head_size", "mlp_size", "vocab_size", "activation"),
    *("position", "rope_theta", "rope_scaling", "norm_eps", "tie_embeddings", "embedding_norm"),
)
_INHERITED = "origin.json"


@dataclass(frozen=True)
class Origin:
    name: str
    shape: dict[str, Any]  # as much as it has
    tokenizer: str = ""  # a value for `data.tokenizer`, if it has one
    context: int = 2048
    run_dir: str = ""
    record: dict[str, Any] | None = None
    stop_ids: Sequence[int] = ()
    base: str = ""  # what a run was started from

    @property
    def run_config(self) -> Config | None:
        return schema.from_dict(self.record["config"]) if self.record else None


def describe(name: str, step: int | None = None) -> Origin:
    """`name` is a run directory, a Hugging Face folder or hub name, or an Open-Llama `.pt`."""
    path = paths.absolute(name)
    is_run = any(paths.exists(f"{path}/{entry}") for entry in ("checkpoints", "status.json"))
    if is_run and not os.path.exists(f"{path}/tokenizer_config.json"):  # other trainers have `checkpoints` too
        return _describe_run(path, step)
    require(step is None, f"--step is for a run directory, and {name} is not one; leave it out")
    if os.path.isfile(path):
        beside = os.path.exists(f"{os.path.dirname(path)}/config.json")  # it knows what the weights cannot show
        described = describe(os.path.dirname(path)) if beside else Origin(path, _shape_of_tensors(TensorReader(path)))
        return dataclasses.replace(described, name=path)
    folder = hub.folder_of(name, "*.json", "tokenizer.model", "merges.txt", "chat_template.jinja")
    require(os.path.exists(f"{folder}/config.json"), f"{name} has no config.json and no checkpoints; check the path")
    stored = paths.read_json(f"{folder}/config.json")
    has_tokenizer = {"tokenizer.json", "tokenizer.model", "vocab.json"} & set(os.listdir(folder))
    generation = paths.read_json(other) if os.path.exists(other := f"{folder}/generation_config.json") else {}
    stop_ids = generation.get("eos_token_id", stored.get("eos_token_id"))
    return Origin(
        path if folder == path else name,
        config_json.from_hugging_face(stored, name),
        (path if folder == path else name) if has_tokenizer else "",
        stored.get("max_position_embeddings", 2048),
        stop_ids=[stop_ids] if isinstance(stop_ids, int) else stop_ids or (),
    )


def _describe_run(run_dir: str, step: int | None) -> Origin:
    folders = StepFolders(run_dir)
    steps = folders.steps()
    require(steps, f"{folders.root} holds no checkpoint; give the run_dir of a run that has saved")
    require(
        step is None or step in steps, f"--step={step} is not in {folders.root}; it has {', '.join(map(str, steps))}"
    )
    step = steps[-1] if step is None else step
    try:
        record = folders.record(step)
    except Damaged as damage:
        raise UserError(f"{folders.path(step)} is damaged: {damage}; choose another with --step") from None
    config = schema.from_dict(record["config"])
    first = paths.read_json(f"{run_dir}/{_INHERITED}") if paths.exists(f"{run_dir}/{_INHERITED}") else {}
    context, inherited = (
        max(config.data.seq_len, first.get("context", 0)),
        (first.get("stop_ids", ()), first.get("base", "")),
    )
    return Origin(run_dir, _shape_of(config), f"{run_dir}/tokenizer", context, run_dir, record, *inherited)


def remember(config: Config, run_dir: str) -> None:
    """Keeps what an export must know of the model that a run, or the run that it forks, started from."""
    paths.remove(path := f"{run_dir}/{_INHERITED}")
    if config.fork_from:
        if paths.exists(parents := f"{paths.absolute(config.fork_from.rpartition('@')[0])}/{_INHERITED}"):
            paths.write_bytes(path, paths.read_bytes(parents))
    elif config.init_from:
        source = describe(config.init_from)
        base = f"{source.name}@{source.record['step']}" if source.record else source.name
        paths.write_json(path, {"base": base, "context": source.context, "stop_ids": list(source.stop_ids)})


def _shape_of(config: Config) -> dict[str, Any]:
    return {key: getattr(config.model, key) for key in SHAPE_KEYS}


def _shape_of_tensors(tensors: TensorReader) -> dict[str, Any]:
    """Without RoPE's buffer, which Open-Llama saves, the heads leave no trace, and stay the config's."""
    shapes, needed = tensors.shapes, ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight")
    require(all(name in shapes for name in needed), f"{tensors.path} has no {' or '.join(needed)}; give a Llama")
    attention, heads = "model.layers.0.self_attn", {}
    if (buffer := f"{attention}.rotary_emb.inv_freq") in shapes:
        size = 2 * shapes[buffer][0]
        counts = [shapes.get(f"{attention}.{side}_proj.weight", (0,))[0] // size for side in "qk"]
        heads = {"head_size": size, "num_heads": counts[0], "num_kv_heads": counts[1]}
    return {
        **heads,
        **dict(zip(("vocab_size", "hidden_size"), shapes[needed[0]], strict=True)),
        "mlp_size": shapes[needed[1]][0],
        "num_layers": sum(name.endswith(".mlp.up_proj.weight") for name in shapes),
        "tie_embeddings": "lm_head.weight" not in shapes,
        "embedding_norm": "model.embed_layer_norm.weight" in shapes,
    }


def _saved_config(config: Config) -> Config | None:
    """That of the checkpoint that this launch starts from, if there is one."""
    for run_dir in filter(None, (config.run_dir, config.fork_from.rpartition("@")[0])):
        folders = StepFolders(paths.absolute(run_dir))
        for step in reversed(folders.steps()):
            try:
                return schema.from_dict(folders.record(step)["config"])
            except Damaged:
                continue
    return None


def adopt(config: Config, flags: Sequence[str], *, resuming: bool = True) -> Config:
    """Takes the shape and the tokenizer that come with `init_from`. A run that has saved no longer needs it."""
    if not config.init_from:
        return config
    saved = _saved_config(config) if resuming else None
    origin = Origin(config.init_from, _shape_of(saved), saved.data.tokenizer) if saved else describe(config.init_from)
    flagged = {flag.removeprefix("--config.").partition("=")[0] for flag in flags}
    # A fork may stretch the positions.
    stretched = {
        key for key in ("rope_theta", "rope_scaling") if saved and config.fork_from and f"model.{key}" in flagged
    }
    shape = {key: value for key, value in origin.shape.items() if key not in stretched}
    for key, value in shape.items():
        ours = getattr(config.model, key)
        require(
            f"model.{key}" not in flagged or ours == value or (key == "vocab_size" and not ours),
            f"--config.model.{key}={ours} contradicts init_from={config.init_from}, which has {value!r}; drop the flag",
        )
    tokenizer = config.data.tokenizer if "data.tokenizer" in flagged or not origin.tokenizer else origin.tokenizer
    if not saved and origin.tokenizer not in ("", tokenizer):
        # Another copy of one vocabulary is welcome: it may bring a chat template.
        vocabularies = (loading.load(spec).to_hugging_face().get_vocab() for spec in (tokenizer, origin.tokenizer))
        require(
            not loading.pieces_to_train(tokenizer) and next(vocabularies) == next(vocabularies),
            f"--config.data.tokenizer={tokenizer} contradicts init_from={config.init_from}; drop the flag",
        )
    require(
        saved or not loading.pieces_to_train(tokenizer),
        f"init_from={config.init_from} comes with no tokenizer; set data.tokenizer to the one that it was trained with",
    )
    derived: dict[str, Any] = {} if "model.head_size" in flagged else {"head_size": 0}  # from the new width
    model = dataclasses.replace(config.model, **(derived | shape))
    data = dataclasses.replace(config.data, tokenizer=tokenizer)
    if saved or origin.run_config:  # prompts must start as that run's documents did
        habit = (saved or origin.run_config).data.add_bos  # type: ignore[union-attr]
        data = dataclasses.replace(data, add_bos=habit if data.add_bos is None else data.add_bos)
    return dataclasses.replace(config, model=model, data=data)
