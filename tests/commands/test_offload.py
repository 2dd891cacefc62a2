import jax
import pytest

from jaxllama.startup import resolve
from jaxllama.training.engine import Engine
from tests import support


def test_only_the_moments_live_on_the_host(small):
    config = resolve.with_vocab_size(small(optimizer__offload=True), 256)
    state = Engine(support.plan_on(config)).initial_state()
    adam = state.optimizer["adam"]
    assert {array.sharding.memory_kind for array in jax.tree.leaves((adam.mu, adam.nu))} == {"pinned_host"}
    assert {array.sharding.memory_kind for array in state.weights.values()} == {"device"}


def test_offloading_may_start_and_end_at_any_checkpoint(small, unbroken):
    for moments, weights in ((True, False), (True, True), (False, False), (True, True)):
        changes = {"optimizer__offload": moments, "train__offload_parameters": weights}
        run_dir = support.train(small(stop__every_steps=2, checkpoint__every_steps=1, **changes))
    assert support.column(run_dir) == pytest.approx(support.column(unbroken), rel=1e-5)
    assert not support.StepFolders(run_dir).damaged()
    found, expected = (support.saved_arrays(folder, 8) for folder in (run_dir, unbroken))
    for name, array in expected.items():
        assert found[name] == pytest.approx(array, rel=1e-3, abs=1e-5), name
