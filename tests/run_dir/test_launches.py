"""What a launch leaves in `launches/`, and how `status.json` follows it."""

import contextlib
import importlib.metadata
import json
import shutil
import sys
import threading
import time
import types
import uuid
from pathlib import Path

import jax
import pytest

import jaxllama
from jaxllama import train as train_entry
from jaxllama.common import console, paths
from jaxllama.common.errors import UserError
from jaxllama.parallel import processes
from jaxllama.run_dir import foreign_files, launches
from jaxllama.run_dir.directory import RunDirectory
from jaxllama.startup import fitting, open_data
from jaxllama.training import timesheet
from jaxllama.training.callbacks.evaluation import Evaluator
from jaxllama.training.callbacks.saving import Saver
from jaxllama.training.engine import Engine
from tests import support
from tests.scenarios.processes import wait_until
from tests.support import before_each_step, snapshot, status, train


@pytest.fixture
def often(monkeypatch):
    for name in ("LOG_SECONDS", "RECORD_SECONDS", "BUCKET_SECONDS", "_BUCKET_GAP_SECONDS"):
        monkeypatch.setattr(launches, name, 0.01)


@contextlib.contextmanager
def launched(run_dir):
    """A launch that trains nothing."""
    directory = RunDirectory(str(run_dir))
    with console.Transcript().listening() as transcript:
        launch = launches.Launch(directory, ["jaxllama"], jax.devices()[:1], timesheet.Timesheet(), transcript)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jaxllama.run_dir.directory.check_can_hold_checkpoints", bool)  # memory:// is a bucket here
            with directory.claimed(), launch.recorded():
                yield launch, directory


def test_each_launch_keeps_its_command_versions_steps_and_log(small, unbroken, log_text, monkeypatch):
    began, start = time.time(), processes.start
    monkeypatch.setattr(processes, "start", lambda settings: console.log.info("the first line") or start(settings))
    config = small(fork_from=f"{unbroken}@4", stop__every_steps=6, eval__batches=0)
    train(config)
    first, second = support.launches(train(config))
    assert first["log"] + second["log"] == log_text() and second["log"].startswith("the first line\n")
    assert [(x["first_step"], x["last_step"], x["parent"]) for x in (first, second)] == [
        (4, 6, {"run_dir": str(unbroken), "step": 4}),
        (6, 8, None),
    ]
    assert began < first["started"] < first["updated"] < second["started"] < second["updated"] < time.time()
    assert (first["format_version"], first["devices"], first["command"]) == (1, 1, sys.orig_argv)
    expected = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "orbax-checkpoint", "pyyaml")}
    assert first["versions"].items() >= (expected | {"jaxllama": jaxllama.__version__}).items()


def test_every_second_goes_to_its_own_phase(small, monkeypatch):
    """On a clock that only these calls move, each by its own power of ten."""
    clock = types.SimpleNamespace(now=0.0, time=lambda: clock.now)
    monkeypatch.setattr(timesheet, "time", clock)

    def taking(owner, name, seconds):
        function = getattr(owner, name)

        def slow(*arguments, **options):
            clock.now += seconds
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    taking(open_data, "open_datasets", 1e6)
    taking(fitting, "fitting_engine", 1e5)
    taking(Evaluator, "line", 1e4)
    taking(Saver, "run", 1e3)
    taking(Engine, "step", 1e2)
    (launch,) = support.launches(train(small(checkpoint__every_steps=4)))
    expected = {"startup": 1e6, "compiling": 1e5 + 1e2, "evaluating": 3e4, "saving": 2e3, "training": 7e2}
    assert launch["seconds"] == pytest.approx(expected, abs=0.1)
    assert sum(launch["seconds"].values()) == pytest.approx(launch["updated"] - launch["started"], abs=1e-6)


def test_the_status_the_record_and_the_log_follow_a_run_between_saves(small, often, monkeypatch):
    config, write, writers = small(eval__batches=0), paths.write_bytes, set()

    def has_caught_up():
        (launch,) = support.launches(config.run_dir)
        return status(config.run_dir)["step"] == launch["last_step"] == 4 and "step 4/8" in launch["log"]

    def look(number, *_):
        if number == 1:
            monkeypatch.setattr(paths, "write_bytes", lambda *x: writers.add(threading.current_thread()) or write(*x))
        if number == 6:
            wait_until(has_caught_up)
            assert status(config.run_dir).items() >= {"state": "running", "saved_step": 0}.items()
            assert threading.current_thread() not in writers != set()

    before_each_step(monkeypatch, look)
    assert status(train(config)).items() >= {"state": "finished", "step": 8}.items()


def test_following_keeps_a_failure_that_another_host_has_recorded(tmp_path, monkeypatch):
    leader, other = RunDirectory(str(tmp_path)), RunDirectory(str(tmp_path))
    leader.has_begun = other.has_begun = True
    leader.write_status("running")
    monkeypatch.setattr(processes, "is_leader", lambda: False)
    # The leader had read the status just before, and writes just after.
    monkeypatch.setattr("jaxllama.run_dir.directory.time.sleep", lambda seconds: leader.write_status("running"))
    other.report_early_end("failed", "error", "at https://me:hunter2@host.test/a")
    leader.step = 9
    leader.follow()
    assert status(tmp_path).items() >= {"reason": "error", "step": 0, "message": "at https://***@host.test/a"}.items()


def test_a_fatal_error_ends_the_log_and_no_secret_is_kept(tmp_path, monkeypatch, capsys):
    def refuse(config, *_):
        console.log.info(f"listing {config.data.train}")
        raise UserError(f"cannot read {config.data.train}; check it")

    monkeypatch.setattr(open_data, "open_catalog", refuse)
    flags = [
        "--config=tiny",
        f"--config.run_dir={tmp_path}",
        "--config.data.train=http://me:hunter2@127.0.0.1:9/a?sig=s3",
    ]
    monkeypatch.setattr(train_entry.command, "exit_despite_threads", bool)
    assert train_entry.main(flags) == 2
    (launch,) = support.launches(tmp_path)
    shown = "http://***@127.0.0.1:9/a?sig=***"
    assert launch["command"] == ["jaxllama", "train", *flags[:2], f"--config.data.train={shown}"]
    assert launch["log"].endswith(f"listing {shown}\nerror: cannot read {shown}; check it\n")
    assert not [name for name, content in snapshot(tmp_path).items() if b"hunter2" in content]


def test_an_unexpected_error_leaves_its_traceback(small, monkeypatch):
    before_each_step(monkeypatch, lambda number, *_: number == 4 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(config := small(eval__batches=0))
    (launch,) = support.launches(config.run_dir)
    assert "in run_steps" in launch["log"] and launch["log"].endswith("ZeroDivisionError: division by zero\n")
    assert launch["last_step"] == 2 and console.Transcript not in map(type, console.log.handlers)


def test_a_run_goes_on_when_its_record_cannot_be_written(small, often, monkeypatch, log_text):
    write, is_down = paths.write_bytes, threading.Event()

    def failing(path, content):
        if is_down.is_set() and path.endswith(("0001.json", "status.json")):
            raise OSError("503")
        write(path, content)

    def outage(number, *_):
        if number == 3:
            is_down.set()
        if number == 6:
            wait_until(lambda: "record could not be written (503)" in log_text())
            is_down.clear()

    monkeypatch.setattr(paths, "write_bytes", failing)
    before_each_step(monkeypatch, outage)
    (launch,) = support.launches(run := train(small(eval__batches=0)))
    assert (status(run)["state"], launch["last_step"], launch["log"]) == ("finished", 8, log_text())
    assert log_text().count("record could not") == 1


def test_a_refused_launch_writes_nothing_in_a_live_run(small, tmp_path):
    with launched(tmp_path / "run"):
        with pytest.raises(UserError, match="in use by a live run"):
            train(small())
        assert paths.names_in(f"{tmp_path}/run/launches") == ["0001.json", "0001.log"]


def test_a_launch_that_has_lost_its_folder_writes_no_more(tmp_path):
    with launched(run := tmp_path / "run") as (_, directory):
        directory.lease.is_furnished = True
        shutil.rmtree(run)
        console.log.info("a line")
    assert not run.exists()


def test_the_record_and_the_log_move_with_their_folder(tmp_path):
    with launched(tmp_path / "run"):
        (tmp_path / "run").rename(tmp_path / "moved")
        console.log.info("a line")
    assert [x["log"] for x in support.launches(tmp_path / "moved")] == ["a line\n"] and not (tmp_path / "run").exists()


def test_a_users_own_launches_folder(small, tmp_path):
    (folder := tmp_path / "run" / "launches").mkdir(parents=True)
    (folder / "job.sh").write_text("mine")
    (folder / "0001.log").write_text("mine")
    with pytest.raises(UserError, match=r"already has launches/0001\.log,"):
        train(small())
    assert snapshot(tmp_path / "run") == {"launches/job.sh": b"mine", "launches/0001.log": b"mine"}
    (folder / "0001.log").unlink()
    for _ in range(2):  # as after a kill before anything else was written
        with launched(tmp_path / "run"):
            foreign_files.check_run_dir(str(tmp_path / "run"))
    assert len(support.launches(tmp_path / "run")) == 2 and (folder / "job.sh").exists()


def test_a_log_in_a_bucket_costs_the_same_however_long_it_is(monkeypatch, log_text):
    run_dir, write, sizes = f"memory://{uuid.uuid4().hex}", paths.write_bytes, []
    monkeypatch.setattr("jaxllama.common.segments.SEGMENT_BYTES", 1000)
    monkeypatch.setattr(launches, "_BUCKET_GAP_SECONDS", 0)
    monkeypatch.setattr(paths, "write_bytes", lambda path, x: (".log" in path and sizes.append(len(x)), write(path, x)))
    with launched(run_dir) as (launch, _):
        for number in range(100):
            console.log.info(f"{number:099}")
            launch.update()
        parts = [f"{run_dir}/launches/{name}" for name in paths.names_in(f"{run_dir}/launches") if ".log" in name]
        assert (len(parts), max(sizes)) == (10, 1000)
        assert b"".join(map(paths.read_bytes, parts)).decode() == log_text()  # as a kill leaves it
    assert paths.names_in(f"{run_dir}/launches") == ["0001.json", "0001.log"]
    assert paths.read_bytes(f"{run_dir}/launches/0001.log").decode() == log_text()


def test_a_stop_after_a_kill_is_at_the_saved_step(small, tmp_path):
    run = support.train(small(stop__every_steps=2))
    Path(run, "status.json").write_text(json.dumps(support.status(run) | {"state": "running", "step": 5}))
    (tmp_path / "kill").touch()
    support.train(small(stop__kill_switch=tmp_path / "kill"))
    assert support.status(run).items() >= {"state": "stopped", "step": 2, "saved_step": 2}.items()
