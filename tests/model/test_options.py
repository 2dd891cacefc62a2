"""The model's departures from plain Llama."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxllama.config import loading
from jaxllama.data.objectives import Packed
from jaxllama.kernels.dropout import dropout
from jaxllama.model.activations import ACTIVATIONS
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.model.layers import LayerNorm
from jaxllama.model.positions import alibi_slopes
from jaxllama.model.settings import ModelSettings
from jaxllama.training.step import token_losses

BASE = ModelSettings(num_layers=2, hidden_size=24, num_heads=3, mlp_size=48, vocab_size=101, init_std=0.3)


def initialized(**changes):
    blueprint = Blueprint(dataclasses.replace(BASE, **changes), Execution())
    return blueprint, jax.jit(blueprint.initialize)(np.uint32(0))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("liglu", [-1, 1]),
        ("reglu", [0, 1]),
        ("geglu", [-0.15865525, 0.69146246]),
        ("swiglu", [-0.26894142, 0.62245933]),
    ],
)
def test_glu_variants_match_megatron(name, expected):
    np.testing.assert_allclose(
        ACTIVATIONS[name].apply(jax.nn, jnp.array([-1, 0.5])) * jnp.array([1, 2]), expected, rtol=1e-6
    )


def test_alibi_slopes_match_megatron_at_any_head_count():
    golden = {1: [8], 2: [4, 8], 3: [4, 8, 2], 6: [2, 4, 6, 8, 1, 3], 12: [*range(1, 9), 0.5, 1.5, 2.5, 3.5]}
    for heads, exponents in golden.items():
        assert -np.log2(alibi_slopes(heads)) == pytest.approx(exponents)
    assert [alibi_slopes(40).sum(), alibi_slopes(52).sum()] == pytest.approx([9.58724279, 10.8480229])


def test_the_embedding_norm_is_a_layer_norm():
    norm = LayerNorm(ModelSettings(hidden_size=3, num_heads=1, position="alibi"))
    np.testing.assert_allclose(norm(jnp.array([1.0, 2, 3])), [-1.224736, 0, 1.224736], atol=1e-6)


@pytest.mark.parametrize(
    ("init", "vocab", "std", "bound"),
    [("xavier_uniform", 5120, 0.0340207 / 3**0.5, 0.0340207), ("xavier_normal", 5120, (2 / 5184) ** 0.5, None)],
)
def test_stable_embeddings_are_initialized_as_in_the_originals(init, vocab, std, bound):
    _, weights = initialized(embedding_init=init, vocab_size=vocab, hidden_size=64, num_heads=2, num_kv_heads=2)
    assert float(weights["embedding"].std()) == pytest.approx(std, rel=0.01)
    largest = float(abs(weights["embedding"]).max())
    assert largest == pytest.approx(bound, rel=1e-3) if bound else largest > 4 * std
    assert float(weights["head"].std()) == pytest.approx(0.3, rel=0.01)


@pytest.mark.parametrize(("both", "parameters"), [(True, 6_757_928_960), (False, 7_039_569_920)])
def test_open_llama_has_the_published_size(both, parameters):
    flags = ["vocab_size=68762", f"embedding_norm={both}", f"tie_embeddings={both}"]
    settings = loading.load("open_llama_7b", [f"--config.model.{flag}" for flag in flags]).model
    assert Blueprint(settings, Execution()).parameter_count == parameters


def test_alibi_with_a_stable_tied_embedding_matches_a_torch_twin():
    blueprint, weights = initialized(position="alibi", embedding_norm=True, tie_embeddings=True, activation="geglu")
    weights = {name: w + 0.1 * np.random.default_rng(0).normal(size=w.shape).astype("f") for name, w in weights.items()}
    tokens, f = np.random.default_rng(0).integers(0, 101, (2, 9)), torch.nn.functional
    w = {name.removeprefix("blocks."): torch.tensor(np.asarray(value)) for name, value in weights.items()}
    # Megatron adds slope * key position, which gives the same softmax as slope * distance.
    bias = torch.tensor([2**-4, 2**-8, 2**-2])[:, None, None] * torch.arange(9) + torch.full((9, 9), -torch.inf).triu(1)
    x = f.layer_norm(w["embedding"][tokens], [24], w["embedding_norm.gain"], w["embedding_norm.bias"])
    for i in range(2):
        h = f.rms_norm(x, [24], w["attention_norm.gain"][i], 1e-5)
        qkv = [(h @ w[f"attention.{n}.kernel"][i]).view(2, 9, 3, 8).transpose(1, 2) for n in ("query", "key", "value")]
        x = x + f.scaled_dot_product_attention(*qkv, bias).transpose(1, 2).flatten(2) @ w["attention.output.kernel"][i]
        h = f.rms_norm(x, [24], w["mlp_norm.gain"][i], 1e-5)
        x = x + (f.gelu(h @ w["mlp.gate.kernel"][i]) * (h @ w["mlp.up.kernel"][i])) @ w["mlp.down.kernel"][i]
    expected = f.rms_norm(x, [24], w["final_norm.gain"], 1e-5) @ w["embedding"].T
    found = jax.jit(lambda model: model(tokens) @ model.head_VD.T)(blueprint.assemble(weights))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = np.asarray(dropout(jnp.ones((4, 5000)), 0.2, jax.random.split(jax.random.key(0), 4)))
    assert (set(dropped.flat), dropped.mean()) == ({0, 1.25}, pytest.approx(1, abs=0.02))
    assert (dropped[0] != dropped[1]).any()


@pytest.mark.parametrize("kind", ["hidden_dropout", "attention_dropout"])
def test_dropout_acts_only_with_keys_and_differs_by_row(kind):
    blueprint, weights = initialized(**{kind: 0.5})
    tokens, run = np.tile(np.arange(9), (2, 1)), jax.jit(lambda model, keys: model(tokens, dropout_keys_B=keys))
    plain = run(Blueprint(BASE, Execution()).assemble(weights), None)
    np.testing.assert_array_equal(run(blueprint.assemble(weights), None), plain)
    first, second = run(blueprint.assemble(weights), jax.random.split(jax.random.key(0)))
    assert min(abs(first - second).max(), abs(first - plain[0]).max()) > 0.1


@pytest.mark.parametrize("position", ["rope", "alibi"])
@pytest.mark.parametrize("inputs_see_each_other", [True, False], ids=["pairs", "chat"])
def test_a_packed_examples_loss_equals_its_loss_alone(position, inputs_see_each_other):
    blueprint, weights = initialized(position=position)
    rng, objective = np.random.default_rng(0), Packed(16, inputs_see_each_other)
    examples = [
        (rng.integers(0, 101, length), np.arange(length) >= inputs) for length, inputs in ((5, 3), (4, 1), (8, 4))
    ]
    rows = jax.tree.map(
        lambda *arrays: np.stack(arrays), objective.row(examples), *(objective.row([e]) for e in examples)
    )
    losses = np.asarray(jax.jit(lambda: token_losses(blueprint, weights, rows)[0])())
    packed, *alone = (row[scored > 0] for row, scored in zip(losses, rows.weights, strict=True))
    assert len(packed) == 2 + 3 + 4
    np.testing.assert_allclose(packed, np.concatenate(alone), rtol=1e-5)
