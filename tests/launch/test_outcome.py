import pytest

from launch import attempt, outcome
from launch.outcome import Outcome
from tests.launch import runs


def judge(config, write, code):
    before = outcome.read_status(config)
    write()
    return outcome.judge(config, before, outcome.read_status(config), code)


@pytest.mark.parametrize(
    ("state", "reason", "step", "code", "expected"),
    [
        ("stopped", "signal", 2, 0, Outcome.STOPPED),
        ("stopped", "time_limit", 2, 0, Outcome.STOPPED),
        ("stopped", "step_interval", 2, 0, Outcome.STOPPED),
        ("failed", "hang", 2, 1, Outcome.STOPPED),
        ("failed", "hang", 1, 1, Outcome.STOPPED_IN_VAIN),
        ("stopped", "signal", 1, 0, Outcome.STOPPED_IN_VAIN),
        ("stopped", "kill_switch", 2, 0, Outcome.DONE),
        ("failed", "diverged", 2, 1, Outcome.FAILED),
        ("failed", "error", 2, -6, Outcome.FAILED),
        ("failed", "error", 2, 2, Outcome.BAD_INPUT),
        ("running", "", 2, -9, Outcome.CRASHED),
        ("running", "", 1, 1, Outcome.CRASHED_IN_VAIN),
    ],
)
def test_an_attempt_is_judged_by_its_reason_and_by_whether_it_saved(tmp_path, state, reason, step, code, expected):
    runs.write_status(tmp_path, "running", step=1)
    assert judge(runs.config_of(tmp_path), lambda: runs.write_status(tmp_path, state, reason, step), code) == expected


@pytest.mark.parametrize("reason", ["signal", "kill_switch", "error"])
def test_the_reason_of_an_earlier_attempt_is_not_believed(tmp_path, reason):
    runs.write_status(tmp_path, "stopped", reason, 2)
    assert judge(runs.config_of(tmp_path), lambda: None, -9) == Outcome.CRASHED_IN_VAIN
    assert judge(runs.config_of(tmp_path), lambda: None, 2) == Outcome.BAD_INPUT


def test_the_same_failure_twice_is_seen_as_new(tmp_path):
    runs.write_status(tmp_path, "failed", "error")
    assert judge(runs.config_of(tmp_path), lambda: runs.write_status(tmp_path, "failed", "error"), 1) == Outcome.FAILED


def test_a_status_that_was_cut_short_does_not_block_the_next_attempt(tmp_path):
    (tmp_path / "status.json").write_text('{"state": "fini')
    assert judge(runs.config_of(tmp_path), lambda: runs.finish(tmp_path), 0) == Outcome.DONE


def test_finished_holds_only_until_the_budget_is_raised(tmp_path):
    assert judge(runs.config_of(tmp_path), lambda: runs.finish(tmp_path), -6) == Outcome.DONE
    assert judge(runs.config_of(tmp_path), lambda: None, 0) == Outcome.DONE
    longer = runs.config_of(tmp_path, train__steps=9, stop__kill_switch=str(tmp_path / "halt"))
    assert judge(longer, lambda: None, 0) == Outcome.STOPPED_IN_VAIN
    assert judge(longer, (tmp_path / "halt").touch, 0) == Outcome.DONE


@pytest.mark.parametrize(
    ("task", "code", "expected"),
    [("1", 0, Outcome.DONE), ("0", 0, Outcome.STOPPED_IN_VAIN), ("1", -9, Outcome.CRASHED_IN_VAIN)],
)
def test_under_slurm_a_node_with_a_stale_status_does_not_outvote_task_0(tmp_path, monkeypatch, task, code, expected):
    runs.write_status(tmp_path, "running")
    monkeypatch.setenv("SLURM_PROCID", task)
    monkeypatch.setattr(attempt, "_train", lambda *_: code)
    assert attempt.main(["--config=tiny", f"--config.run_dir={tmp_path}"]) == expected


def test_an_attempt_outlasts_a_brief_storage_fault(tmp_path, monkeypatch):
    faults, read = [OSError("503")] * 2, outcome.read_status

    def flaky(config):
        if faults:
            raise faults.pop()
        return read(config)

    monkeypatch.setattr(outcome, "read_status", flaky)
    monkeypatch.setattr(attempt, "STORAGE_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr(attempt, "_train", lambda *_: runs.write_status(tmp_path, "stopped", "signal", 2) or 0)
    assert attempt.main(["--config=tiny", f"--config.run_dir={tmp_path}"]) == Outcome.STOPPED
    assert attempt.main(["--config=tiny", "--config.train.stepz=1"]) == Outcome.BAD_INPUT


@pytest.mark.parametrize("good_reads", [0, 1])
@pytest.mark.parametrize(("fault", "code"), [(ConnectionError, Outcome.CRASHED_IN_VAIN), (PermissionError, 1)])
def test_a_long_outage_of_the_storage_is_restarted_and_a_refusal_is_not(tmp_path, monkeypatch, good_reads, fault, code):
    statuses = [outcome.Status()] * good_reads

    def read(config):
        if not statuses:
            raise fault("the bucket")
        return statuses.pop()

    monkeypatch.setattr(outcome, "read_status", read)
    monkeypatch.setattr(attempt, "STORAGE_PAUSES_SECONDS", ())
    monkeypatch.setattr(attempt, "_train", lambda *_: 1)
    assert attempt.main(["--config=tiny", f"--config.run_dir={tmp_path}"]) == code
