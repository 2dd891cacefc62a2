import json

import numpy as np
import pytest
import torch
import transformers

import jaxllama
from jaxllama import generate
from tests import support


@pytest.fixture(scope="module")
def model(unbroken):
    return jaxllama.load_model(unbroken)


def test_a_config_built_in_python_trains_as_flags_do(tmp_path, corpus, unbroken):
    config = jaxllama.defaults()
    config.update_from_flattened_dict({**support.SMALL, "run_dir": tmp_path, "data.train": corpus})
    config.stop.every_steps = 5
    assert jaxllama.train_model(config).items() >= {"state": "stopped", "reason": "step_interval", "step": 5}.items()
    assert (
        jaxllama.train_model(config)
        == jaxllama.train_model(config)
        == json.loads((tmp_path / "status.json").read_text())
    )
    assert support.column(tmp_path) == pytest.approx(support.column(unbroken), rel=1e-4)


def test_what_is_derived_follows_an_edit_to_a_loaded_config():
    config = jaxllama.load_config("7b")
    assert (config.run_dir, config.model.hidden_size, config.model.head_size) == ("runs/7b", 4096, 0)
    with pytest.raises(AttributeError):
        config.model.hiden_size = 1


def test_a_file_that_extends_a_preset_names_its_own_run(tmp_path):
    (file := tmp_path / "mine.py").write_text("import jaxllama\ndef get_config(): return jaxllama.load_config('125m')")
    assert [jaxllama.load_config(name).run_dir for name in (file, "125m")] == ["runs/mine", "runs/125m"]


def test_logits_and_text_are_those_of_transformers_on_the_export(model, unbroken, tmp_path):
    jaxllama.export_model(unbroken, tmp_path / "hf", dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    ids = model.encode("the naïve llama eats")
    assert model.decode(ids) == "the naïve llama eats"
    np.testing.assert_allclose(model.logits(ids), theirs(torch.tensor([ids])).logits[0].detach(), atol=1e-4)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    assert model.generate("the naïve llama eats", max_new_tokens=6, temperature=0) == model.decode(greedy.tolist())


def test_the_command_prints_what_the_api_returns(model, unbroken, capsys):
    assert generate.main([f"--checkpoint={unbroken}", "--prompt=a", "--max_new_tokens=9", "--temperature=0"]) == 0
    assert capsys.readouterr().out == model.generate("a", max_new_tokens=9, temperature=0) + "\n"


@pytest.mark.parametrize("ids", [[10**6], [-1], [[1, 2]], [0.5], "text"])
def test_ids_that_the_model_does_not_have_are_refused(model, ids):
    with pytest.raises(jaxllama.UserError, match="flat list of integers"):
        model.logits(ids)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: jaxllama.train_model("tiny"), "load_config"),
        (lambda: jaxllama.train_model(jaxllama.defaults()), "config.run_dir"),
        (lambda: jaxllama.load_model("run", dtype="int8"), "bfloat16"),
        (lambda: jaxllama.load_config("8b"), "the presets are"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, advice):
    with pytest.raises(jaxllama.UserError, match=advice):
        call()
