import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllama.kernels.hashing import mix
from jaxllama.model.blueprint import WeightSpec
from jaxllama.optim.groups import Optimizer, UpdateControls, Updated
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.optim.stochastic_rounding import to_bfloat16

rounded_by_seed = jax.jit(jax.vmap(to_bfloat16, in_axes=(None, 0)))
SEEDS = mix(np.arange(4000, dtype=np.uint32))


def test_each_value_goes_to_a_neighbour_and_is_right_on_average():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(8, 16)) * 10 ** rng.uniform(-20, 20, (8, 16)))
    found, gap = np.float64(rounded_by_seed(x, SEEDS)), 2.0 ** (np.floor(np.log2(np.abs(x))) - 7)
    assert (np.abs(found - x) < gap).all()
    assert (np.abs(found.mean(axis=0) - x) < 4 * 0.5 / len(SEEDS) ** 0.5 * gap).all()  # four standard errors


def test_what_bfloat16_holds_stays_as_it_is():
    x = np.float32([[0, -0.0, 1, -3.5, np.inf, -np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)]])
    np.testing.assert_array_equal(np.float32(rounded_by_seed(x, SEEDS)), np.broadcast_to(x, (len(SEEDS), *x.shape)))


def test_steps_too_small_for_bfloat16_add_up_as_in_float32():
    """Each moves a weight by an eightieth of the gap to its neighbour, and the second moment by a quarter or less."""
    specs = {"kernel": WeightSpec((128, 64), ("width", "mlp"), "projection")}
    optimizer = Optimizer.create(OptimizerSettings(beta2=0.999, clip_norm=0, weight_decay=0), specs)

    @jax.jit
    def trained(weights):
        def step(held, seed):
            gradients = {"kernel": jnp.full((128, 64), 0.3)}
            return optimizer.apply(held, gradients, UpdateControls(1.0, 1e-4, True, seed)), None

        return jax.lax.scan(step, Updated(weights, optimizer.init(weights), {}), SEEDS[:1500])[0]

    half, full = (trained({"kernel": jnp.full((128, 64), 1.5, dtype)}) for dtype in ("bfloat16", "float32"))
    assert {array.dtype.name for array in jax.tree.leaves(half) if array.ndim} == {"bfloat16"}
    for found in (half, full):
        assert 1.5 - np.float64(found.weights["kernel"]).mean() == pytest.approx(1500 * 1e-4, rel=0.01)
        assert np.float64(found.state["adam"].nu["kernel"]).mean() == pytest.approx(0.09 * (1 - 0.999**1500), rel=0.01)
