"""Steps with the state on the host, against the same steps with all of it on the device."""

import functools

import jax
import numpy as np
import optax
import pytest

from jaxllama.config import loading
from jaxllama.optim import groups, pieces
from jaxllama.optim.optimizers import OPTIMIZERS, UpdateRule
from jaxllama.parallel.offload import is_on_host
from jaxllama.parallel.targets import Target
from jaxllama.training.planning import footprint
from jaxllama.training.schedule import Position, Step
from jaxllama.training.step import apply_gradients
from tests import support
from tests.training.small_engines import B, T, assert_close, batch_for, engine_on

OFFLOADED = {"train__offload_parameters": True, "optimizer__offload": True}
EXACT = {"train__dtype": "float32", "model__hidden_size": 32, "model__mlp_size": 64, "optimizer__eps": 1e-5}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that the MLP's matrices go by layer, and the others whole."""
    monkeypatch.setattr(pieces, "_SMALLEST_BYTES", 1)
    monkeypatch.setattr(pieces, "_PIECES", 12)


def learned(engine):
    """Three steps' figures, and how far they moved the weights."""
    state, figures = engine.initial_state(), []
    first = {name: np.array(weight, np.float32) for name, weight in state.on_device.items() if name in state.weights}
    for number in (1, 2, 3):
        state, stats = engine.step(state, batch_for(engine), Step(B, T, T, 1e-3, Position(number)))
        figures.append(np.hstack(jax.tree.leaves(jax.device_get((stats.loss, stats.grad_norm, stats.extras)))))
    assert jax.tree.map(is_on_host, state._replace(cast=None)) == jax.tree.map(is_on_host, engine.abstract_state)
    return figures, {name: np.float32(state.weights[name]) - first[name] for name in first}


@functools.cache
def plain(**changes):
    return learned(engine_on(None, **EXACT | changes))


@pytest.mark.parametrize(
    ("devices", "layout", "recipe"),
    [
        (1, {"model__remat": "full 1", "train__microbatch_size": 1}, {"log__weight_stats": True}),
        (4, {"mesh__tensor": 2, "model__remat": "keep_qkv"}, {"optimizer__name": "muon"}),
        (4, {"mesh__data": 2, "mesh__context": 2, "optimizer__offload": False}, {}),
        (4, {"mesh__pipeline": 2, "mesh__zero_stage": 1}, {}),
        (2, {"model__remat": "full"}, {"lora__rank": 2}),
    ],
    ids=str,
)
def test_offloading_learns_the_same_on_any_mesh(devices, layout, recipe):
    engine = engine_on(None, devices, **EXACT | OFFLOADED | layout | recipe)
    hosted = {name for name, weight in engine.abstract_state.all_weights.items() if is_on_host(weight)}
    assert hosted == {name for name in engine.blueprint.specs if name.endswith(".kernel")}
    assert_close(learned(engine), plain(**recipe), 1e-3)


@pytest.mark.parametrize("on_a_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        (1, {"model__remat": "full 1", "optimizer__name": "adamw8bit", "optimizer__state_dtype": "bfloat16"}),
        (1, {"train__fp8": True, "mesh__zero_stage": 2}),
        (2, {"model__remat": "keep_matmuls"}),
    ],
    ids=str,
)
def test_offloading_learns_the_same_with_unrolled_layers_and_fused_kernels(request, on_a_gpu, devices, changes):
    chip, devices = (None, 1) if on_a_gpu else (request.getfixturevalue("imitated"), devices)
    changes = changes | {"train__microbatch_size": 1, "optimizer__eps": 1e-4}
    found, expected = (learned(engine_on(chip, devices, **changes | more)) for more in (OFFLOADED, {}))
    assert_close(found[0], expected[0], 5e-3)
    assert_close(found[1], expected[1], 0.1)  # a weight that is not updated at all gives 0.7 or more


def normalized(settings, specs):
    return optax.stateless(lambda gradients, _: optax.tree.scale(1 / optax.tree.norm(gradients), gradients))


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "normalized"])
@pytest.mark.parametrize("applies", [True, False])
def test_an_update_in_pieces_is_the_whole_one(monkeypatch, name, applies):
    """`normalized` stands for a rule that looks beyond a matrix."""
    monkeypatch.setitem(OPTIMIZERS, "normalized", UpdateRule("normalized", f"{__name__}:normalized", list))
    settings = {"optimizer__name": name, "optimizer__state_dtype": "bfloat16", "model__num_layers": 3}
    settings["model__vocab_size"] = 1000  # so that the tables are cut too
    in_pieces, whole = (engine_on(None, **settings | more) for more in (OFFLOADED, {}))
    assert any(piece.part for piece in in_pieces.parts.optimizer.pieces) == (name != "normalized")
    results = []
    for engine in (in_pieces, whole):
        state, rng = engine.initial_state(), np.random.default_rng(0)
        gradients = {name: rng.standard_normal(weight.shape, np.float32) for name, weight in state.weights.items()}
        update = engine.jit(functools.partial(apply_gradients, engine.parts))
        results.append(jax.device_get(update(state, gradients, groups.UpdateControls(2.0, 0.1, applies, 7))))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_offloading_saves_memory_for_a_rule_that_takes_whole_arrays_too(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "lion", UpdateRule("lion", f"{__name__}:lion", list))
    flags = (["--config.optimizer.name=lion", f"--config.optimizer.offload={is_on}"] for is_on in (True, False))
    plans = [support.plan_on(loading.load("7b_one_gpu", own), 1, Target.parse("h100-1").chip) for own in flags]
    assert footprint.total(plans[0]) < footprint.total(plans[1]) - 20 * 2**30  # of the 25 GiB of its moment


def lion(settings, specs):
    return optax.scale_by_lion()
