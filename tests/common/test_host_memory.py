import dataclasses

import jax
import pytest

from jaxllama.common import host_memory
from jaxllama.common.errors import UserError
from jaxllama.config import loading
from jaxllama.parallel import processes
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.targets import Target
from jaxllama.training import host_checks
from tests import support


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_on_the_job_holds_for_its_steps(job_memory, version):
    job_memory(10**9, 10**9 - 1000, version)
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (10**9, 1000)


def test_a_state_beyond_the_jobs_limit_is_refused_on_a_cpu(job_memory, small):
    job_memory(2**17)
    with pytest.raises(UserError, match=r"need 0\.3 MiB per device, which is 0\.2 MiB more than the 0\.1 MiB"):
        support.train(small())


@pytest.mark.parametrize(("spare", "is_warned"), [(-1, True), (0, False)])
def test_a_run_is_warned_if_its_host_cannot_hold_a_save(
    job_memory, small, unbroken, monkeypatch, log_text, spare, is_warned
):
    as_on_a_gpu = dataclasses.replace(Hardware.of(jax.devices()[:1]), memory=2**40)  # whose memory is not the host's
    monkeypatch.setattr(Hardware, "of", lambda devices: as_on_a_gpu)
    job_memory(2 * sum(array.nbytes for array in support.saved_arrays(unbroken, 8).values()) + spare)
    support.train(small(stop__every_steps=1))
    assert ("warning: a save needs about 0.8 MiB of host memory" in log_text()) == is_warned


@pytest.mark.parametrize(
    ("offload", "host_gib", "is_warned"), [(False, 108, True), (False, 125, False), (True, 100, True)]
)
def test_the_warning_for_a_gpu_follows_a_save_of_7b_that_took_109_gib(
    monkeypatch, log_text, offload, host_gib, is_warned
):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: host_gib * 2**30)
    config = loading.load("7b_one_gpu", [f"--config.optimizer.offload={offload}"])
    host_checks.warn_if_a_save_may_not_fit(support.plan_on(config, 1, Target.parse("h100-1").chip))
    assert ("a save needs about" in log_text()) == is_warned


@pytest.mark.parametrize(("hosts", "is_warned"), [("aaaaaaaa", True), ("aaaabbbb", False)])
def test_the_tasks_on_one_host_share_its_memory(monkeypatch, log_text, hosts, is_warned):
    """As under Slurm, with a task for each GPU and --mem=128G."""
    plan = support.plan_on(loading.load("7b"), 8, Target.parse("h100-8").chip)
    monkeypatch.setattr(processes, "gather", lambda own: [[host, 1, 128 * 2**30] for host in hosts])
    host_checks.warn_if_a_save_may_not_fit(plan)
    assert ("a save needs about 225.9 GiB of host memory on a" in log_text()) == is_warned


@pytest.mark.parametrize(("saves", "is_refused"), [(True, True), (False, False)])
def test_offloaded_moments_are_refused_by_what_would_be_pinned(monkeypatch, saves, is_refused):
    """They take 50 GiB, and a save's copy of the whole state 75 more."""
    monkeypatch.setattr(host_memory, "total_bytes", lambda: 96 * 2**30)
    plan = support.plan_on(loading.load("7b", ["--config.optimizer.offload=True"]), 1, Target.parse("h100-1").chip)
    assert ("needs about 128.0 GiB" in host_checks.shortage(plan, saves=saves)) == is_refused
    assert bool(host_checks.shortage(plan, saves=saves)) == is_refused
