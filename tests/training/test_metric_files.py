import json
import math
import threading
import uuid

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxllama.checkpoint.folders import StepFolders
from jaxllama.common import paths
from jaxllama.training.metrics import metric_files


def test_half_a_line_from_a_crash_is_dropped_and_nan_stays_valid_json(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    writer = metric_files.json_lines(str(tmp_path))
    writer.write({"step": 2, "loss": math.nan})
    writer.close()
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2, "loss": null}\n'


def test_an_object_store_gets_segments_that_a_later_launch_folds_in_order():
    run_dir = f"memory://{uuid.uuid4().hex}"
    paths.write_bytes(f"{run_dir}/metrics.jsonl", b'{"step": 1}\n')
    for index in range(12):  # left by a launch that was killed
        paths.write_bytes(f"{run_dir}/metrics/{index:08}.jsonl", b'{"step": %d}\n' % (index + 2))
    paths.write_bytes(f"{run_dir}/metrics/harness.jsonl", b"the user's own")
    writer = metric_files.json_lines(run_dir)
    writer.write({"step": 14})
    writer.close()
    lines = paths.read_bytes(f"{run_dir}/metrics.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 15))
    assert paths.names_in(f"{run_dir}/metrics") == ["harness.jsonl"]


def steps_in(run_dir):
    return [json.loads(line)["step"] for line in paths.read_bytes(f"{run_dir}/metrics.jsonl").splitlines()]


def with_segments(count):
    run_dir = f"memory://{uuid.uuid4().hex}"
    for index in range(count):
        paths.write_bytes(f"{run_dir}/metrics/{index:08}.jsonl", b'{"step": %d}\n' % index)
    return run_dir


def needing_company(monkeypatch, name, applies):
    """Makes such requests fail unless eight are in flight together."""
    request, barrier = getattr(paths, name), threading.Barrier(8, timeout=20)
    monkeypatch.setattr(paths, name, lambda path: (applies(path) and barrier.wait(), request(path))[1])


@pytest.mark.parametrize(("request_name", "count"), [("read_bytes", 16), ("remove", 17)])
def test_a_fold_does_not_wait_for_one_request_at_a_time(monkeypatch, request_name, count):
    run_dir, first = with_segments(count), count - 16
    needing_company(monkeypatch, request_name, lambda path: "/metrics/" in path and int(path[-14:-6]) >= first)
    metric_files.json_lines(run_dir).close()
    assert steps_in(run_dir) == list(range(count))


def test_nor_does_a_list_of_checkpoints(monkeypatch):
    folders = StepFolders(f"memory://{uuid.uuid4().hex}")
    for step in range(16):
        paths.write_bytes(f"{folders.path(step)}/{'commit_success.txt' if step % 5 else 'other'}", b"")
    needing_company(monkeypatch, "exists", bool)
    assert folders.steps() == [step for step in range(16) if step % 5]


def test_a_fold_that_was_cut_short_while_removing_repeats_no_line(monkeypatch):
    run_dir, remove = with_segments(12), paths.remove
    with monkeypatch.context() as patch:
        patch.setattr(paths, "remove", lambda path: path.endswith(("3.jsonl", "7.jsonl")) or remove(path))
        metric_files.SegmentedLines(run_dir).flush()
    metric_files.json_lines(run_dir).close()
    assert (steps_in(run_dir), paths.names_in(f"{run_dir}/metrics")) == (list(range(12)), [])


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("seconds_between", [0, -60])
def test_tensorboard_reads_launches_in_order_whatever_their_clocks(monkeypatch, tmp_path, remote, seconds_between):
    run_dir = f"memory://{uuid.uuid4().hex}" if remote else str(tmp_path / "run")
    for step, host in enumerate("cba"):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda now=1.8e9 + step * seconds_between: now)
            patch.setattr("socket.gethostname", lambda host=host: host)
            writer = metric_files.TensorBoard(run_dir, {})
        writer.write({"kind": "train", "step": step, "loss": 1.0, "samples": step, "tokens": step})
        writer.close()
    assert tensorboards_steps(run_dir, tmp_path) == [0, 1, 2]


def tensorboards_steps(run_dir, folder):
    for name in paths.names_in(f"{run_dir}/tensorboard"):
        (folder / name).write_bytes(paths.read_bytes(f"{run_dir}/tensorboard/{name}"))
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars("train/loss")
    return [event.step for event in events]


def test_uploads_to_a_bucket_stay_small_and_objects_few(monkeypatch, tmp_path):
    run_dir, write, sizes = f"memory://{uuid.uuid4().hex}", paths.write_bytes, []
    monkeypatch.setattr("jaxllama.common.segments.SEGMENT_BYTES", 1000)
    monkeypatch.setattr(paths, "write_bytes", lambda path, content: (sizes.append(len(content)), write(path, content)))
    writers = [metric_files.json_lines(run_dir), metric_files.TensorBoard(run_dir, {})]
    for step in range(100):
        for writer in writers:
            writer.write({"kind": "train", "step": step, "loss": 1.0, "samples": step, "tokens": step})
            writer.flush()
    assert max(sizes) < 1500 and len(paths.names_in(f"{run_dir}/metrics")) < 10
    for writer in writers:
        writer.close()
    assert tensorboards_steps(run_dir, tmp_path) == steps_in(run_dir) == list(range(100))
