import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllama.common.errors import UserError
from jaxllama.kernels import attention


def plain_attention(q, k, v, segments):
    """Written out from the definition, in float32."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthe,bshe->bhts", q, k, precision="highest") / np.sqrt(q.shape[-1])
    visible = jnp.tri(q.shape[1], dtype=bool)[None]
    if segments is not None:
        visible = visible & (segments[:, :, None] == segments[:, None, :])
    return jnp.einsum(
        "bhts,bshe->bthe", jax.nn.softmax(jnp.where(visible[:, None], scores, -1e30)), v, precision="highest"
    )


def relative_errors(kernel, dtype, length, documents):
    rng = np.random.default_rng(length)
    q, k, v, weight = (jnp.asarray(rng.normal(size=(2, length, heads, 64)), dtype) for heads in (6, 2, 2, 6))
    segments = jnp.asarray(np.cumsum(rng.random((2, length)) < 0.1, axis=1), jnp.int32) if documents else None

    def outputs(function):
        value, backward = jax.vjp(lambda *qkv: function(*qkv, segments).astype(jnp.float32), q, k, v)
        return [value, *backward(weight.astype(jnp.float32))]

    found = jax.jit(lambda: outputs(lambda *arguments: attention.attend(kernel, *arguments)))()
    pairs = zip(*(map(np.float32, side) for side in (found, jax.jit(lambda: outputs(plain_attention))())), strict=True)
    return [np.linalg.norm(ours - expected) / np.linalg.norm(expected) for ours, expected in pairs]


@pytest.mark.parametrize("documents", [False, True])
def test_reference_matches_the_definition(documents):
    assert max(relative_errors("reference", jnp.float32, 37, documents)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "documents"), [(1024, False), (202, False), (202, True)])
def test_cudnn_matches_the_definition(length, documents):
    assert max(relative_errors("cudnn", jnp.bfloat16, length, documents)) < 1e-2


def test_a_kernel_that_cannot_run_is_refused_and_auto_says_why_it_was_passed_over():
    work = attention.Workload(jax.devices("cpu")[0], "bfloat16", 64, 128)
    with pytest.raises(UserError, match=r"model\.attention=cudnn cannot run here: it needs an NVIDIA GPU"):
        attention.choose("cudnn", work)
    assert attention.choose("auto", work) == ("reference", "reference (not cudnn: it needs an NVIDIA GPU)")
