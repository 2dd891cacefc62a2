import os
import shutil

import numpy as np
import pytest
import torch
import transformers

from jaxllama.checkpoint.folders import StepFolders
from jaxllama.common.errors import UserError
from jaxllama.config import schema
from jaxllama.data.tokenizers import loading
from jaxllama.hf import tensor_files
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.run import pretrained
from jaxllama.run.export import export
from tests import support


def our_logits(run, step, ids):
    config = schema.from_dict(StepFolders(str(run)).record(step)["config"])
    weights = {name.removeprefix("weights/"): array for name, array in support.saved_arrays(run, step).items()}
    model = Blueprint(config.model, Execution()).assemble(weights)
    return model(np.array([ids])) @ model.head_VD.T


def test_transformers_loads_the_export_and_agrees_on_ids_and_logits(small, tmp_path, monkeypatch):
    changes = {"model__tie_embeddings": True, "model__rope_scaling": "llama3 8 1 4 8", "model__rope_theta": 300.0}
    run = support.train(small(data__tokenizer="train:300", data__add_bos=True, train__steps=3, **changes))
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 20_000)
    before = support.snapshot(run)
    export(run, str(tmp_path / "out"), dtype="float32")
    assert support.snapshot(run) == before
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2

    text = "  the llama eats\n\t🦙 grass"
    ours = loading.restore(f"{run}/tokenizer")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text)["input_ids"]
    assert ids == [ours.bos_id, *ours.encode([text])[0]]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.generation_config.eos_token_id == ours.eos_id
    np.testing.assert_allclose(model(torch.tensor([ids])).logits.detach(), our_logits(run, 3, ids), atol=1e-4)


def test_a_chosen_step_exports_in_bfloat16_with_ordinary_permissions(unbroken, tmp_path):
    export(str(unbroken), str(tmp_path / "out"), step=4)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    expected = torch.tensor(support.saved_arrays(unbroken, 4)["weights/head"]).bfloat16()
    assert torch.equal(model.lm_head.weight, expected)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_export_replaces_nothing(unbroken, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        export(str(unbroken), str(tmp_path))
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_damaged_weights_are_not_exported(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    support.flip_a_weight(run / "checkpoints" / "8")
    with pytest.raises(UserError, match=r"8 is damaged: the weights array head .* RUN_DIR@STEP"):
        export(str(run), str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["run"]


def test_export_follows_a_live_run_that_deletes_the_step_being_read(unbroken, tmp_path, monkeypatch, log_text):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.move(run / "checkpoints" / "8", tmp_path / "8")
    open_weights = pretrained.open_weights

    def while_the_run_moves_on(*arguments):
        if (tmp_path / "8").exists():
            shutil.move(tmp_path / "8", run / "checkpoints" / "8")
            shutil.rmtree(run / "checkpoints" / "6")
        return open_weights(*arguments)

    monkeypatch.setattr(pretrained, "open_weights", while_the_run_moves_on)
    export(str(run), str(tmp_path / "out"))
    assert "exported step 8" in log_text()
