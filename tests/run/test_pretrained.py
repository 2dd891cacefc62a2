"""Starting from other people's weights, LoRA, and using a checkpoint."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from jaxllama import evaluate, generate
from jaxllama.common.errors import RunError, UserError
from jaxllama.config import loading
from jaxllama.data.tokenizers.loading import load as load_tokenizer
from jaxllama.hf import tensor_files, tokenizer_files
from jaxllama.model import sampling
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.model.settings import ModelSettings
from jaxllama.run import inference, launch, origin, pretrained
from jaxllama.run.adoption import adopt
from jaxllama.run.export import export
from jaxllama.run.loaded_model import LoadedModel
from tests import support

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 20))
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 260,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def save_llama(folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE, initializer_range=0.2, eos_token_id=257, **changes)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    model.save_pretrained(folder, max_shard_size="40KB")
    tokenizer_files.write(str(folder), load_tokenizer("bytes"), add_bos=False, max_length=64)
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_llama(folder, torch.bfloat16, num_key_value_heads=2)
    return folder


def edit_config(folder, **changes):
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in stored.items() if value != "remove"}))


def our_logits(checkpoint, tokens=TOKENS, devices=1):
    runner, weights = inference.load(origin.describe(str(checkpoint)), "float32", 1, 64, jax.devices()[:devices])
    model = runner.blueprint.assemble(jax.device_get(weights))
    return jax.jit(lambda model: model(tokens) @ model.head_VD.T)(model)


def their_logits(model, tokens=TOKENS):
    return model.eval()(torch.tensor(tokens)).logits.detach()


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    ("rope", "changes"),
    [
        (LLAMA3, {"tie_word_embeddings": True, "num_key_value_heads": 1}),
        ({"rope_type": "linear", "factor": 2.0}, {"head_dim": 12, "hidden_act": "relu"}),
    ],
    ids=["llama3-tied-gqa", "linear-wide-heads"],
)
def test_an_imported_model_gives_the_logits_of_transformers(tmp_path, spelling, rope, changes):
    model = save_llama(tmp_path, rope_parameters={**rope, "rope_theta": 300.0}, **changes)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    if spelling == "rope_scaling":
        edit_config(tmp_path, rope_parameters="remove", rope_theta=300.0, rope_scaling=rope)
    np.testing.assert_allclose(our_logits(tmp_path, devices=4), their_logits(model), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2'"),
        ({"model_type": "mistral"}, "a sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"hidden_act": "gelu_new"}, "hidden_act='gelu_new'"),
        ({"num_hidden_layers": 2}, "tensors that a Llama does not, such as model.layers.2"),
        ({"intermediate_size": 64}, r"has \(32, 48\) for model.layers.0.mlp.down_proj.weight"),
        ({"tie_word_embeddings": True}, "said to be tied, but its head differs"),
    ],
)
def test_what_we_would_not_compute_alike_is_refused_by_name(base, tmp_path, changes, message):
    edit_config(shutil.copytree(base, tmp_path / "model"), **changes)
    with pytest.raises(UserError, match=message):
        our_logits(tmp_path / "model")


def tensors_in(folder):
    return {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(path).items()
    }


def assert_same_tensors(folder, other):
    ours, theirs = tensors_in(folder), tensors_in(other)
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == theirs[name].dtype and torch.equal(ours[name], theirs[name]) for name in ours)


def test_init_from_brings_shape_and_tokenizer_and_is_not_needed_to_resume(small, base, tmp_path, log_text):
    copy = shutil.copytree(base, tmp_path / "copy")
    config = small(init_from=copy, optimizer__learning_rate=0, train__steps=2, stop__every_steps=1, mesh__tensor=2)
    support.train(config, devices=4)
    shutil.rmtree(copy)
    export(support.train(config, devices=4), str(tmp_path / "out"))
    assert_same_tensors(tmp_path / "out", base)
    assert "transformers gives our logits to within" in log_text()


@pytest.mark.parametrize("flag", ["model.num_layers=2", "data.tokenizer=train:300"])
def test_a_flag_that_contradicts_init_from_is_refused(base, flag):
    flags = [f"--config.init_from={base}", f"--config.{flag}", f"--config.run_dir={base}/none"]
    with pytest.raises(UserError, match=f"--config.{flag} contradicts init_from"):
        adopt(loading.load("tiny", flags), flags)


def test_init_from_a_run_takes_only_its_weights(small, unbroken):
    run = support.train(small(init_from=unbroken, model__num_layers=5, train__steps=1))
    assert support.column(run, kind="eval")[0] == support.column(unbroken, kind="eval")[8]
    assert support.saved_arrays(run, 1)["optimizer/adam.count"] == 1


class Payload:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def test_an_open_llama_checkpoint_loads_and_code_in_one_is_never_run(small, base, tmp_path, monkeypatch):
    stable = {"model.embed_layer_norm.weight": torch.rand(32), "model.embed_layer_norm.bias": torch.rand(32)}
    tensors = tensors_in(base) | stable | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    del tensors["lm_head.weight"]
    torch.save(tensors, tmp_path / "100.pt")
    config = small(init_from=tmp_path / "100.pt", model__num_heads=2, train__steps=1, eval__batches=0)
    support.train(config)
    found = support.saved_arrays(config.run_dir, 1)
    np.testing.assert_array_equal(found["weights/embedding_norm.bias"], stable["model.embed_layer_norm.bias"])
    np.testing.assert_array_equal(
        found["weights/blocks.mlp.up.kernel"][2].T, tensors["model.layers.2.mlp.up_proj.weight"].float()
    )
    with pytest.raises(UserError, match="no norm after its embedding"):
        export(config.run_dir, str(tmp_path / "out"))

    monkeypatch.chdir(tmp_path)
    torch.save({"model.embed_tokens.weight": Payload()}, "bad.pt")
    with pytest.raises(UserError, match="code in a checkpoint is never run"):
        origin.describe("bad.pt")
    assert not os.path.exists("was-run")


def test_export_notices_a_tensor_written_wrongly_or_laid_out_wrongly(base, tmp_path, monkeypatch):
    save_file = tensor_files.save_file
    with monkeypatch.context() as patch, pytest.raises(RunError, match="does not read back"):
        patch.setattr(
            tensor_files,
            "save_file",
            lambda held, *a, **k: save_file({n: t[::-1].copy() for n, t in held.items()}, *a, **k),
        )
        export(str(base), str(tmp_path / "out"))
    monkeypatch.setitem(origin.config_json._ACTIVATIONS, "swiglu", "relu")
    edit_config(shutil.copytree(base, tmp_path / "model"), hidden_act="swish")
    with pytest.raises(RunError, match="logits differ"):
        export(str(tmp_path / "model"), str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["model"]


def test_7b_lora_trains_the_published_number_of_parameters():
    config = loading.load("7b_lora")
    blueprint = Blueprint(config.model, Execution(lora=config.lora))
    assert (sum(math.prod(blueprint.specs[name].shape) for name in blueprint.trained), blueprint.parameter_count) == (
        4_194_304,
        6_742_609_920,
    )


def test_lora_on_a_mesh_resumes_saves_only_adapters_and_exports_for_peft(small, base, tmp_path):
    lora = {"init_from": base, "lora__rank": 4, "lora__dropout": 0.1, "lora__targets": "q,k,v,o,gate,up,down"}
    alone = support.train(small("alone", **lora))
    config = small(stop__every_steps=5, mesh__tensor=2, train__microbatch_size=2, **lora)
    support.train(config, devices=4)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "run" / "base").rglob("*")}
    run = support.train(config, devices=4)
    assert written and written == {path: path.stat().st_mtime_ns for path in written}
    assert support.column(run, "grad_norm") == pytest.approx(support.column(alone, "grad_norm"), rel=1e-3)
    assert all("lora_" in name or array.size == 1 for name, array in support.saved_arrays(run, 8).items())
    first, *_, last = support.column(run, kind="eval").values()
    assert last < first - 0.5

    export(run, str(tmp_path / "adapter"))
    export(run, str(tmp_path / "merged"), dtype="float32", merge_lora=True)
    plain = transformers.LlamaForCausalLM.from_pretrained(base, dtype=torch.float32)
    expected = their_logits(peft.PeftModel.from_pretrained(plain, tmp_path / "adapter"))
    np.testing.assert_allclose(
        their_logits(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "merged")), expected, atol=2e-4
    )
    np.testing.assert_allclose(our_logits(run), expected, atol=2e-4)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["max_position_embeddings"] == 2048
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )

    fork = support.train(small("fork", fork_from=f"{run}@5", **lora))
    assert support.column(fork)[8] == pytest.approx(support.column(alone)[8], rel=1e-3)
    texts = [
        LoadedModel(path).generate("the", max_new_tokens=8, temperature=0) for path in (run, str(tmp_path / "merged"))
    ]
    assert texts[0] == texts[1] != ""


def test_a_fork_that_stretches_the_positions_is_exported_only_merged(small, base, tmp_path):
    lora = {"init_from": base, "lora__rank": 2, "eval__batches": 0, "optimizer__warmup": 0}
    run = support.train(small(train__steps=1, **lora))
    fork = small("fork", fork_from=f"{run}@1", train__steps=2, model__rope_scaling="linear 4", **lora)
    launch.train(fork, devices=jax.devices()[:1], flags=["--config.model.rope_scaling=linear 4"])
    with pytest.raises(UserError, match=r"rope_scaling='linear 4' and its base .* --merge_lora"):
        export(fork.run_dir, str(tmp_path / "out"))
    export(fork.run_dir, str(tmp_path / "out"), dtype="float32", merge_lora=True)
    merged = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    np.testing.assert_allclose(our_logits(fork.run_dir), their_logits(merged), atol=2e-4)


def test_the_lora_base_is_half_precision_and_needs_a_model(small, base):
    run = support.train(small(init_from=base, lora__rank=2, train__dtype="bfloat16", train__steps=1, eval__batches=0))
    recorded = pretrained.base_folders(run).record(0)["arrays"]["frozen"]
    assert {array["dtype"] for name, array in recorded.items() if "norm" not in name} == {"bfloat16"}
    with pytest.raises(UserError, match="would adapt random weights"):
        support.train(small("other", lora__rank=2))


def test_evaluate_scores_every_token_but_the_first_once(base, tmp_path, capsys):
    texts = support.documents(5)
    files = [support.write_jsonl(tmp_path / f"{i}.jsonl", part) for i, part in enumerate((texts[:2], texts[2:]))]
    assert evaluate.main([f"--checkpoint={base}", f"--data={files[0]}, {files[1]}", "--seq_len=50", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    ids, model = (
        [token for text in texts for token in (*text.encode(), 257)],
        transformers.LlamaForCausalLM.from_pretrained(base, dtype=torch.float32),
    )
    rows = [torch.tensor([ids[first : first + 51]]) for first in range(0, len(ids) - 1, 50)]
    total = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    assert (line["tokens"], line["loss"]) == (len(ids) - 1, pytest.approx(total / (len(ids) - 1), rel=1e-5))
    assert line.keys() == {"kind", "step", "name", "loss", "perplexity", "bits_per_byte", "tokens"}


def test_greedy_generation_with_a_penalty_matches_transformers(base, capsys):
    flags = ["--prompt=the llama", "--max_new_tokens=30", "--temperature=0", "--repetition_penalty=1.3"]
    assert generate.main([f"--checkpoint={base}", *flags]) == 0
    model, prompt = transformers.LlamaForCausalLM.from_pretrained(base, dtype=torch.float32), list(b"the llama")
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.3, suppress_tokens=[258, 259])[
        0
    ].tolist()
    assert capsys.readouterr().out == load_tokenizer(str(base)).decode(ids).removeprefix("the llama") + "\n"


def test_sampling_keeps_the_tokens_that_transformers_keeps():
    logits = np.random.default_rng(0).normal(0, 2, (8, 50)).astype(np.float32)
    steps = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(10),
        transformers.TopPLogitsWarper(0.8),
    ]
    expected = transformers.LogitsProcessorList(steps)(None, torch.tensor(logits))
    np.testing.assert_allclose(
        sampling.adjusted_logits(logits, False, sampling.Sampling(0.7, 10, 0.8)), expected, rtol=1e-6
    )


@pytest.mark.parametrize("both_ways", [False, True])
def test_the_cache_gives_what_recomputing_gives_with_alibi_in_one_compilation_and_stops(both_ways):
    settings = dataclasses.replace(loading.load("tiny").model, vocab_size=50, position="alibi", init_std=0.2)
    blueprint = Blueprint(settings, Execution())
    model = blueprint.assemble(jax.jit(blueprint.initialize)(np.uint32(0)))
    rows, lengths = TOKENS[:, :16] % 50, np.array([3, 7])
    in_prefix = (np.arange(16) < lengths[:, None]) & both_ways
    best = jax.jit(lambda rows: (model(rows, in_prefix_BT=in_prefix) @ model.head_VD.T).argmax(-1))
    prompts = rows[:, :8].copy()
    for turn in range(6):
        rows[[0, 1], lengths + turn] = np.asarray(best(rows))[[0, 1], lengths + turn - 1]
    expected = [rows[0, 3:9].tolist(), rows[1, 7:13].tolist()]
    stop = expected[0][3]
    greedy = sampling.Sampling(0, stop_ids=(stop,), bidirectional_prompt=both_ways)
    run = jax.jit(lambda count: sampling.generate(model, prompts, lengths, count, jax.random.key(0), 16, greedy))
    for count in (2, 6):
        found = [row[row >= 0].tolist() for row in np.asarray(run(count))]
        assert found == [row[: [*row, stop].index(stop)][:count] for row in expected]
    assert run._cache_size() == 1


def test_export_needs_no_torch_and_keeps_stop_tokens(base, tmp_path):
    (shutil.copytree(base, tmp_path / "model") / "generation_config.json").write_text('{"eos_token_id": 10}')
    script = "import sys; sys.modules['torch'] = None; from jaxllama.export import main; sys.exit(main(sys.argv[1:]))"
    flags = [f"--checkpoint={tmp_path}/model", f"--out={tmp_path}/out"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, cwd=support.ROOT)
    assert done.returncode == 0 and "torch is not installed" in done.stdout, done.stderr
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [257, 10]


def test_an_alibi_run_evaluates_and_generates_but_does_not_export(small, corpus, tmp_path):
    run = support.train(small(model__position="alibi", eval__batches=1000))
    line = inference.evaluate(run, f"1 0.9:1 {corpus}", devices=jax.devices()[:1])
    expected, numbers = support.lines(run, "eval")[-1], ("step", "loss", "perplexity", "bits_per_byte", "tokens")
    assert line.keys() == expected.keys()
    assert [line[key] for key in numbers] == pytest.approx([expected[key] for key in numbers], rel=1e-5)
    assert LoadedModel(run, devices=jax.devices()[:1]).generate("the", max_new_tokens=5, temperature=0)
    with pytest.raises(UserError, match=r"cannot express model\.position=alibi"):
        export(run, str(tmp_path / "out"))


@pytest.mark.parametrize("activation", ["gelu", "linear"])
def test_glu_variants_go_from_torchs_format_to_an_export_that_passes_its_logit_check(
    base, tmp_path, log_text, activation
):
    model = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    torch.save(tensors_in(base), model / "pytorch_model.bin")
    edit_config(model, hidden_act=activation)
    export(str(model), str(tmp_path / "out"))
    assert_same_tensors(tmp_path / "out", base)
    assert "transformers gives our logits" in log_text()


def test_any_step_of_a_run_can_be_named(small, unbroken):
    run = support.train(small(init_from=f"{unbroken}@4", train__steps=1))
    assert support.column(run, kind="eval")[0] == pytest.approx(support.column(unbroken, kind="eval")[4])
    assert origin.describe(run).base == f"{unbroken}@4"
    with pytest.raises(UserError, match=r"step 5 is not in .* it has 2, 4, 6, 8"):
        origin.describe(f"{unbroken}@5")


def test_a_config_files_tokenizer_is_kept_if_it_is_a_copy_and_is_replaced_aloud_if_not(
    small, unbroken, tmp_path, log_text
):
    copy = str(shutil.copytree(unbroken / "tokenizer", tmp_path / "copy"))
    assert adopt(small(init_from=str(unbroken), data__tokenizer=copy), ()).data.tokenizer == copy
    assert adopt(small(init_from=str(unbroken), data__tokenizer="a/b"), ()).data.tokenizer == f"{unbroken}/tokenizer"
    assert "takes the place of data.tokenizer=a/b" in log_text()


@pytest.mark.parametrize(("context", "exported"), [(131072, 131072), (8192, 262144)])
def test_a_llama_3_context_length_is_kept_if_transformers_accepts_it(context, exported):
    settings = ModelSettings(rope_scaling="llama3 32 1 4 8192")
    assert origin.config_json.to_hugging_face(settings, context)["max_position_embeddings"] == exported
