"""Each grouped matmul against a loop over the groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllama.kernels import grouped_matmul


def products(kernel, x, y, matrices, sizes):
    return (
        kernel.apply(x, matrices, sizes, False),
        kernel.apply(y, matrices, sizes, True),
        kernel.over_rows(x, y, sizes),
    )


def assert_right(kernel, rng, sizes, K, N, dtype, tolerance):
    def drawn(*shape):
        return rng.normal(size=shape).astype(dtype)

    run = jax.jit(functools.partial(products, kernel))
    M, E = sum(sizes[0]), len(sizes[0])
    for own in np.int32(sizes):
        inputs = drawn(M, K), drawn(M, N), drawn(E, K, N)
        x, y, matrices = map(np.float64, inputs)
        groups = list(zip(*(np.split(rows, own.cumsum()[:-1]) for rows in (x, y)), matrices, strict=True))
        expected = (
            np.concatenate([x @ matrix for x, _, matrix in groups]),
            np.concatenate([y @ matrix.T for _, y, matrix in groups]),
            np.stack([x.T @ y for x, y, _ in groups]),
        )
        for found, right in zip(run(*inputs, own), expected, strict=True):
            assert found.dtype == dtype
            np.testing.assert_allclose(np.float64(found), right, atol=tolerance * np.abs(right).max())


def uneven(rng, M, E, count):
    """All rows in the first group or the last, and then at random, with empty groups among them."""
    alone = [np.eye(E, dtype=int)[group] * M for group in (0, -1)]
    return [*alone, *(rng.multinomial(M, rng.dirichlet([0.3] * E)) for _ in range(count))]


@pytest.mark.parametrize(("M", "E"), [(3, 8), (37, 5)])
def test_the_plain_twin(M, E):
    rng = np.random.default_rng(0)
    assert_right(grouped_matmul.KERNELS["plain"](), rng, uneven(rng, M, E, 30), 4, 6, np.float32, 1e-6)


def test_the_plain_twin_does_under_twice_the_needed_work():
    M, E, K, N = 512, 64, 128, 256
    plain, shapes = grouped_matmul.KERNELS["plain"](), ((M, K), (E, K, N))
    arrays = (*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes), jax.ShapeDtypeStruct((E,), "int32"))
    flops = jax.jit(plain.apply, static_argnums=3).lower(*arrays, False).cost_analysis()["flops"]
    assert 1 < flops / (2 * M * K * N) < 2


def test_megablox_in_its_interpreter():
    rng = np.random.default_rng(0)
    assert_right(grouped_matmul.megablox(interpret=True), rng, uneven(rng, 300, 4, 2), 128, 384, jnp.bfloat16, 0.01)


def test_megablox_lowers_for_a_tpu():
    kernel, shapes = grouped_matmul.megablox(), ((4096, 2048), (4096, 1024), (64, 2048, 1024))
    arrays = (*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes), jax.ShapeDtypeStruct((64,), "int32"))
    lowered = jax.jit(functools.partial(products, kernel)).trace(*arrays).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 3


def test_hoppers_kernels(hopper, fresh, monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(type(jax.devices()[0]), "core_count", 2, raising=False)
    assert_right(grouped_matmul.KERNELS["hopper"](), fresh, [[70, 0, 130]], 128, 128, jnp.bfloat16, 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("M", "E", "K", "N"), [(8, 64, 256, 128), (300, 4, 128, 384), (16384, 64, 512, 256), (16384, 64, 2048, 1024)]
)
def test_hoppers_kernels_at_more_sizes(fresh, M, E, K, N):
    assert_right(grouped_matmul.KERNELS["hopper"](), fresh, uneven(fresh, M, E, 2), K, N, jnp.bfloat16, 0.01)
