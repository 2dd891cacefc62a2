import jax
import pytest

from jaxllama.common import host_memory
from jaxllama.common.errors import UserError
from jaxllama.config import loading
from jaxllama.parallel.layout import Layout
from jaxllama.parallel.targets import Target
from jaxllama.run import assembly
from jaxllama.training import memory
from jaxllama.training.engine import Engine
from tests import support


@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_on_the_job_holds_for_its_steps(job_memory, version):
    job_memory(10**9, 10**9 - 1000, version)
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (10**9, 1000)


def test_a_state_beyond_the_jobs_limit_is_refused_on_a_cpu(job_memory, small):
    job_memory(2**17)
    with pytest.raises(UserError, match=r"need 0\.3 MiB per device .* has 0\.1 MiB"):
        support.train(small())


@pytest.mark.parametrize(("spare", "is_warned"), [(-1, True), (0, False)])
def test_a_run_is_warned_if_its_host_cannot_hold_a_save(
    job_memory, small, unbroken, monkeypatch, log_text, spare, is_warned
):
    monkeypatch.setattr(Engine, "memory_limit", 2**40)  # as on a GPU, whose memory is not the host's
    job_memory(2 * sum(array.nbytes for array in support.saved_arrays(unbroken, 8).values()) + spare)
    support.train(small(stop__every_steps=1))
    assert ("warning: a save needs about 0.8 MiB of host memory" in log_text()) == is_warned


@pytest.mark.parametrize(
    ("offload", "host_gib", "is_warned"), [(False, 108, True), (False, 125, False), (True, 125, True)]
)
def test_the_warning_for_a_gpu_follows_a_save_of_7b_that_took_109_gib(
    monkeypatch, log_text, offload, host_gib, is_warned
):
    monkeypatch.setattr(host_memory, "total_bytes", lambda: host_gib * 2**30)
    config = loading.load("7b_one_gpu", [f"--config.optimizer.offload={offload}"])
    layout = Layout.create(config.mesh, jax.devices()[:1], Target.parse("h100-1").chip)
    memory.check_save_fits(assembly.engine_on(layout, config))
    assert ("a save needs about" in log_text()) == is_warned
