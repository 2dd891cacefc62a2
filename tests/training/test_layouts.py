"""Every layout gives one device's numbers, and its compiled step has the traffic that it should."""

import functools
import math

import jax
import numpy as np
import pytest

from benchmarks.collectives import collectives
from jaxllama.common.errors import UserError
from jaxllama.config import schema
from jaxllama.data.batches.loader import Loader
from jaxllama.data.objectives import Causal, DocumentMarks, Packed, Prefix
from jaxllama.kernels.attention import attend
from jaxllama.kernels.cross_entropy import cross_entropy
from jaxllama.kernels.masks import Mask
from jaxllama.kernels.plain_attention import Pattern
from jaxllama.optim.groups import UpdateControls
from jaxllama.parallel import chips
from jaxllama.parallel.layout import constrain
from jaxllama.parallel.targets import Target
from jaxllama.training.engine import Engine
from jaxllama.training.planning import footprint, step_time
from jaxllama.training.schedule import Position, Step
from jaxllama.training.step import apply_gradients, loss_and_gradients
from tests import support

# No two sizes are alike, so that an array's shape says what it is.
L, D, F, T = 6, 40, 112, 16
BASE = {
    **{"model.num_layers": L, "model.hidden_size": D, "model.num_heads": 4, "model.num_kv_heads": 2},
    **{"model.mlp_size": F, "model.vocab_size": 102, "model.init_std": 0.1},
    **{"data.seq_len": T, "train.batch_size": 15, "train.dtype": "float32"},
}


def tokens(number, count=T + 1):
    return np.random.default_rng(number).integers(0, 9, count)


ROWS = {
    "causal": lambda number: Causal(T).row(tokens(number, 2 + number % T)),
    "prefix": lambda number: Prefix(T, DocumentMarks(0, None), reweight=True).row(tokens(number), (0, number)),
    "pairs": lambda number: Packed(T, True).row([(tokens(number + n, n), np.arange(n) > 1) for n in (4, 7)]),
    "chat": lambda number: Packed(T, False).row([(tokens(number + n, n), np.arange(n) % 4 > 1) for n in (9, 6)]),
}


@functools.cache
def engine_on(devices, like=None, memory=None, **changes):
    config = schema.from_flat(BASE | support.dotted(changes))
    return Engine(support.plan_on(config, devices, like, **({"memory": memory} if memory else {})))


@functools.cache
def numbers(devices, **changes):
    """Of two steps: the second shows the first one's update, and LoRA's first factor has no gradient before it.

    Each row's sums are among them, in the order of the rows.
    """
    engine, found = engine_on(devices, **changes), []
    loader = Loader(ROWS[changes.get("data__objective", "causal")], engine.layout.batch, engine.batch_shape)
    state = engine.initial_state()
    for number in (1, 2):
        state, stats = engine.step(state, loader.batch(15 * number, 15), Step(15, T, T, 1e-2, Position(number)))
        found += [float(stats.loss), float(stats.grad_norm), *np.asarray(stats.row_sums)[:, :15].flat]
    return found


def traffic(engine):
    return collectives(engine.compile(ROWS["causal"](0)).as_text())


def zero(stage):
    return {"mesh__zero_stage": stage, "train__microbatch_size": 2}


PIPELINE = {"mesh__pipeline": 2}
CONTEXT = {"mesh__context": 2, **zero(3)}
DATA = {"mesh__data": 4, "train__microbatch_size": 2}


@pytest.mark.parametrize(
    ("devices", "layout"),
    [(4, zero(1)), (4, zero(2)), (4, zero(3)), (4, DATA), (2, {"mesh__tensor": 2}), (2, PIPELINE), (4, CONTEXT)],
    ids=["zero1", "zero2", "zero3", "data", "tensor", "pipeline", "context"],
)
def test_each_kind_of_parallelism_matches_one_device(devices, layout):
    assert numbers(devices, **layout) == pytest.approx(numbers(1), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "layout", "recipe"),
    [
        (
            8,
            {**PIPELINE, "mesh__tensor": 2, **zero(1), "model__remat": "keep_matmuls"},
            {"data__objective": "pairs", "model__tie_embeddings": True},
        ),
        (
            8,
            {**PIPELINE, "mesh__data": 2, **zero(2), "optimizer__offload": True, "model__remat": "keep_qkv"},
            {"data__objective": "prefix", "model__position": "alibi", "model__attention_dropout": 0.2},
        ),
        (
            8,
            {**PIPELINE, "mesh__tensor": 2, "mesh__pipeline_microbatches": 3, "model__remat": "full"},
            {"data__objective": "chat", "lora__rank": 3, "lora__dropout": 0.2, "lora__targets": "q,o,down"},
        ),
        (6, {"mesh__pipeline": 3}, {"optimizer__name": "muon", "model__hidden_dropout": 0.2, "model__qk_norm": True}),
        (8, {"mesh__data": 2, "mesh__tensor": 2, **zero(1)}, {"lora__rank": 3}),
        (
            8,
            {"mesh__context": 2, "mesh__tensor": 2, **zero(1), "model__remat": "keep_qkv"},
            {"data__objective": "prefix", "model__position": "alibi", "model__attention_dropout": 0.2}
            | {"model__sliding_window": 3},
        ),
    ],
    ids=[
        "megatron-pairs-tied",
        "zero2-offload-prefix",
        "zero3-lora-chat",
        "three-stages-muon",
        "zero1-lora",
        "context-tensor-prefix-window",
    ],
)
def test_the_axes_compose_with_each_other_and_with_every_recipe(devices, layout, recipe):
    assert numbers(devices, **layout, **recipe) == pytest.approx(numbers(1, **recipe), rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        ({**zero(3), "model__remat": "keep_qkv 1"}, {}),
        ({**zero(1), "model__remat": "full"}, {"lora__rank": 3, "lora__dropout": 0.2}),
    ],
    ids=["zero3-some-layers", "zero1-lora"],
)
def test_layers_that_are_paced_for_gpus_match_one_device(layout, recipe):
    same = {"model__num_layers": 3, "model__attention": "blockwise", **recipe}
    paced = numbers(2, like=Target.parse("h100-2").chip, **layout, **same)
    assert paced == pytest.approx(numbers(1, **same), rel=1e-4)


@pytest.mark.parametrize(
    ("devices", "layout", "kind"),
    [(4, zero(1), "all-gather"), (4, zero(2), "all-gather"), (4, DATA, "all-reduce")],
    ids=["zero1", "zero2", "data"],
)
def test_the_estimate_of_what_is_sent_once_a_step_is_what_the_compiled_step_sends(devices, layout, kind):
    """A CPU has no scatter, so tests/scenarios/test_gpu_compile.py compares the rest."""
    engine = engine_on(devices, **layout)
    sent = sum(one.sent for one in traffic(engine) if one.kind == kind)
    once = sum(exchange.sent for exchange in step_time.exchanges(engine.plan) if not exchange.is_overlapped)
    assert sent == pytest.approx(once / (2 if layout == zero(1) else 1), rel=0.02)


def test_context_splits_the_state_and_what_is_kept_and_trades_what_the_estimate_says():
    engine = engine_on(4, **CONTEXT)
    for array in jax.tree.leaves((engine.abstract_state.weights, engine.abstract_state.optimizer)):
        assert array.size <= L * D or math.prod(array.sharding.shard_shape(array.shape)) * 4 == array.size
    text = engine.compile(ROWS["causal"](0)).as_text()
    assert f"[{L},2,{T // 2},{F}]" in text and f",{T},{F}]" not in text and f",{T},{D}]" not in text
    traded = sum(one.sent for one in collectives(text) if one.kind == "all-to-all")
    assert traded == sum(one.sent for one in step_time.exchanges(engine.plan) if one.axis == "context")


def test_a_chunk_of_the_loss_leaves_each_token_on_its_device():
    engine, random = engine_on(4, **CONTEXT), np.random.default_rng(0)
    hidden, head, targets = random.normal(size=(2, T, D)), random.normal(size=(9, D)), random.integers(0, 9, (2, T))

    def chunked(hidden):
        return cross_entropy(constrain(hidden, "batch", "length", "width"), head, targets, chunks=3)

    compiled = engine.jit(chunked, in_shardings=engine.layout.replicated).lower(hidden).compile()
    np.testing.assert_allclose(compiled(hidden), jax.jit(cross_entropy)(hidden, head, targets), atol=1e-4)
    assert not collectives(compiled.as_text())
    assert compiled.output_shardings[0].shard_shape((2, T)) == (1, T // 2)


def test_context_takes_any_length_a_window_and_key_heads_that_do_not_divide():
    engine, random = engine_on(4, **CONTEXT), np.random.default_rng(0)
    q, k, v = (np.float32(random.normal(size=(2, 5, heads, 4))) for heads in (6, 3, 3))
    mask = Mask(np.int32([[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]]), window=2)
    run = functools.partial(attend, "reference", pattern=Pattern(mask))
    split = engine.jit(run, out_shardings=engine.layout.replicated)
    np.testing.assert_allclose(split(q, k, v), jax.jit(run)(q, k, v), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh__context": 8}, r"4 heads cannot be split over mesh.context=8; use one of 1, 2, 4$"),
        ({"mesh__context": 4, "mesh__tensor": 2}, r"mesh.tensor=2 leaves 2 .* use one of 1, 2$"),
        ({"mesh__context": 4, "data__seq_len": 18}, r"seq_len=18 .* use one of 1, 2, or a data.seq_len of 16 or 20$"),
        ({"mesh__context": 4, "train__curriculum": "2 14 9 2"}, r"rows of 8, 14 tokens .* use one of 1, 2$"),
    ],
    ids=["heads", "heads-after-tensor", "length", "curriculum"],
)
def test_a_context_that_does_not_divide_is_refused_with_values_that_do(changes, message):
    with pytest.raises(UserError, match=message):
        engine_on(8, **changes)


def test_the_loss_is_chunked_when_memory_is_short_and_gives_the_same_numbers(monkeypatch):
    expected, layout = numbers(1), {"mesh__tensor": 2, "model__remat": "keep_matmuls"}
    monkeypatch.setattr(footprint, "_CHUNK_BYTES", 20000)
    assert "chunks" not in engine_on(4, **layout).plan.describe()
    assert "loss in 3 chunks" in engine_on(4, memory=1, **layout).plan.describe()
    assert numbers(4, memory=1, **layout) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("like", [None, Target.parse("h100-4").chip], ids=["scanned", "unrolled"])
def test_zero_3_gathers_one_layer_at_a_time(like):
    engine = engine_on(4, like, **zero(3)) if like else engine_on(4, **zero(3))
    gathered = [found for found in traffic(engine) if found.kind == "all-gather" and F in found.shape]
    assert {math.prod(found.shape) for found in gathered} == {D * F}


@pytest.mark.parametrize(("name", "matrices"), [("muon", math.ceil(3 * L / 8)), ("adamw8bit", 1)])
def test_no_optimizer_gathers_a_stack_of_layers(name, matrices):
    """Muon deals out the MLPs' three stacks together."""
    engine = engine_on(8, mesh__tensor=2, optimizer__name=name)
    state = engine.abstract_state
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (state.weights, state.optimizer, None))
    update = engine.jit(functools.partial(apply_gradients, engine.parts), out_shardings=shardings)
    found = collectives(update.lower(state, state.weights, UpdateControls(1.0, 0.1, True)).compile().as_text())
    assert max(math.prod(one.shape) for one in found) <= matrices * D * F


@pytest.mark.slow
def test_megatrons_layout_sums_over_its_replicas_once_a_step():
    """Loops hold only activations, which tensor-parallel blocks and stages exchange, and no weight or gradient."""
    found = traffic(engine_on(8, **PIPELINE, mesh__tensor=2, **zero(1)))
    of_weights = [one for one in found if F // 2 in one.shape and T not in one.shape]
    assert "all-gather" in {one.kind for one in of_weights} and not any(one.in_loop for one in of_weights)
    assert "collective-permute" in {one.kind for one in found if one.in_loop}


def test_the_chips_options_reach_the_compiler(monkeypatch):
    monkeypatch.setattr(chips, "compiler_options", lambda *given, **_: {"xla_no_such_option": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        engine_on(1).jit(jax.numpy.negative)(1.0)


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_1_and_2_gather_the_weights_once_and_only_2_reduces_each_microbatch(stage):
    found = traffic(engine_on(4, **zero(stage)))
    assert ("all-gather", (L, D, F), False) in [one[:3] for one in found]
    in_loops = {one.kind for one in found if one.in_loop}
    assert in_loops == set() if stage == 1 else in_loops and in_loops <= {"all-reduce", "reduce-scatter"}


def test_the_data_axis_is_used_once_a_step():
    found = traffic(engine_on(4, **DATA))
    assert {(one.kind, one.in_loop) for one in found} == {("all-reduce", False), ("all-gather", False)}
    assert [math.prod(one.shape) for one in found if one.kind == "all-gather"] == [2 * 16]  # the rows' sums


def test_tensor_parallel_blocks_gather_the_sequence_and_keep_only_a_part_of_it():
    engine = engine_on(2, mesh__tensor=2, model__remat="full")
    text = engine.compile(ROWS["causal"](0)).as_text()
    assert {found.shape for found in collectives(text) if found.kind == "all-gather" and found.in_loop} == {(15, T, D)}
    assert f"[{L},15,{T // 2},{D}]" in text
    assert f"[{L},15,{T},{D}]" not in text


def test_stages_hand_on_activations_and_keep_their_weights():
    engine = engine_on(2, **PIPELINE)
    found = traffic(engine)
    assert ("collective-permute", (1, 1, T, D), True) in [one[:3] for one in found]
    assert not [one for one in found if F in one.shape]
    for name, weight in engine.abstract_state.weights.items():
        assert math.prod(weight.sharding.shard_shape(weight.shape)) * (1 if "final" in name else 2) == weight.size


@pytest.mark.slow
def test_a_pipeline_sums_many_microbatches_as_exactly_as_accumulation():
    def gradient(engine):
        batch = Loader(lambda number: ROWS["causal"](14), engine.layout.batch, engine.batch_shape).batch(0, 400)
        of = engine.jit(functools.partial(loss_and_gradients, engine.parts))
        return np.asarray(of(engine.initial_state().weights, batch)[1]["blocks.mlp.up.kernel"])

    same = {"train__batch_size": 400, "train__dtype": "bfloat16", "model__num_layers": 2}
    found, expected = (
        gradient(engine_on(2, **same, **PIPELINE)),
        gradient(engine_on(1, **same, train__microbatch_size=1)),
    )
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_a_pipeline_that_cannot_split_the_layers_is_refused_with_sizes_that_can():
    with pytest.raises(UserError, match=r"6 layers .* mesh\.pipeline=4; use one of 1, 2$"):
        engine_on(8, mesh__pipeline=4)
