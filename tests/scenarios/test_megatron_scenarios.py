"""Megatron-DeepSpeed's test scenarios, through `train`'s entry point: in float16, sharded, with accumulation."""

import math

import jax
import numpy as np
import pytest

from jaxllama import train
from jaxllama.training.engine import Engine
from tests import support
from tests.data.test_objectives import write_t0
from tests.support import assert_same_state, column, lines, status

pytestmark = pytest.mark.slow

BASE = {
    **{"model.num_layers": 2, "model.hidden_size": 64, "model.num_heads": 2, "model.num_kv_heads": 2},
    **{"model.mlp_size": 64, "model.remat": "full", "seed": 1234},
    # The original's rows have 128 tokens, which only the curricula's counts depend on. Float16 is slow on a CPU.
    **{"data.tokenizer": "bytes", "data.seq_len": 32, "data.split": "90,10,0"},
    **{"train.steps": 0, "train.samples": 300, "train.batch_size": 16, "train.microbatch_size": 1},
    **{"train.rampup": "2 2 300", "train.dtype": "float16", "train.loss_scale": "4096 500 2"},
    # The original decays to zero after two updates. This rate keeps every step's weights worth comparing.
    **{"optimizer.learning_rate": 1e-3, "optimizer.schedule_unit": "samples", "optimizer.warmup": 5},
    **{
        "checkpoint.every_steps": 10,
        "eval.every_steps": 10,
        "eval.batches": 1,
        "eval.prompts": "",
        "log.every_steps": 1,
    },
}
SHORT = {"train.samples": 200, "train.rampup": "2 2 200"}
# Megatron-DeepSpeed's own tests run on this layout. Here it has two data-parallel shards too, for ZeRO to split over.
MEGATRON = {"mesh.tensor": 2, "mesh.pipeline": 2, "mesh.zero_stage": 1, "train.microbatch_size": 2}
on_both_layouts = pytest.mark.parametrize("layout", [{}, MEGATRON], ids=["zero3", "tensor-pipeline-zero1"])
AFTER_BASE, AFTER_SHORT = {10: 20, 20: 40, 40: 130}, {10: 20, 20: 50, 37: 188}


@pytest.fixture
def launch(tmp_path, corpus, monkeypatch, capsys):
    devices = jax.devices()

    def launch(name, settings):
        monkeypatch.setattr(jax, "devices", lambda *platform: devices[: 8 if "mesh.pipeline" in settings else 2])
        settings = {**BASE, "run_dir": tmp_path / name, "data.train": corpus, **settings}
        assert train.main(["--config=tiny", *(f"--config.{key}={value}" for key, value in settings.items())]) == 0
        return capsys.readouterr().out

    return launch


@pytest.fixture
def scenario(launch, tmp_path):
    """Launches twice, checks the result against an unbroken run and the golden counts, and returns the run."""

    def scenario(settings, samples):
        run, last = tmp_path / "run", max(samples)
        assert "starting from step 0" in launch("run", {**settings, "stop.every_steps": 20})
        assert (status(run)["step"], len(list(run.glob("tensorboard/*")))) == (20, 1)
        assert f"resuming from {run}/checkpoints/20" in launch("run", {**settings, "stop.every_steps": 20})
        assert (status(run)["step"], len(list(run.glob("tensorboard/*")))) == (last, 2)
        launch("unbroken", {**settings, "stop.every_steps": last})
        assert_same_state(run, tmp_path / "unbroken", last)
        assert column(run) == column(tmp_path / "unbroken")
        assert lines(run, "eval") == lines(tmp_path / "unbroken", "eval")
        assert column(run, "samples").items() >= samples.items()
        assert column(run)[last] < column(run)[1] - 0.5
        assert lines(run)[-1].items() >= {"loss_scale": 4096, "skipped_steps": 0, "nan_steps": 0}.items()
        return run

    return scenario


@pytest.fixture
def engines(monkeypatch):
    used, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine, *arguments: used.append(engine) or step(engine, *arguments))
    return used


@on_both_layouts
def test_base(scenario, launch, engines, layout, request):
    run = scenario(layout, AFTER_BASE)
    request.getfixturevalue("own_engines")
    launch("run", {**layout, "stop.every_steps": 20})
    assert (status(run)["state"], lines(run)[-1]["step"], lines(run)[-1]["samples"]) == ("finished", 56, 294)
    assert engines[-1].jitted_step._cache_size() == 1


def test_base_with_its_original_learning_rates(launch, tmp_path):
    rates = {"optimizer.learning_rate": 1e-4, "optimizer.decay_end": 6, "stop.every_steps": 5}
    launch("run", rates)
    assert list(column(tmp_path / "run", "learning_rate").values()) == pytest.approx([0, 4e-5, 8e-5, 0, 0])


@pytest.fixture
def batches(monkeypatch):
    """What the latest launch gave each step, with one row after another."""
    seen = {}

    def note(_, batch, step):
        seen[step.number] = jax.tree.map(lambda array: np.array(array).reshape(-1, array.shape[-1]), batch)

    support.before_each_step(monkeypatch, note)
    return seen


def test_curriculum(scenario, engines, batches):
    settings = {"train.rampup": "", "train.samples": 600, "train.tokens": 38_400, "train.curriculum": "8 128 30 4"}
    run = scenario({**settings, "data.seq_len": 128}, {20: 320, 33: 528})
    assert column(run, "tokens").items() >= {1: 192, 2: 448, 3: 768, 20: 16_000, 30: 33_600, 33: 39_744}.items()
    assert [batches[number].weights.sum() for number in (1, 2, 3)] == [192, 256, 320]
    assert 1 < engines[-1].jitted_step._cache_size() <= 8


@on_both_layouts
def test_8bit_adam(scenario, layout):
    stable = {"model.embedding_norm": True, "model.embedding_init": "xavier_uniform"}
    arrays = support.saved_arrays(
        scenario({**SHORT, **layout, **stable, "optimizer.name": "adamw8bit"}, AFTER_SHORT), 37
    )
    assert arrays["optimizer/adam8bit.nu.blocks.mlp.up.kernel.codes"].dtype == "uint8"
    assert arrays["optimizer/adam.nu.embedding"].dtype == "float32"


@pytest.mark.parametrize(
    "settings",
    [
        {"model.activation": "geglu"},
        {"model.position": "alibi"},
        {"optimizer.name": "muon", "model.hidden_dropout": 0.1, "model.attention_dropout": 0.1, "train.z_loss": 1e-4},
    ],
    ids=["geglu", "alibi", "muon-dropout-z-loss"],
)
def test_model_options(scenario, settings):
    scenario({**SHORT, **settings}, AFTER_SHORT)


@pytest.mark.parametrize("targets_only", [True, False])
@pytest.mark.parametrize("reweight", [True, False])
def test_prefix_lm(scenario, batches, targets_only, reweight):
    objective = {
        "data.objective": "prefix",
        "data.seq_len": 48,
        "data.loss_on_targets_only": targets_only,
        "data.reweight_by_position": reweight,
    }
    run = scenario({**SHORT, **objective}, AFTER_SHORT)
    assert (lines(run, "eval")[0]["tokens"] < 0.75 * 16 * 48) == targets_only
    rows = [(row.weights[0], row.in_prefix[0]) for row in batches.values()]
    assert len({in_prefix.sum() for _, in_prefix in rows}) > 20
    assert any(len(set(weights) - {0}) > 1 for weights, _ in rows) == reweight


@on_both_layouts
def test_t0(scenario, tmp_path, layout):
    pairs = [(list(text.encode()[:10]), [*text.encode()[-5:], 257]) for text in support.documents(300)]
    scenario(
        {
            **SHORT,
            **layout,
            "data.objective": "pairs",
            "data.train": write_t0(tmp_path, pairs),
            "model.position": "alibi",
        },
        AFTER_SHORT,
    )


def test_chat(scenario, tmp_path):
    rows = "".join(f'"{text[:7]}","{text[-7:]}"\n' for text in support.documents(300))
    (tmp_path / "chat.csv").write_text(f"prompt,completion\n{rows}")
    scenario({**SHORT, "data.objective": "chat", "data.train": tmp_path / "chat.csv"}, AFTER_SHORT)


@pytest.mark.parametrize("validated", [True, False])
def test_weighted_splits(scenario, corpus, validated):
    # The original also scores from 0.90 on, which it trains on.
    valid = f"VALID1: 1 0.95:0.98 {corpus}, 0.3 0.96:1 {corpus}; VALID2: 0.5 0.95:0.97 {corpus}, 0.5 0.96:0.99 {corpus}"
    data = {"data.train": f"1 0:0.95 {corpus}, 0.3 0:0.90 {corpus}", "data.valid": valid * validated, "data.split": ""}
    found = lines(scenario({**SHORT, **data}, AFTER_SHORT), "eval")
    assert [(line["step"], line["name"]) for line in found] == [
        (s, n) for s in (0, 10, 20, 30, 37) for n in ("VALID1", "VALID2")
    ] * validated
    assert all(math.isfinite(line["loss"]) for line in found)


def test_skip_ranges(scenario, launch, batches, monkeypatch):
    launch("unskipped", {**SHORT, "stop.every_steps": 10})
    unskipped, seen = dict(batches), {}
    support.before_each_step(monkeypatch, lambda _, batch, step: seen.update({step.number: step.first_row}))
    run = scenario({**SHORT, "train.skip_steps": "2-2 4-7 19-22"}, AFTER_SHORT)
    assert [seen[number] for number in range(1, 6)] == [0, 4, 6, 16, 18]
    for number, other in enumerate((1, 3, 4, 9, 10), 1):
        np.testing.assert_array_equal(batches[number].inputs, unskipped[other].inputs)
    assert (seen[21], column(run, "samples")[9]) == (50 + 10 + 4 * 4, 18)


def test_kill_switch(launch, tmp_path):
    switch = {"stop.kill_switch": tmp_path / "kill", "stop.every_steps": 20}
    launch("run", switch)
    (tmp_path / "kill").touch()
    assert launch("run", switch) == f"stopped at step 20: the kill switch {tmp_path}/kill exists; remove it to go on\n"
    assert max(column(tmp_path / "run")) == 20
    (tmp_path / "kill").unlink()
    launch("run", switch)
    assert column(tmp_path / "run", "samples").items() >= AFTER_BASE.items()
    launch("unbroken", {"stop.every_steps": 40})
    assert_same_state(tmp_path / "run", tmp_path / "unbroken", 40)


def test_a_ramp_and_a_curriculum_together_compile_at_most_eight_programs(launch, tmp_path, engines, own_engines):
    growing = {"train.rampup": "2 2 40", "train.curriculum": "8 128 14 4", "data.seq_len": 128}
    launch("run", {**growing, "train.samples": 0, "train.steps": 16})
    assert lines(tmp_path / "run")[-1].items() >= {"batch_size": 16, "seq_len": 128}.items()
    assert 6 < engines[-1].jitted_step._cache_size() <= 8
