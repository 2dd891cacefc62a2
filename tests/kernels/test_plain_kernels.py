import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

from jaxllama.kernels.cross_entropy import cross_entropy
from jaxllama.kernels.dropout import dropout
from jaxllama.kernels.fp8 import Product, fp8_matmul, prepare


def fp8(x, kernel):
    product = Product("width", "mlp", fused=False)
    return fp8_matmul(product, x, prepare(product, kernel))


def rounded(x, dtype):
    x = np.float64(x)
    scale = 2.0 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
    return np.float64((x / scale).astype(dtype)) * scale


@pytest.mark.parametrize("size", [1e-9, 1, 1e6])
def test_fp8_rounds_values_to_e4m3_and_gradients_to_e5m2_at_any_size(size):
    rng = np.random.default_rng(0)
    x, kernel, d_y = (jnp.bfloat16(size * rng.normal(size=shape)) for shape in ((2, 9, 32), (32, 20), (2, 9, 20)))
    y, pullback = jax.vjp(fp8, x, kernel)
    x8, kernel8, d_y8 = *(rounded(a, jnp.float8_e4m3fn) for a in (x, kernel)), rounded(d_y, jnp.float8_e5m2)
    expected = (x8 @ kernel8, d_y8 @ kernel8.T, np.einsum("bti,bto->io", x8, d_y8))
    for ours, theirs in zip((y, *pullback(d_y)), expected, strict=True):
        assert np.linalg.norm(np.float64(ours) - theirs) / np.linalg.norm(theirs) < 3e-3


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_fp8_keeps_zeros_and_hides_no_overflow(value):
    y = fp8(jnp.zeros((1, 2, 4), jnp.bfloat16).at[0, 0, 0].set(value), jnp.ones((4, 3), jnp.bfloat16))
    assert (y == 0).all() if value == 0 else jnp.isnan(y).all()


def loss_gradients(function, T=10, V=50):
    rng = np.random.default_rng(0)
    hidden, head, weights = (np.float32(rng.normal(size=shape)) for shape in ((2, T, 8), (V, 8), (2, 2, T)))
    targets = rng.integers(0, V, (2, T))
    total = jax.value_and_grad(lambda *inputs: jnp.sum(jnp.stack(function(*inputs, targets)) * weights), (0, 1))
    return jax.jit(total), hidden, head


@pytest.mark.parametrize("chunks", [1, 3, 10])
def test_the_chunked_loss_is_optaxs(chunks):
    def definition(hidden, head, targets):
        logits = hidden @ head.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets), jax.nn.logsumexp(logits, axis=-1)

    cases = map(loss_gradients, (functools.partial(cross_entropy, chunks=chunks), definition))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), *(f(*inputs) for f, *inputs in cases))


def test_the_heads_gradient_is_summed_over_chunks_in_float32():
    """In bfloat16, a sum of equal parts stops growing at about 256 of them."""
    rng = np.random.default_rng(0)
    token, head = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in ((1, 1, 8), (16, 8)))

    def gradient(count):
        hidden, targets = jnp.tile(token, (1, count, 1)), np.zeros((1, count), np.int32)
        return np.float32(jax.grad(lambda head: cross_entropy(hidden, head, targets, count)[0].mean())(head))

    np.testing.assert_allclose(gradient(1024), gradient(2), rtol=0.01)


def test_the_chunked_loss_never_holds_all_the_logits():
    f, *inputs = loss_gradients(functools.partial(cross_entropy, chunks=16), T=512, V=1000)
    assert f.lower(*inputs).compile().memory_analysis().temp_size_in_bytes < 0.3 * 2 * 512 * 1000 * 4


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_have_the_rate_and_no_pattern(rate):
    dropped = np.asarray(dropout(jnp.ones((2, 512, 1024)), rate, jax.random.split(jax.random.key(0))) == 0)
    unit = (dropped - rate) / np.sqrt(rate * (1 - rate))
    noise = 5 / np.sqrt(unit.size)
    assert abs(unit.mean()) < noise
    for axis, shift in [(0, 1), (1, 1), *((2, shift) for shift in (1, 2, 3, 8, 256))]:
        assert abs(np.mean(unit * np.roll(unit, shift, axis))) < 1.5 * noise
    for axis in (1, 2):
        assert unit.sum(axis).var() / unit.shape[axis] == pytest.approx(1, rel=0.2)
