import re

import pytest

from jaxllama.common.errors import UserError
from jaxllama.config import loading, schema


def test_flags_take_the_type_of_their_key_and_derived_values_follow_them():
    flags = [
        "train.tokens=1.5e12",
        "optimizer.clip_norm=2",
        "data.add_bos=false",
        "model.hidden_size=256",
        "model.tie_embeddings",
    ]
    config = loading.load("tiny", [f"--config.{flag}" for flag in flags])
    assert (config.train.tokens, config.optimizer.clip_norm, config.data.add_bos) == (1_500_000_000_000, 2.0, False)
    assert (config.model.head_size, config.model.tie_embeddings, config.run_dir) == (64, True, "runs/tiny")


@pytest.mark.parametrize(
    ("text", "prompts"), [("a, b", ("a, b",)), ('["a", "b"]', ("a", "b")), ("", ()), ("[x", ("[x",))]
)
def test_a_flag_gives_one_prompt_or_a_list(text, prompts):
    assert loading.load("tiny", [f"--config.eval.prompts={text}"]).eval.prompts == prompts


@pytest.mark.parametrize("preset", sorted(loading.PRESETS.glob("*.py")), ids=lambda path: path.stem)
def test_presets_load_by_name_and_by_path_and_survive_storage(preset):
    config = loading.load(preset.stem)
    assert config == loading.load(str(preset)) == schema.from_dict(schema.to_dict(config))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.train.stpes=5", "no config key 'train.stpes'; did you mean train.steps?"),
        ("--config.learning_rate=1", "did you mean optimizer.learning_rate?"),
        ("--config.train.steps=1.5", "train.steps='1.5' is not understood; it must be a whole number"),
        ("--config.train.steps=nan", "train.steps='nan' is not understood"),
        ("--config.optimizer.eps=inf", "must be a finite number"),
        ("--config.train.steps 5", "write --config.train.steps=VALUE with no space"),
        ("--config.data.add_eos false", "'false' is not understood"),
        ("--config.data.add_eos=maybe", "must be True or False"),
        ("--config.train.batch_size=0", "train.batch_size=0 is too small"),
        ("--config.model.num_kv_heads=3", "model.num_heads=4 is not a multiple of model.num_kv_heads=3"),
        ("--config.model.remat=all", "model.remat='all' is not known; use one of: none"),
        ("--config.model.rope_scaling=yarn", "model.rope_scaling='yarn' is not understood"),
        ("--config.mesh.data=-1", "mesh.data and mesh.fsdp are all -1"),
        ("--config.optimizer.decay_end=5", "must be above optimizer.warmup=40"),
        ("--config.data.split=a,b", "data.split='a,b' is not understood"),
        ("--config.fork_from=runs/a", "write RUN_DIR@STEP"),
        ("--config.distributed.num_processes=2", "do not go together"),
    ],
)
def test_a_wrong_flag_is_explained(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        loading.load("tiny", flags.split())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("c.train.stpes = 5; return c", r"mine.py, line 4: .*stpes.*Did you mean \"steps\""),
        ("c.train.update(stpes=5); return c", r"mine.py, line 4: .*stpes"),
        ("c.unlock(); c.train.stpes = 5; return c", r"did you mean train\.steps"),
        ("c.train.steps = 'many'; return c", r"train\.steps='many' is not understood"),
        ("c.data.train = ['a', 'b']; return c", r"data\.train=.* must be one string"),
        ("pass", r"must define get_config\(\)"),
        ("return (", r"mine.py: SyntaxError"),
    ],
)
def test_a_wrong_config_file_is_explained(tmp_path, body, message):
    path = tmp_path / "mine.py"
    path.write_text(f"from jaxllama.config import defaults\ndef get_config():\n    c = defaults()\n    {body}\n")
    with pytest.raises(UserError, match=message):
        loading.load(str(path))
