"""The real GPU compiler on meshes of H100s, with no card: the oldest and the newest JAX that use the fused kernels."""

import gc
import json
import platform
import shutil
from pathlib import Path

import pytest

from jaxllama.kernels import availability
from tests import support
from tests.scenarios.environments import install, new_environment, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.system() != "Linux", reason="JAX's GPU compiler is built for Linux only"),
]
RELEASES = {
    "oldest": "=={}.{}.{}".format(*availability.OLDEST_JAX),
    "newest": "<{}.{}.{}".format(*availability.FIRST_UNCHECKED_JAX),
}
TWO_LAYERS = "model.num_layers=2 train.microbatch_size=4"
CASES = {
    "zero1": f"7b h100-8 {TWO_LAYERS} mesh.zero_stage=1",
    "zero2": f"7b h100-8 {TWO_LAYERS} mesh.zero_stage=2",
    "nodes": "65b h100-256 model.num_layers=8 mesh.fsdp=256 mesh.zero_stage=3 model.remat=full train.microbatch_size=2",
    "experts": "moe_1b_7b h100-8 model.num_layers=1 train.microbatch_size=4 mesh.zero_stage=2",
    "alone": "7b h100-1 model.num_layers=6 model.remat=full train.microbatch_size=32 train.batch_size=64",
    "fp8": "125m h100-1 model.num_layers=1 train.fp8=True train.microbatch_size=4",
    "pipeline": f"7b h100-16 {TWO_LAYERS} mesh.pipeline=2 mesh.data=2 mesh.tensor=2 mesh.zero_stage=1",
    "offloaded": f"7b h100-1 {TWO_LAYERS} mesh.zero_stage=3 model.remat=full train.offload_parameters=True",
}

# The cases read what XLA has settled before it makes machine code. `plan --compile`, below, optimizes that too.
UNOPTIMIZED = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_gpu_disable_gpuasm_optimizations=true",
)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    yield new_environment(folder := tmp_path_factory.mktemp("cuda") / "env", "3.12")
    shutil.rmtree(folder)  # five gigabytes


@pytest.fixture(scope="module", params=RELEASES)
def python(request, environment):
    install(environment, "--upgrade-package=jax", f"jax[cuda13]{RELEASES[request.param]}", support.ROOT)
    return environment


@pytest.fixture(scope="module")
def compiled(python):
    """All in one process, since starting JAX and the compiler takes almost as long as a case."""
    *cases, offloaded = [case.split() for case in CASES.values()]
    program = f"import gc, gpu_compile, json; gc.set_threshold{gc.get_threshold()}\n"
    program += f"found = [gpu_compile.measure(*case) for case in {cases}]\n"
    program += Path(__file__).with_name("host_memory_kind.py").read_text()
    program += f"print(json.dumps([*found, gpu_compile.measure(*{offloaded})]))"
    done = run(python, "-c", program, cwd=support.ROOT / "benchmarks", XLA_FLAGS=" ".join(UNOPTIMIZED))
    return dict(zip(CASES, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_compiler_needs_less_than_the_estimates_ceiling(compiled, case):
    assert compiled[case]["compiler_gib"] < compiled[case]["ceiling_gib"]


def test_plan_compiles_for_three_nodes_on_which_the_preset_gathers_once(python):
    flags = ["--config=7b", "--config.data.train=", "--config.model.num_layers=2", "--target=h100-24"]
    done = run(python, "-m", "jaxllama.plan", *flags, "--compile", "--json")
    result = json.loads(done.stdout)
    assert result["compiled"] and result["fits"] and result["mesh"]["data"] == 3 and result["zero_stage"] < 3
    assert result["gib_per_device"] == pytest.approx(sum(result["gib_by_part"].values()), rel=0.1)
    assert "fused rms_norm + swiglu" in done.stderr


@pytest.mark.parametrize(
    ("case", "in_passes"), [("zero1", set()), ("zero2", {"reduce-scatter"}), ("experts", {"reduce-scatter"})]
)
def test_what_a_pass_sends(compiled, case, in_passes):
    found = compiled[case]
    assert {kind for kind, sent in found["sent_in_passes"].items() if sent > 0.001 * found["sent"]} == in_passes
    assert found["sent"] == pytest.approx(found["sent_by_estimate"], rel=0.01)


def test_on_many_nodes_gradients_are_scattered_layer_by_layer_beside_compute(compiled):
    """Merged, or put off by the scheduler, they would stay whole and take twice the estimate."""
    found = compiled["nodes"]
    assert found["overlapped"] > 0.8
    assert found["sent"] == pytest.approx(found["sent_by_estimate"], rel=0.1)  # remat may gather some weights again


def test_a_pipeline_of_replicas_with_tensor_parallel_stages(compiled):
    found = compiled["pipeline"]
    assert found["sent"] == pytest.approx(found["sent_by_estimate"], rel=0.3)


def test_every_matmul_of_a_block_is_in_fp8_and_those_for_weights_add_to_their_sums(compiled):
    """XLA goes by patterns, and where it misses one it computes the same numbers at half the speed."""
    assert (compiled["fp8"]["fp8_matmuls"], compiled["fp8"]["fp8_sums"]) == (3 * 7, 7)


def test_offloaded_layers_travel_by_plain_copies(compiled):
    """A kernel that fetched them would hold up all the others."""
    found = compiled["offloaded"]["transfers_are_copies"]
    assert len(found) > 2 * 2 * 7 and all(found)
