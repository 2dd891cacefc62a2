"""slurm.sbatch, with Slurm's environment variables and stand-ins for srun and scontrol."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import pytest

from jaxllama.startup.rehearsal import rehearse
from launch import count_devices
from launch.outcome import Outcome
from tests import support
from tests.launch import runs
from tests.scenarios.processes import wait_until

SCRIPT = support.ROOT / "launch" / "slurm.sbatch"
JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "2", "SLURM_NTASKS_PER_NODE": "2"}


@pytest.fixture
def job(world, tmp_path):
    """Starts the batch script as Slurm would, in a folder that stands for the checkout."""
    (checkout := tmp_path / "checkout").mkdir()
    for name in ("launch", "jaxllama", "configs", "tests"):
        (checkout / name).symlink_to(support.ROOT / name)

    def start(*flags, cwd=checkout, **env):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
        given = {name: value for name, value in (os.environ | JOB | env).items() if value is not None}
        return subprocess.Popen(["bash", SCRIPT, *flags], env=given, **options)

    return start


def end(process):
    output = process.communicate(timeout=240)[0]
    return process.returncode, output


def attempts_end_with(world, code, first=":"):
    world.set_python(f'[ "$2" = launch.attempt ] || exit 0\n{first}\nexit {int(code)}')


@pytest.mark.parametrize("outcome", Outcome)
def test_the_job_is_requeued_only_if_another_attempt_may_get_further(world, job, outcome):
    attempts_end_with(world, outcome)
    requeued = outcome in (Outcome.STOPPED, Outcome.STOPPED_IN_VAIN, Outcome.CRASHED, Outcome.CRASHED_IN_VAIN)
    assert end(job())[0] == (0 if requeued else {Outcome.DONE: 0, Outcome.BAD_INPUT: 2}.get(outcome, 1))
    assert world.calls("scontrol") == [["scontrol", "requeue", "7"]] * requeued


def test_three_attempts_in_a_row_that_save_nothing_end_the_job(world, job):
    for outcome in (
        [Outcome.STOPPED_IN_VAIN] * 2 + [Outcome.CRASHED] + [Outcome.STOPPED_IN_VAIN, Outcome.CRASHED_IN_VAIN]
    ):
        attempts_end_with(world, outcome)
        assert end(job())[0] == 0
    code, output = end(job())
    assert code == 1 and "3 attempts in a row" in output and len(world.calls("scontrol")) == 5


def test_a_cancelled_job_saves_and_stays_cancelled(world, job):
    attempts_end_with(world, Outcome.STOPPED, ': > "$WORLD/began"; until [ -e "$WORLD/go" ]; do sleep 0.05; done')
    process = job()
    wait_until((world.folder / "began").exists)
    process.terminate()
    (world.folder / "go").touch()
    assert "Slurm ended the job" in end(process)[1] and not world.calls("scontrol")


def test_a_refused_requeue_fails_the_job(world, job):
    attempts_end_with(world, Outcome.STOPPED)
    (world.folder / "no-requeue").touch()
    code, output = end(job())
    assert code == 1 and "refused to requeue" in output


def test_every_gpu_gets_a_task_with_the_users_words_and_no_way_to_fall_back_to_the_cpu(world, job):
    attempts_end_with(world, 0, 'echo "on $JAX_PLATFORMS: $3"')
    flag = """--config.data.train=0.7 "a  b/*", $HOME's"""
    _, output = end(job(flag, SLURM_JOB_NUM_NODES="2", SLURM_NTASKS_PER_NODE=None, JAX_PLATFORMS=None))
    assert output.splitlines() == [f"on cuda,cpu: {flag}"] * 4
    assert world.calls("launch.count_devices", "--expected=4", "--ntasks-per-node=2", flag)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"SLURM_JOB_ID": None}, "run: sbatch"),
        ({"SLURM_GPUS_ON_NODE": None}, "--gpus-per-node"),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_NTASKS_PER_NODE": "8"}, "--ntasks-per-node=4"),
        ({"cwd": support.ROOT / "docs"}, "--chdir"),
    ],
)
def test_a_wrong_submission_is_refused(world, job, changes, message):
    attempts_end_with(world, 0)
    code, output = end(job(**changes))
    assert code == 2 and message in output and not world.calls()


def test_cpus_do_not_pass_for_gpus_unless_they_were_asked_for(monkeypatch, capsys):
    flags = [f"--expected={len(jax.devices('cpu'))}", "--config=tiny", "--skip_phases"]
    monkeypatch.setattr(jax, "devices", functools.partial(jax.devices, "cpu"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert count_devices.main(flags) == 0
    assert count_devices.main([*flags, "--expected=99"]) == 2
    assert "the job has 99 GPU(s) but JAX found 8" in capsys.readouterr().err
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    assert count_devices.main(flags) == 2
    assert "would train on the CPU" in capsys.readouterr().err


def test_a_wrong_count_ends_the_job_before_training(world, job):
    world.set_python('[ "$2" = launch.count_devices ] && exit 2; exit 0')
    assert end(job())[0] == 2 and not world.calls("launch.attempt")


def test_nodes_prepare_a_shard_each_with_no_gpu_and_the_run_finds_the_tokens(world, job, corpus, small, tmp_path):
    awkward = shutil.copy(corpus, tmp_path / "it's $HOME.jsonl")
    config = small(data__train=f'"{awkward}"', data__prepare_limit_gib=0)
    flags = ["--config=tiny", "--config.data.tokenizer=bytes", f"--config.data.train={config.data.train}"]
    world.set_python(f'[ "$1" = -c ] && exit; for last; do :; done; echo "$last"; exec {sys.executable} "$@"')
    nodes = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": None, "SLURM_CPUS_PER_TASK": "8"}
    code, output = end(job("prepare", *flags, f"--config.run_dir={config.run_dir}", "--workers=1", **nodes))
    assert code == 0 and sorted(re.findall("--shard=(.*)", output)) == ["0/1", "0/2", "1/2"], output
    assert world.calls("srun", "--ntasks-per-node=1", "--cpus-per-task=16")
    rehearse(config, several_hosts=True)


@pytest.mark.parametrize(("status", "expected"), [(2, 2), (143, 1)])
def test_a_failed_prepare_fails_the_job(world, job, status, expected):
    world.set_python(f'[ "$1" = -c ] || exit {status}')
    code, output = end(job("prepare", "--config=tiny"))
    assert code == expected and "the data is not ready" in output and not world.calls("scontrol")


@pytest.mark.parametrize("status", [0, 2, Outcome.STOPPED])
def test_a_benchmark_runs_once_on_every_counted_gpu(world, job, status):
    world.set_python(f'[ "$2" = jaxllama.benchmark ] || exit 0; exit {int(status)}')
    assert end(job("benchmark", "--config=7b", "--skip_phases"))[0] == status
    counting, timing = world.calls()
    assert "launch.count_devices" in counting and "--ntasks=2" in timing
    assert timing[-3:] == ["jaxllama.benchmark", "--config=7b", "--skip_phases"]


@pytest.mark.parametrize(("words", "message"), [(["export"], "use train,"), (["prepare", "--shard=1/4"], "leave out")])
def test_a_wrong_command_is_refused(world, job, words, message):
    attempts_end_with(world, 0)
    code, output = end(job(*words))
    assert code == 2 and message in output and not world.calls()


@pytest.mark.slow
def test_two_tasks_save_at_the_warning_and_finish_after_the_requeue(world, job, corpus, unbroken, tmp_path):
    flags = f"--config={runs.config_file(tmp_path / 'mine.py', corpus)}", f"--config.run_dir={tmp_path / 'a run'}"
    shared = "__import__('tests.shared_cache')"
    env = {"JAX_NUM_CPU_DEVICES": "1", "HOOK": shared, "HOOK_FOLDER": str(tmp_path)}  # a CPU device stands for a GPU

    # The pause ends when the signal has come through the wrapper.
    pause = "[time.sleep(0.01) for _ in iter(lambda: signal.getsignal(signal.SIGTERM).__self__.received, 'SIGTERM')]"
    hook = f"{shared}, at_step(3, lambda: (note(os.environ['SLURM_PROCID']).touch(), {pause}))"
    first = job(*flags, **env | {"HOOK": hook})
    wait_until(lambda: all((tmp_path / rank).exists() for rank in "01") or first.poll() is not None)
    for task in json.loads((world.folder / "tasks.json").read_text()):
        os.kill(task, signal.SIGTERM)
    code, output = end(first)
    assert code == 0 and support.status(tmp_path / "a run")["reason"] == "signal", output
    assert len(world.calls("requeue")) == 1

    code, output = end(job(*flags, **env))
    assert code == 0 and "resuming from" in output and len(world.calls("requeue")) == 1, output
    assert support.column(tmp_path / "a run") == pytest.approx(support.column(unbroken), rel=1e-5)
