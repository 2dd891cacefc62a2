"""From a config to an engine whose step fits its devices: choose by the estimate, then ask the compiler."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxllama.common.batch import Batch
from jaxllama.common.console import log, log_lines, size
from jaxllama.common.errors import UserError, require
from jaxllama.config.schema import Config
from jaxllama.data.objectives import Causal, DocumentMarks, Prefix
from jaxllama.data.settings import DataSettings
from jaxllama.kernels import availability
from jaxllama.kernels.masks import Mask
from jaxllama.model.settings import Remat
from jaxllama.parallel import compile_only, pinned_memory, processes
from jaxllama.parallel.hardware import Hardware
from jaxllama.parallel.targets import Target
from jaxllama.startup.resolve import stated_vocab_size, with_vocab_size
from jaxllama.training import host_checks, memory_checks
from jaxllama.training.engine import Engine
from jaxllama.training.planning import footprint, plan_search
from jaxllama.training.planning.step_plan import Offloaded, StepPlan, StepSpec

_FULL = 0.97  # of the memory; batches, evaluation and saving need a little beside the step


def choose(config: Config, hardware: Hardware) -> StepPlan:
    row = blank_row(config)
    spec = StepSpec(
        config.model,
        config.optimizer,
        config.train,
        config.data.seq_len,
        config.lora,
        mask=Mask(row.segments, row.in_prefix).features,
        seed=config.seed,
        weight_stats=config.log.weight_stats,
    )
    return plan_search.choose(spec, hardware, _choices(config))


def _choices(config: Config) -> plan_search.Choices:
    remat = Remat.parse(config.model.remat)
    offloaded = Offloaded(config.optimizer.offload, config.train.offload_parameters)
    return plan_search.Choices(config.mesh, remat, config.train.microbatch_size, offloaded)


def checked_plan(config: Config, hardware: Hardware, *, saves: bool = True) -> StepPlan:
    """Refuses a hopeless run without compiling. Until its tokenizer is loaded, the smallest vocabulary stands in."""
    plan = choose(with_vocab_size(config, stated_vocab_size(config) or 1), hardware)
    if (needed := footprint.state_floor(plan)) > hardware.memory:
        raise UserError(
            f"before any activations, the weights, optimizer moments and gradients of "
            f"{plan.spec.blueprint.parameter_count:,} parameters need {memory_checks.shortfall(plan, needed)}"
        )
    require(not (shortage := host_checks.shortage(plan, saves=saves)), shortage)
    return plan


def to_compile_for(config: Config, target: Target) -> tuple[Config, StepPlan]:
    """What `confirm` needs, for devices that are not here."""
    named = Hardware.named(target)
    plan = choose(config, dataclasses.replace(named, devices=compile_only.devices_of(target, named.memory)))
    require(  # or the figure would count what is offloaded as the device's
        plan.placement.state_bytes["host"] or not any(plan.placement.offloaded) or target.chip.platform != "gpu",
        f"JAX {jax.__version__} cannot compile optimizer.offload or train.offload_parameters without the card; run "
        "`plan --compile` on the GPUs with no --target, or leave out --compile for the estimate",
    )
    # From that release on, XLA describes the missing card to cuDNN in a form that cuDNN refuses.
    if plan.placement.execution.attention != "cudnn" or jax.__version_info__ < (0, 12):
        return config, plan
    require(
        not availability.obstacle(target.chip, config.train.dtype, wanted=config.model.fused_kernels),
        f"JAX {jax.__version__} cannot compile cuDNN's attention without the card; run `plan --compile` on the GPUs "
        "with no --target, or here with pip install 'jax[cuda13]==0.11.2'",
    )
    log.info(f"JAX {jax.__version__} needs a card for cuDNN, so `flash`, which keeps the same arrays, stands in")
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, attention="flash"))
    return config, choose(config, plan.hardware)


def announce(plan: StepPlan) -> None:
    log_lines(plan.describe())
    for waste in plan.wastes():
        log.warning(waste)


def confirm(config: Config, plan: StepPlan, before_each: Callable[[], None] = lambda: None) -> tuple[Engine, int]:
    """Compiles the step, and steps down while that needs too much. Returns the best engine and the bytes it needs."""
    row, tried = blank_row(config), []
    while True:
        before_each()
        engine = Engine(plan)
        # The largest figure, so that all hosts go the same way.
        needed = max(processes.gather(memory_checks.compiled_bytes(engine, functools.partial(engine.compile, row))))
        if needed <= _FULL * plan.hardware.memory:
            return engine, needed
        tried.append((engine, needed))
        smaller = plan_search.choose(plan.spec, plan.hardware, _choices(config), memory_checks.room_after(plan, needed))
        if plan_search.leanness(smaller) >= plan_search.leanness(plan):
            return min(tried, key=lambda pair: pair[1])
        log.info(f"the compiler needs {size(needed)} for that, which leaves too little room, so instead:")
        announce(plan := smaller)


def fitting_engine(
    config: Config, plan: StepPlan, before_each: Callable[[], None] = lambda: None, *, saves: bool = False
) -> Engine:
    """Meanwhile it pins the host's memory for what is offloaded, which takes about a second for each GB."""
    regions = host_checks.pinned_regions(plan, saves=saves)
    with ThreadPoolExecutor(1) as pool:
        pinning = pool.submit(pinned_memory.reserve, regions, plan.hardware.devices)
        engine, needed = confirm(config, plan, before_each)
        pinning.result()
    if needed > plan.hardware.memory:
        raise UserError(f"the step does not fit: the compiler needs {memory_checks.shortfall(engine.plan, needed)}")
    log.info(f"the compiled step needs {size(needed)} per device")
    return engine


def blank_row(config: Config) -> Batch:
    return objective_like(config.data, eos_id=0).row(np.zeros(config.data.seq_len + 1, np.int32))


def objective_like(settings: DataSettings, eos_id: int) -> Causal:
    """One whose rows have the same fields as the config's, and so compile to the same step."""
    documents = DocumentMarks(eos_id, None) if settings.has_segments else None
    return (Prefix if settings.has_prefix else Causal)(settings.seq_len, documents)
