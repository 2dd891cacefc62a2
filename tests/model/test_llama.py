import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxllama.common.batch import Batch
from jaxllama.config import loading
from jaxllama.hf import config_json, names
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.model.settings import REMAT_POLICIES, ModelSettings, Remat
from jaxllama.parallel.layout import Layout
from jaxllama.parallel.settings import MeshSettings
from jaxllama.training.step import StepParts, loss_and_gradients

BASE = ModelSettings(
    num_layers=2, hidden_size=32, num_heads=4, num_kv_heads=2, mlp_size=48, vocab_size=101, init_std=0.2
)
TOKENS = np.random.default_rng(0).integers(0, 101, (3, 41), np.int32)
BATCH = Batch(TOKENS[None, :, :-1], TOKENS[None, :, 1:], np.ones((1, 3, 40), np.float32))


def random_weights(blueprint):
    """With norm gains other than 1, so that a misplaced one shows."""
    rng = np.random.default_rng(1)
    return {
        name: (rng.normal(size=spec.shape) * 0.2 + (spec.role == "norm")).astype(np.float32)
        for name, spec in blueprint.specs.items()
    }


def renamed(weights):
    parts = {
        name: [layer.T for layer in np.asarray(w)] if names.is_stacked(name) else [np.asarray(w)]
        for name, w in weights.items()
    }
    return dict(pair for name in weights for pair in zip(names.tensor_names(name, 2), parts[name], strict=True))


def gradients_of(blueprint, z_loss=0):
    return jax.jit(
        functools.partial(
            loss_and_gradients,
            StepParts(blueprint, Layout.create(MeshSettings(), jax.devices()[:1]), None, (), None, z_loss, False),
        )
    )(random_weights(blueprint), BATCH)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_embeddings": True, "rope_scaling": "llama3 8 1 4 64", "rope_theta": 500.0},
        {"num_kv_heads": 4, "head_size": 12, "rope_scaling": "linear 2", "norm_eps": 1e-2},
        {"activation": "geglu", "z_loss": 0.01},
    ],
    ids=["gqa-untied", "gqa-tied-llama3", "mha-wide-heads-linear", "geglu-z-loss"],
)
def test_logits_loss_and_gradients_match_transformers(changes):
    z_loss = changes.get("z_loss", 0)
    settings = dataclasses.replace(BASE, **{key: value for key, value in changes.items() if key != "z_loss"})
    blueprint = Blueprint(settings, Execution())
    weights = random_weights(blueprint)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config_json.to_hugging_face(settings, 64)))
    missing = theirs.load_state_dict({k: torch.tensor(v) for k, v in renamed(weights).items()}, strict=False)
    assert (missing.missing_keys, missing.unexpected_keys) == (["lm_head.weight"] * settings.tie_embeddings, [])
    expected = theirs(torch.tensor(TOKENS).long(), labels=torch.tensor(TOKENS).long())
    (expected.loss + z_loss * expected.logits[:, :-1].logsumexp(-1).square().mean()).backward()

    logits = jax.jit(lambda model: model(TOKENS) @ model.head_VD.T)(blueprint.assemble(weights))
    loss, gradients = gradients_of(blueprint, z_loss)

    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-4, rtol=0)
    assert float(loss) == pytest.approx(expected.loss.item(), rel=1e-6)
    ours = renamed(gradients)
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(ours.pop(name), parameter.grad, atol=1e-6, rtol=1e-4, err_msg=name)
    assert not ours


@pytest.mark.parametrize(
    ("remat", "unroll"),
    [("none", True), ("keep_matmuls", False), ("keep_qkv", True), ("full", False), ("full 1", False)],
)
def test_remat_and_unrolling_change_nothing(remat, unroll):
    expected = gradients_of(Blueprint(BASE, Execution()))
    found = gradients_of(Blueprint(BASE, Execution(unroll=unroll, remat=Remat.parse(remat))))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-4), found, expected)


def test_each_remat_policy_keeps_less_than_the_one_before():
    def kept_bytes(remat):
        blueprint = Blueprint(BASE, Execution(remat=Remat.parse(remat)))
        backward = jax.eval_shape(
            lambda w: jax.vjp(lambda w: blueprint.assemble(w)(TOKENS), w)[1], random_weights(blueprint)
        )
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(backward))

    sizes = [kept_bytes(remat) for remat in REMAT_POLICIES]
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[0] > kept_bytes("full 1") > sizes[-1] == kept_bytes("full 99")
    per_token = (BASE.num_heads + 2 * BASE.num_kv_heads) * BASE.head_size + BASE.hidden_size
    assert kept_bytes("keep_qkv") - kept_bytes("full") == 4 * BASE.num_layers * TOKENS.size * per_token


def test_bfloat16_computes_close_to_float32():
    (loss, gradients), (expected_loss, expected) = (
        gradients_of(Blueprint(BASE, Execution(d))) for d in ("bfloat16", "float32")
    )
    assert 0 < abs(loss - expected_loss) < 0.02
    for name, gradient in gradients.items():
        assert gradient.dtype == np.float32
        assert np.linalg.norm(gradient - expected[name]) < 0.1 * np.linalg.norm(expected[name]), name


def test_initial_weights_are_independent_normals_with_unit_gains():
    blueprint = Blueprint(BASE, Execution())
    weights = jax.jit(blueprint.initialize)(np.uint32(0))
    firsts = []
    for name, spec in blueprint.specs.items():
        if spec.role == "norm":
            assert (weights[name] == 1).all()
        else:
            assert float(weights[name].std()) == pytest.approx(0.2, rel=0.1)
            firsts += np.asarray(weights[name])[..., 0, 0].ravel().tolist()
    assert len(set(firsts)) == len(firsts)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("125m", 134_105_856),
        ("1b", 1_100_048_384),
        ("7b", 6_738_415_616),
        ("13b", 13_015_864_320),
        ("33b", 32_528_943_616),
        ("65b", 65_285_660_672),
        ("llama3_1b", 1_235_814_400),
        ("llama3_8b", 8_030_261_248),
        ("qwen3_600m", 596_049_920),
    ],
)
def test_presets_have_the_published_sizes(preset, parameters):
    assert Blueprint(loading.load(preset).model, Execution()).parameter_count == parameters


def test_flops_follow_the_palm_convention():
    without_embedding_and_norms = 6_738_415_616 - 32000 * 4096 - 65 * 4096
    expected = 6 * without_embedding_and_norms + 12 * 32 * 32 * 128 * 2048
    assert Blueprint(loading.load("7b").model, Execution()).flops_per_token(2048) == expected
