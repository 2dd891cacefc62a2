"""The fused 8-bit update gives the numbers of the optax chain."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxllama.optim import groups
from jaxllama.optim.adam8bit import dequantize, quantize
from jaxllama.optim.fused_adam8bit import FusedGroup, Held, Numbers
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.training.schedule import Position, Step
from jaxllama.training.step import Controls, apply_gradients
from tests.training.small_engines import B, T, assert_close, batch_for, engine_on

# One layer of `output` fills the kernel. Of `down`, only the whole stack does.
SMALL = {
    "model__vocab_size": 40,
    "model__hidden_size": 256,
    "model__head_size": 8,
    "model__mlp_size": 20,
    "optimizer__name": "adamw8bit",
}
LARGE = {"model__hidden_size": 768, "model__num_layers": 8, "model__mlp_size": 1001, "optimizer__name": "adamw8bit"}


def is_fused(engine):
    return any(isinstance(group, FusedGroup) for group in engine.parts.optimizer.groups)


def twins(chip, devices=1, **changes):
    recipe = {**(LARGE if jax.default_backend() == "gpu" else SMALL), "optimizer__eps": 1e-4, **changes}
    fused, plain = (engine_on(chip, devices, model__fused_kernels=on, **recipe) for on in (True, False))
    assert is_fused(fused) and not is_fused(plain)
    return fused, plain


def moments(state):
    sides = ((state.mu, True), (state.nu, False))
    decoded = jax.jit(dequantize, static_argnums=1)
    return state.count, [np.float64(decoded(stored, signed)) for side, signed in sides for stored in side.values()]


def assert_is_cast_of(cast, weights):
    cast, weights = jax.device_get((cast, weights))
    assert cast and all((half == weights[name].astype(half.dtype)).all() for name, half in cast.items())


def check_updates(fused, plain, rng):
    """Each starts from the plain twin's state, so that one code rounded the other way does not grow."""
    updates = [engine.jit(functools.partial(apply_gradients, engine.parts)) for engine in (fused, plain)]
    state = plain.ready(plain.initial_state())
    for size, finite in ((1e-5, True), (1.0, True), (np.nan, False)):  # unclipped, clipped, skipped
        drawn = {
            name: rng.normal(size=w.shape) * 10 ** rng.uniform(-3, 0, w.shape) for name, w in state.weights.items()
        }
        given = {name: np.float32((size * g).astype(jnp.bfloat16)) for name, g in drawn.items()}
        controls = groups.UpdateControls(jax.jit(optax.tree.norm)(given), 0.1, finite)
        found, expected = (update(state, given, controls) for update in updates)
        if not finite:
            jax.tree.map(np.testing.assert_array_equal, found, (state.weights, state.optimizer, state.cast))
            continue
        assert_close(*(jax.tree.map(np.subtract, weights, state.weights) for weights, *_ in (found, expected)), 1e-4)
        assert_close(moments(found[1]["adam8bit"]), moments(expected[1]["adam8bit"]), 1e-3)
        assert_is_cast_of(found[2], found[0])
        state = state._replace(weights=expected[0], optimizer=expected[1], cast=expected[2])


def test_the_update(hopper, fresh):
    check_updates(*twins(hopper), fresh)


def test_the_update_on_a_mesh_in_float16(imitated, fresh):
    changes = {"mesh__tensor": 2, "model__hidden_size": 512, "optimizer__clip_norm": 0, "train__dtype": "float16"}
    check_updates(*twins(imitated, 4, **changes), fresh)


def test_the_kernel_takes_each_groups_own_rate_and_decay(imitated, fresh, monkeypatch):
    monkeypatch.setitem(groups.BY_ROLE, "head", groups.Treatment(decays=False, rate=0.25))
    check_updates(*twins(imitated, optimizer__weight_decay=1), fresh)


@pytest.mark.parametrize("name", ["freeze", "decay"], ids=["added", "replaced"])
def test_a_link_that_the_kernel_does_not_know_takes_effect(imitated, monkeypatch, name):
    links_of = groups.links_of
    monkeypatch.setattr(groups, "links_of", lambda rule: links_of(rule) | {name: lambda *_: optax.set_to_zero()})
    engine = engine_on(imitated, **SMALL)
    assert "plain adamw8bit (it implements only the links clip, adam8bit, decay)" in engine.plan.describe()
    state = engine.ready(engine.initial_state())
    update = engine.jit(functools.partial(apply_gradients, engine.parts))
    weights, *_ = update(state, state.weights, groups.UpdateControls(1.0, 0.1, True))
    jax.tree.map(np.testing.assert_array_equal, weights, state.weights)


def test_momentum_whose_second_moment_rounded_to_zero_is_dropped(hopper):
    from jaxllama.kernels.hopper.adam8bit import update

    mu = np.ones((8, 256), np.float32)
    nu = np.float32(np.where(np.arange(256) % 3, mu, 1e-12))
    held = Held(0 * mu, quantize(mu, signed=True), quantize(nu, signed=False))
    held = update(OptimizerSettings(), Numbers(*jnp.ones(5)), 0, jnp.zeros(mu.shape, "bfloat16"), held)
    np.testing.assert_allclose(held.weight, np.where(nu == 1, -0.9 / 0.95**0.5, 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("devices", "microbatch", "output"), [(1, 0, [(16, 256)] * 2), (1, 1, [(16, 256)] * 2), (2, 1, [(2, 16, 256)])]
)
def test_the_kernel_takes_gradients_as_they_lie(imitated, monkeypatch, devices, microbatch, output):
    from jaxllama.kernels.hopper import adam8bit

    monkeypatch.setattr(adam8bit, "update", update := mock.Mock(wraps=adam8bit.update))
    rows = {"mesh__data": devices, "train__batch_size": B * devices, "train__microbatch_size": microbatch}
    engine = engine_on(imitated, devices, model__attention="reference", **rows, **SMALL)
    engine.jitted_step.trace(engine.abstract_input, batch_for(engine), Controls(0.0, 0, 0))
    assert [call.args[3].shape for call in update.call_args_list] == [*output, (2, 20, 256), (40, 256), (40, 256)]


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"optimizer__offload": True}], ids=str)
def test_whole_steps_on_a_gpu(changes):
    """Here the kernel overwrites the cast weights that the same step has computed with."""
    losses = []
    for engine in twins(None, model__num_layers=2, **changes):
        state = engine.initial_state()
        for number in (1, 2, 3):
            state, stats = engine.step(state, batch_for(engine), Step(B, T, T, 1e-4, Position(number)))
            losses.append(float(stats.loss))
        assert_is_cast_of(state.cast, state.weights)
    assert losses[:3] == pytest.approx(losses[3:], rel=0.01) and losses[2] < 0.9 * losses[0]
