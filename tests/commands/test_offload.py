import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllama
from jaxllama.commands.plan import plan
from jaxllama.commands.train import train
from jaxllama.common.errors import UserError
from jaxllama.config import loading
from jaxllama.parallel import pinned_memory
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.offload import is_on_host
from jaxllama.parallel.targets import Target
from jaxllama.startup import fitting, resolve
from jaxllama.training import host_checks
from jaxllama.training.engine import Engine
from jaxllama.training.planning import footprint
from tests import support

BOTH, ONE = {"train__offload_parameters": True, "optimizer__offload": True}, jax.devices()[:1]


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


class Looks(jaxllama.Callback):
    def is_due(self, view):
        return view.is_stopping

    def run(self, view):
        assert not any(map(is_on_host, jax.tree.leaves(view.weights)))
        self.weights = jax.device_get(view.weights)
        view.log("norm", jnp.linalg.norm(view.weights["blocks.mlp.up.kernel"]))


def test_evaluations_samples_and_callbacks_see_offloaded_weights_as_they_would_any(small, unbroken):
    runs, callbacks = [], [Looks(), Looks()]
    for is_on, callback in zip((True, False), callbacks, strict=True):
        changes = {"train__offload_parameters": is_on, "eval__prompts": ("the",), "train__steps": 1}
        train(config := small(str(is_on), init_from=str(unbroken), **changes), callbacks=[callback], devices=ONE)
        runs.append([support.lines(config.run_dir, kind) for kind in ("eval", "sample", "custom")])
    assert all(runs[1])
    for found, expected in zip(*map(jax.tree.leaves, runs), strict=True):
        assert found == (expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-5))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *(one.weights for one in callbacks))


def test_a_save_of_offloaded_weights_copies_none_and_ends_before_the_next_step(small, monkeypatch):
    class Checks(Looks):
        def run(self, view):
            view.log("saved", support.StepFolders(config.run_dir).steps() == [view.step])

    monkeypatch.setattr("jaxllama.parallel.offload.snapshot", None)
    train(config := small(stop__every_steps=1, **BOTH), callbacks=[Checks()], devices=ONE)
    assert [line["value"] for line in support.lines(config.run_dir, "custom")] == [1]


def test_a_host_that_is_too_small_is_refused_before_anything_is_read(small, job_memory):
    job_memory(2**30)
    config = small(data__train="nowhere.txt", **BOTH)
    with pytest.raises(UserError, match=r"offload_parameters, this run needs about 4\.0 GiB of host memory on .* 1\.0"):
        support.train(config)
    assert not Path(config.run_dir).exists()
    assert not plan(small(**BOTH))["fits"] and plan(small())["fits"]


@pytest.mark.parametrize(
    ("changes", "hosted", "in_all"),
    [
        ({"optimizer__name": "adamw8bit", "optimizer__state_dtype": "bfloat16"}, 48.3, 85.1),
        ({"optimizer__name": "adamw8bit"}, 71.9, 138.2),
        ({}, 144.2, 202.2),
    ],
)
def test_plan_counts_what_13b_needs_of_its_host(changes, hosted, in_all):
    """Moments are 8 bytes for each of 13.02e9 parameters, or 2.03; the blocks' 12.69e9 weights are 4 or 2.

    The first took 84.6 GiB when it was saved.
    """
    config = loading.load("13b", [f"--config.{key}={x}" for key, x in support.dotted(BOTH | changes).items()])
    step = fitting.choose(config, Hardware.named(Target.parse("h100-1")))
    assert step.placement.state_bytes["host"] / 2**30 == pytest.approx(hosted, abs=0.1)
    assert host_checks.bytes_during_a_save(step) / 2**30 == pytest.approx(in_all, abs=0.1)
    assert footprint.ceiling(step) < step.hardware.memory


def test_pinned_regions_hold_their_arrays_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = rng.integers(1, 2 ** rng.integers(20, 35), rng.integers(1, 40))
        free = pinned_memory.regions(int(sizes.sum()), int(sizes.max()))
        assert sum(free) < 2 * (sizes.sum() + 2**28) + 1
        for size in sizes:  # as XLA does, into the smallest gap that is large enough
            free[free.index(min(gap for gap in free if gap >= size))] -= size
