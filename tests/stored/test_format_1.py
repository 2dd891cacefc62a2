"""What users stored with format 1 must open for ever. Never make these files again; add a folder for a new format.

`format_1/run` is the first 4 steps of `SETTINGS`, and `format_1/tokens` is the store of `format_1/a.jsonl`.
"""

import json
import shutil
from pathlib import Path

import pytest

from jaxllama.config import schema
from jaxllama.data.store import open_store
from jaxllama.data.tokenizers import loading
from jaxllama.run.export import export
from jaxllama.run.show_batch import show_batch
from tests import support

STORED = Path(__file__).with_name("format_1")
SETTINGS = {
    **support.SMALL,
    **{"model.hidden_size": 8, "model.num_heads": 2, "model.mlp_size": 8, "train.batch_size": 4},
    **{"data.tokenizer": "train:290", "stop.every_steps": 4},
}


def config_in(folder):
    return schema.from_flat(
        {**SETTINGS, "run_dir": folder / "run", "data.train": f"2 {folder}/a.jsonl, 1 {folder}/b.txt"}
    )


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def test_the_run_resumes_with_the_rows_and_losses_that_it_would_have_had(folder):
    expected = json.loads((STORED / "expected.json").read_text())
    run = support.train(config_in(folder))
    assert list(support.column(run).values()) == pytest.approx(expected["losses"], rel=1e-5)
    for step, rows in expected["inputs"].items():
        assert [row["inputs"] for row in show_batch(config_in(folder), int(step))["rows"]] == rows


def test_the_run_exports(folder):
    export(str(folder / "run"), str(folder / "out"))
    assert json.loads((folder / "out" / "config.json").read_text())["vocab_size"] == 290


def test_the_token_store_opens_whole():
    tokenizer = loading.restore(str(STORED / "run" / "tokenizer"))
    corpus, _ = open_store(str(STORED / "tokens"), tokenizer.vocab_size)
    texts = [json.loads(line)["text"] for line in (STORED / "a.jsonl").read_text().splitlines()]
    assert tokenizer.decode_with_marks(corpus.read(0, corpus.tokens).tolist()) == "".join(f"{t}<eos>" for t in texts)
