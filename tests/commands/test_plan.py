import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import jax
import pytest

from jaxllama import plan as command
from jaxllama.commands import plan as planning
from jaxllama.commands import prepare
from jaxllama.common.errors import RunError, UserError
from jaxllama.config import loading
from jaxllama.model.settings import Remat
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.targets import Target
from jaxllama.startup import fitting
from jaxllama.training import memory_checks
from jaxllama.training.engine import Engine
from jaxllama.training.planning import footprint
from tests import support

NO_DATA = ["--config.data.train="]
ONE_PASS = {"train__microbatch_size": 0, "model__remat": "none"}


def plan(preset, target, **changes):
    flags = [*NO_DATA, *(f"--config.{key}={value}" for key, value in support.dotted(changes).items())]
    return planning.plan(loading.load(preset, flags), target=Target.parse(target))


@pytest.fixture
def measured_jax(monkeypatch):
    """The version decides which kernels are planned for."""
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


def test_the_command_prints_only_json(capsys):
    assert command.main(["--config=7b", *NO_DATA, "--target=v5p-128", "--mfu=0.5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result.items() >= {"parameters": 6_738_415_616, "steps": 238_419, "devices": 64, "fits": True}.items()
    assert result["checkpoint_gib"] == pytest.approx(12 * result["parameters"] / 2**30)
    flops = 6 * (result["parameters"] - 32000 * 4096) + 12 * 32 * 4096 * 2048
    assert result["hours_by_part"]["arithmetic"] == pytest.approx(1e12 * flops / (0.5 * 64 * 459e12) / 3600, rel=1e-3)
    assert result["hours"] == pytest.approx(sum(result["hours_by_part"].values()))
    assert result["gib_per_device"] == pytest.approx(sum(result["gib_by_part"].values()))


@pytest.mark.parametrize(
    ("preset", "changes", "measured"),
    [
        ("1b", {"train__batch_size": 8, "model__fused_kernels": False}, 36.4),
        ("1b", {"train__batch_size": 64, "train__microbatch_size": 8}, 33.06),
        ("7b", {"train__batch_size": 32, "train__microbatch_size": 8, "model__num_layers": 8}, 44.29),
        ("125m", {"train__batch_size": 512, "train__microbatch_size": 32}, 11.56),
        ("7b_lora", {"train__batch_size": 4}, 26.5),
        ("7b_one_gpu", {"train__batch_size": 2, "train__fp8": True}, 71.3),
        ("1b", {"train__batch_size": 8}, 29.21),
        ("125m", {"train__batch_size": 32}, 11.17),
        ("qwen3_600m", {"train__batch_size": 8, "data__seq_len": 2048}, 29.50),  # it puts off the weights' gradients
        # Those were measured on a card. These are the compiler's figures.
        ("7b", {"train__batch_size": 8, "model__num_layers": 8}, 37.77),
        ("7b_one_gpu", {}, 68.12),
        ("llama3_1b", {"train__batch_size": 4, "model__vocab_size": 128257}, 57.09),  # with the plain loss
        ("qwen3_600m", {"train__batch_size": 8, "data__seq_len": 2048, "model__qk_norm": False}, 28.95),
    ],
)
@pytest.mark.usefixtures("measured_jax")
def test_the_estimate_is_near_the_peaks_of_one_hopper_gpu(preset, changes, measured):
    estimate = plan(preset, "h100-1", **(ONE_PASS | changes))["gib_per_device"]
    assert estimate == pytest.approx(measured, rel=0.03)


@pytest.mark.usefixtures("measured_jax")
def test_the_ceiling_allows_for_a_backward_pass_that_puts_off_some_gradients():
    """The compiler needs 38.9 GiB for it, which is 5% above the estimate."""
    changes = {"train__batch_size": 8, "data__seq_len": 2048, "model__tie_embeddings": False}
    step = support.chosen("llama3_1b", "h100-1", **ONE_PASS, **changes)
    assert footprint.total(step) < 38.9 * 2**30 < footprint.ceiling(step)


@pytest.mark.usefixtures("measured_jax")
@pytest.mark.parametrize(
    ("target", "rank", "puts_off"), [("h100-1", 0, True), ("h100-2", 0, False), ("h100-1", 8, False)]
)
def test_only_one_gpu_that_trains_all_weights_puts_off_their_gradients(target, rank, puts_off):
    changes = {"train__microbatch_size": 2, "data__seq_len": 4096, "model__remat": "none", "lora__rank": rank}
    beside_the_logits = plan("qwen3_600m", target, **changes)["gib_by_part"]["logits"] - 2 * 8192 * 151936 / 2**30
    assert beside_the_logits == pytest.approx(0.875 if puts_off else 0.25)


@pytest.mark.usefixtures("measured_jax")
@pytest.mark.parametrize("preset", ["llama3_1b", "qwen3_600m"])
def test_more_remat_never_raises_the_estimate(preset):
    """The search for the least remat that fits is a bisection."""
    step = support.chosen(preset, "h100-1", train__microbatch_size=2, model__remat="none")
    remats = [Remat("keep_qkv", layers) for layers in range(1, step.spec.model.num_layers)]
    totals = [footprint.total(dataclasses.replace(step, remat=remat)) for remat in remats]
    assert totals == sorted(totals, reverse=True)


@pytest.mark.usefixtures("measured_jax")
def test_7b_fits_one_h100_as_it_did_and_in_fp8_does_not():
    assert plan("7b_one_gpu", "h100-1")["fits"]
    assert not plan("7b_one_gpu", "h100-1", train__fp8=True)["fits"]


@pytest.mark.usefixtures("measured_jax")
def test_llama3_1b_gets_a_chunked_loss_only_when_it_needs_one(log_text):
    whole = plan("llama3_1b", "h100-1", train__microbatch_size=2)["gib_by_part"]["logits"]
    assert whole == pytest.approx(4.914, abs=1e-3)  # 3.914 of logits, and room for the backward pass
    assert "chunks" not in log_text()
    flags = ["--config.train.batch_size=4", "--config.train.microbatch_size=0", "--config.model.remat=none", *NO_DATA]
    short = planning.plan(loading.load("llama3_1b", flags), target=Target.parse("h100-1", memory_gib=52))
    assert (
        short["fits"]
        and short["gib_by_part"]["logits"] < 3
        and short["gib_per_device"] == pytest.approx(44.16, rel=0.03)
    )  # as compiled
    assert "loss in 8 chunks" in log_text()


@pytest.mark.parametrize(
    ("preset", "target", "changes"),
    [
        ("7b", "v5e-256", {"model__remat": "none", "train__microbatch_size": 0}),
        ("13b", "2xv5e-64", {"mesh__data": 128}),
        ("65b", "h100-64", {"mesh__zero_stage": 1}),
        ("7b", "h200-1", {"train__microbatch_size": 32}),
    ],
)
def test_what_is_suggested_fits(preset, target, changes, log_text):
    refused = plan(preset, target, **changes)
    assert not refused["fits"]
    assert "--config.train.microbatch_size=" in log_text()
    assert plan(preset, target, **refused["suggestion"])["fits"]


def test_a_hopeless_run_is_told_to_use_more_devices(log_text):
    assert plan("65b", "h100-1").items() >= {"fits": False, "suggestion": None}.items()
    count, flags = re.search(r"(\d+) such devices do.*, with:\n(.*)", log_text()).groups()
    advised = dict(flag.removeprefix("--config.").split("=") for flag in shlex.split(flags))
    assert plan("65b", f"h100-{count}", **advised)["fits"]
    assert not plan("65b", f"h100-{int(count) // 2}")["recommended"]
    assert plan("33b", "h100-7")["suggestion"] is None
    assert "8 such devices do" in log_text()


def test_more_devices_are_not_advised_where_they_would_not_help(log_text):
    assert not plan("7b", "h100-8", data__seq_len=2**24)["fits"]
    assert "nor do more such devices; shorten data.seq_len" in log_text()


def test_a_near_miss_says_by_how_much():
    step = support.chosen("7b", "h100-8")
    assert "75.2 GiB per device, which is 3.0 MiB more than the 75.2 GiB" in memory_checks.shortfall(
        step, step.hardware.memory + 3 * 2**20
    )


@pytest.mark.usefixtures("measured_jax")
def test_an_estimate_just_under_the_limit_is_not_called_a_fit(log_text):
    """The compiler gives this one 72.0 GiB, and has been 10% above other estimates for several devices."""
    close = plan("7b", "h100-8", mesh__zero_stage=1, model__remat="none", train__microbatch_size=4)
    assert close["gib_per_device"] < close["gib_limit"] and not close["fits"]
    assert "too close to tell without --compile" in log_text()


@pytest.mark.parametrize(("target", "has_hours"), [("l40s-8", False), ("h100_pcie-8", False), ("h100-8", True)])
def test_memory_describes_a_card_that_is_not_listed(capsys, target, has_hours):
    assert command.main(["--config=7b", *NO_DATA, f"--target={target}", "--memory=40", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["gib_per_device"] < result["gib_limit"] == pytest.approx(38) and result["fits"]
    assert bool(result["hours"]) == has_hours


def test_the_hours_tell_layouts_apart_and_the_recommended_one_is_fastest(log_text):
    default = plan("7b", "h100-64")
    assert default["recommended"].items() >= {"mesh.tensor": 1, "mesh.pipeline": 1, "model.remat": "none"}.items()
    assert "recommended: this layout" in log_text() and "400 Gb/s" in log_text()
    wide = plan("7b", "h100-64", mesh__tensor=32)
    assert wide["hours_by_part"]["tensor"] > default["hours"]
    assert wide["recommended"] == default["recommended"]
    assert plan("7b", "h100-64", **wide["recommended"])["hours"] == pytest.approx(wide["recommended_hours"])
    idle = plan("7b", "h100-64", mesh__pipeline=32, train__microbatch_size=1, model__remat="none")["hours_by_part"]
    assert idle["bubble"] == pytest.approx(31 * idle["arithmetic"], rel=0.03)
    padded = plan("7b", "h100-64", train__batch_size=65, train__microbatch_size=0)["hours_by_part"]
    assert padded["padding"] == pytest.approx(63 / 65 * padded["arithmetic"])
    again = plan("7b", "h100-64", model__remat="full")["hours_by_part"]
    assert 1 / 4 < again["recomputation"] / again["arithmetic"] < 1 / 3  # at most one more forward pass of three


def test_rows_too_long_for_one_device_are_split(measured_jax):
    long = {"data__seq_len": 131072, "train__batch_size": 32}
    whole = plan("llama3_8b", "h100-8", **long)
    assert not whole["fits"] and whole["suggestion"]["mesh.context"] == 8
    split = plan("llama3_8b", "h100-8", **long, mesh__context=8, model__remat="full", mesh__zero_stage=3)
    assert split["fits"] and split["gib_by_part"]["optimizer"] == whole["gib_by_part"]["optimizer"]
    assert split["gib_by_part"]["activations"] == pytest.approx(whole["gib_by_part"]["activations"] / 8, rel=0.05)
    assert 0 < split["hours_by_part"]["context"] < 0.05 * split["hours"]


def test_compiling_refuses_devices_that_would_keep_offloaded_moments_themselves(monkeypatch):
    monkeypatch.setattr("jaxllama.parallel.compile_only.devices_of", lambda *given: ())
    monkeypatch.setattr("jaxllama.parallel.offload.is_on_host", lambda array: False)  # as JAX 0.11.2's stand-ins say
    config = loading.load("7b", ["--config.optimizer.offload=True"])
    with pytest.raises(UserError, match=r"cannot compile optimizer\.offload"):
        fitting.to_compile_for(config, Target.parse("h100-8"))


def test_the_disk_is_that_of_a_real_run(small):
    config = small(data__split="", checkpoint__every_steps=1, checkpoint__keep=2, checkpoint__keep_every_steps=3)
    run = Path(support.train(config))
    result = planning.plan(config)
    one = sum(array.nbytes for array in support.saved_arrays(run, 8).values()) / 2**30
    assert result["checkpoints_disk_gib"] == pytest.approx(
        one * (len(support.saved_steps(run)) + 2)
    )  # the next, and a healthy one
    assert result["tokens_disk_gib"] * 2**30 == 2 * sum(len(text.encode()) + 1 for text in support.documents(200))


def test_epochs_are_given_once_the_data_is_prepared_and_nothing_is_prepared_for_them(small, tmp_path):
    config = small(data__cache_dir=str(tmp_path / "cache"), data__split="", train__steps=500)
    assert "prepare" in planning.plan(config)["sources_problem"]
    assert list(tmp_path.iterdir()) == []
    prepare.prepare(config, workers=1)
    (source,) = planning.plan(config)["sources"]
    assert source["tokens"] == sum(len(text.encode()) + 1 for text in support.documents(200))
    assert source["epochs"] == pytest.approx(500 * 8 * 16 / source["tokens"], rel=0.01)


def test_data_that_does_not_answer_does_not_hold_up_the_plan(small, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(planning, "_DATA_SECONDS", 0.01)
    monkeypatch.setattr(planning, "_order", lambda *arguments: released.wait())
    assert "slow to open" in planning.plan(small())["sources_problem"]
    released.set()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--target=2xv5e-16"], "set mesh.data=2"),
        (["--target=h100-12", "--compile"], "whole nodes"),
        (["--target=l40s-8"], "add --memory=GIB"),
        (["--target=h100-8", "--memory=0"], "such as 48"),
        (["--target=v5e-24", "--compile"], "needs 4, 8, 16"),
        (["--target=h100-8", "--mfu=40"], "such as 0.4"),
    ],
)
def test_an_impossible_request_is_refused(capsys, flags, advice):
    assert command.main(["--config=tiny", *NO_DATA, *flags]) == 2
    assert advice in capsys.readouterr().err


@pytest.fixture(scope="module")
def compiled():
    """libtpu stays off the usual path, where any JAX program would load it and ask a metadata server for TPUs."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("libtpu is built for x86 Linux only")
    wanted = next(line.partition(";")[0] for line in importlib.metadata.requires("jax") if line.startswith("libtpu"))
    folder = Path(sys.prefix, f"libtpu-for-jax-{importlib.metadata.version('jax')}")
    if not (folder / "libtpu").exists():
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, wanted]
        done = subprocess.run(install, capture_output=True, text=True)
        if "(from versions: none)" in done.stderr:  # a version that does not exist still fails
            pytest.skip("the package index offers no libtpu, so nothing was compiled for a TPU")
        assert done.returncode == 0, done.stderr

    def compiled(*flags):
        arguments = [sys.executable, "-m", "jaxllama.plan", "--config=125m", *NO_DATA, "--compile", "--json", *flags]
        env = os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(arguments, capture_output=True, text=True, cwd=support.ROOT, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return compiled


@pytest.mark.slow
def test_the_real_step_compiles_for_two_tpu_slices_with_every_axis(compiled):
    mesh = {"mesh.data": 2, "mesh.pipeline": 2, "mesh.tensor": 2, "mesh.zero_stage": 1, "optimizer.offload": True}
    small = {"model.num_layers": 2, "train.batch_size": 16, "train.microbatch_size": 2, "data.mask_documents": True}
    result, log = compiled("--target=2xv5e-8", *(f"--config.{key}={value}" for key, value in (mesh | small).items()))
    assert "attention splash" in log
    assert result["compiled"] and result["fits"]
    assert result["gib_by_part"]["weights"] < result["gib_per_device"] < 2


@pytest.mark.slow
def test_the_compilers_refusal_becomes_a_figure_and_a_suggestion(compiled):
    flags = ["--config.model.num_layers=2", "--config.train.batch_size=1024", "--config.train.microbatch_size=0"]
    result, _ = compiled("--target=v5e-4", *flags)
    assert result["gib_per_device"] > result["gib_limit"] and not result["fits"]
    assert result["suggestion"]["train.microbatch_size"] < 256


@pytest.mark.parametrize(
    ("said", "least"),
    [("Used 15.74G of 15.75G hbm. Exceeded hbm capacity by 3.2M.", 15.74), ("HLO temporaries (15.50G) exceeds", 16.5)],
)
def test_what_the_compiler_refuses_never_fits(said, least):
    config = loading.load("7b", [*NO_DATA, "--config.model.num_layers=8"])
    engine = Engine(fitting.choose(config, Hardware.named(Target.parse("v5e-16"))))

    def refused(said):
        return memory_checks.compiled_bytes(engine, mock.Mock(side_effect=jax.errors.JaxRuntimeError(said)))

    needed = refused(f"RESOURCE_EXHAUSTED: {said}")
    assert needed > engine.plan.hardware.memory and least < needed / 2**30 < least + 1
    with pytest.raises(RunError, match=r"refuses this step; .* Used 17.2M"):
        refused("RESOURCE_EXHAUSTED: Used 17.2M of 16.00M vmem.")


@pytest.mark.parametrize(("gpus", "fsdp", "compiled"), [(64, 64, 0.66), (16, 8, 3.36)])
def test_muons_whole_matrices_are_counted(gpus, fsdp, compiled):
    """Against the GiB of temporaries that the GPU compiler of JAX 0.11.2 gives its update."""
    keys = {"mesh__fsdp": fsdp, "mesh__data": gpus // fsdp, "data__seq_len": 2, "train__batch_size": 64}
    parts = plan("7b", f"h100-{gpus}", optimizer__name="muon", **keys)["gib_by_part"]
    moments = 4 * (6.48e9 + 2 * 0.26e9) / fsdp / 2**30
    assert compiled < parts["optimizer"] + parts["activations"] - moments < 1.15 * compiled


def test_devices_that_do_not_divide_the_width_become_replicas(log_text):
    three_nodes, one_node = plan("7b", "h100-24"), plan("7b", "h100-8")
    assert three_nodes["mesh"].items() >= {"data": 3, "fsdp": 8}.items()
    assert three_nodes["gib_by_part"]["weights"] == one_node["gib_by_part"]["weights"]
    assert "warning" not in log_text()
    assert plan("7b", "h100-24", mesh__fsdp=24)["suggestion"].items() >= {"mesh.data": 3, "mesh.fsdp": 8}.items()
    assert "does not divide model.hidden_size=4096" in log_text()


def test_a_batch_too_small_for_the_devices_is_pointed_out(log_text):
    plan("125m", "v5e-256", train__batch_size=32)
    assert "88% of each step is padding" in log_text()


@pytest.mark.parametrize(("preset", "weights_too"), [("llama3_8b", False), ("13b", True)])
def test_offloading_is_suggested_when_nothing_else_helps(log_text, preset, weights_too):
    advice = plan(preset, "h200-1", train__microbatch_size=32)["suggestion"]
    assert (advice["optimizer.offload"], advice["train.offload_parameters"]) == (True, weights_too)
    assert re.search(r"this fits, given [\d.]+ GiB of host memory for each device", log_text())


def checked(capsys, tmp_path, *flags):
    folders = [f"--config.run_dir={tmp_path}/run", f"--config.data.cache_dir={tmp_path}/cache"]
    return command.main(["--check", "--config.data.tokenizer=bytes", *folders, *flags]), *capsys.readouterr()


def test_check_passes_a_launch_that_would_start_and_leaves_nothing(capsys, tmp_path, corpus):
    status, out, _ = checked(capsys, tmp_path, "--config=tiny", f"--config.data.train={corpus}", "--json")
    assert status == 0 and json.loads(out)["fits"]
    assert not (tmp_path / "run").exists() and not (tmp_path / "cache").exists()


def test_check_lists_missing_data_beside_a_step_that_does_not_fit(capsys, tmp_path):
    status, _, said = checked(capsys, tmp_path, "--config=65b", "--target=h100-2", "--config.data.train=absent.jsonl")
    assert status == 2 and "would refuse this" in said and "absent.jsonl" in said and "counted on to fit" in said


def test_a_fork_is_planned_from_where_it_starts(small, unbroken, monkeypatch):
    monkeypatch.setattr(planning.chips, "peak_flops", lambda kind: 1e12)
    larger = {"train__batch_size": 24}
    fork, alone = (planning.plan(small(**larger, **start)) for start in ({"fork_from": f"{unbroken}@6"}, {}))
    assert (fork["tokens"], alone["tokens"]) == ((6 * 8 + 2 * 24) * 16, 8 * 24 * 16)
    assert fork["hours"] == pytest.approx(alone["hours"] * 2 / 8)
    with pytest.raises(UserError, match="has no checkpoint of that step"):
        planning.plan(small(fork_from=f"{unbroken}@5"))
    with pytest.raises(UserError, match=r"model\.num_layers was 2"):
        planning.plan(small(fork_from=f"{unbroken}@6", model__num_layers=3))


def test_check_refuses_a_disk_that_cannot_hold_the_checkpoints(capsys, tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=9_000_000, total=10**9))
    status, _, said = checked(capsys, tmp_path, "--config=tiny", f"--config.data.train={corpus}")
    assert status == 2 and "make room for 3" in said


def test_check_looks_for_tokens_where_a_process_for_each_gpu_will(small, capsys, corpus):
    prepare.prepare(config := small())
    flags = ["--check", "--config=tiny", "--config.data.tokenizer=bytes", "--config.data.prepare_limit_gib=0"]
    flags += [f"--config.data.train={corpus}", f"--config.run_dir={config.run_dir}"]
    assert (command.main([*flags, "--target=h100-1"]), command.main([*flags, "--target=h100-8"])) == (0, 2)
    assert "not tokenized yet" in capsys.readouterr().err
