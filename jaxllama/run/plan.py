"""What a run needs, and whether it fits, worked out without the hardware. Nothing is tokenized or trained."""

import queue
import re
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.common.console import log, size
from jaxllama.common.errors import RunError, UserError, require
from jaxllama.config.folders import with_folders
from jaxllama.config.schema import Config
from jaxllama.data import datasets
from jaxllama.data.catalog import Catalog, encoder_for
from jaxllama.data.listing import list_sources
from jaxllama.data.tokenizers import loading, training
from jaxllama.parallel import chips, runtime
from jaxllama.parallel.layout import Layout
from jaxllama.parallel.targets import Target
from jaxllama.run import assembly, compatibility, fitting, prepare
from jaxllama.run.adoption import adopt
from jaxllama.run.benchmark import objective_like
from jaxllama.training.engine import Engine
from jaxllama.training.footprint import SAFE_SHARE, Footprint, bytes_per_device
from jaxllama.training.saving import checkpoint_bytes
from jaxllama.training.schedule import Position

_GIB = 2**30
_DATA_SECONDS = 5  # a bucket or a hub that is slow or out of reach must not hold up the rest


def plan(
    config: Config, flags: Sequence[str] = (), *, target: Target | None = None, mfu: float = 0.4, compiled: bool = False
) -> dict[str, Any]:
    require(0 < mfu <= 1, f"--mfu={mfu:g} is out of range; use a share of the peak, such as 0.4")
    several_hosts = bool(target and target.device_count > 8)
    config = with_folders(adopt(config, flags), several_hosts)
    schedule = compatibility.schedule_of(config, Position())
    end = schedule.position(schedule.last_step)
    sources = _in_background(lambda: _sources(config, end.row))
    config = assembly.with_vocab_size(
        config, assembly.stated_vocab_size(config) or loading.load(config.data.tokenizer).vocab_size
    )
    engine = assembly.engine_on(_layout(config, target, compiled), config)
    layout, limit = engine.layout, engine.memory_limit
    parts = Footprint.of(engine).parts()
    estimate = sum(parts.values())
    needed = _compiled_bytes(config, engine) if compiled else estimate
    peak = chips.peak_flops(layout.device.device_kind)
    flops = end.tokens * engine.blueprint.flops_per_token(engine.seq_len)
    result = {
        "parameters": engine.blueprint.parameter_count,
        "steps": end.steps,
        "tokens": end.tokens,
        **sources(),
        "devices": layout.mesh.size,
        "mesh": dict(layout.mesh.shape),
        "gib_by_part": {name: count / _GIB for name, count in parts.items()},
        "gib_per_device": needed / _GIB,
        "compiled": compiled,
        "gib_limit": limit / _GIB,
        "host_gib_per_device": bytes_per_device(engine.abstract_state, on_host=True) / _GIB,
        "checkpoint_gib": checkpoint_bytes(engine.abstract_state) / _GIB,
        "mfu": mfu,
        "hours": peak and flops / (mfu * peak * layout.mesh.size) / 3600,
        "fits": needed <= limit,
        "suggestion": None,
    }
    if not result["fits"]:
        # Where the compiler has needed more than the estimate, it will for similar settings too.
        room = SAFE_SHARE * limit * min(1, estimate / needed)
        result["suggestion"] = fitting.find(config, engine, target.slices if target else 1, room)
    assembly.announce(engine)
    log.info(_as_text(result))
    return result


def _layout(config: Config, target: Target | None, compiled: bool) -> Layout:
    width = config.model.hidden_size
    if target:
        return Layout.for_target(config.mesh, width, target, to_compile=compiled)
    runtime.claim_gpu_memory()
    return Layout.create(config.mesh.for_width(width, jax.device_count()), jax.devices())


def _compiled_bytes(config: Config, engine: Engine) -> float:
    log.info(f"compiling the step for {engine.layout.mesh.size} x {engine.layout.device.device_kind}")
    row = objective_like(config.data, eos_id=0).row(np.zeros(engine.seq_len + 1, np.int32))
    try:
        usage = engine.compile(row).memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        return _bytes_refused(error, engine)
    if engine.layout.device.platform == "tpu":  # its count of temporaries is more than it needs at any one time
        return usage.peak_memory_in_bytes - usage.host_argument_size_in_bytes
    kept = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return kept + usage.temp_size_in_bytes + usage.generated_code_size_in_bytes


def _bytes_refused(error: Exception, engine: Engine) -> float:
    said = str(error).splitlines()[0]
    found = re.search(r"RESOURCE_EXHAUSTED.*?(Used |temporaries \()([\d.]+)G", str(error), re.DOTALL)
    if not found:
        raise RunError(
            f"the compiler refuses this step, as it would in `train`; try another mesh or model.attention: {said}"
        ) from error
    log.info(f"the compiler says: {said}")
    state = 0 if found[1] == "Used " else bytes_per_device(engine.abstract_input)
    return max(float(found[2]) * _GIB + state, engine.memory_limit + 1)  # its figure is rounded


def _sources(config: Config, last_row: int) -> list[dict[str, Any]]:
    require(config.data.train.strip(), "data.train is not set")
    listings = list_sources(config.data)
    require(not training.is_still_to_train(config.data, listings), "`jaxllama prepare` has not been run")
    catalog = Catalog(listings, encoder_for(config.data, prepare.tokenizer_of(config, listings)), config.data.cache_dir)
    require(not catalog.unprepared_bytes(), f"`jaxllama prepare` has not finished in {config.data.cache_dir}")
    catalog.prepare()  # at most joins the parts that other machines have finished
    mixture = datasets.build(config.data, catalog, config.seed).train
    taken = mixture.taken(last_row)
    return [
        {"source": part.span.label, "tokens": part.span.tokens, "epochs": taken[part.identity] / part.count}
        for part in mixture.parts
    ]


def _in_background(work: Any) -> Any:
    """Starts `work`, and returns a function that gives its result or says why there is none."""
    answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put({"sources": work(), "sources_problem": None})
        except (UserError, OSError) as error:
            answers.put({"sources": [], "sources_problem": str(error)})

    def answer() -> dict[str, Any]:
        try:
            return answers.get(timeout=_DATA_SECONDS)
        except queue.Empty:
            return {"sources": [], "sources_problem": "the data is slow to open; `jaxllama prepare` prints its size"}

    threading.Thread(target=run, daemon=True).start()
    return answer


def _as_text(plan: dict[str, Any]) -> str:
    def gib(key: str) -> str:
        return size(plan[key] * _GIB)

    lines = [f"budget: {plan['steps']:,} steps, {plan['tokens']:,} tokens"]
    lines += [f"train: {x['source']}: {x['tokens']:,} tokens, {x['epochs']:.3g} epochs" for x in plan["sources"]]
    if plan["sources_problem"]:
        lines.append(f"epochs: not known: {plan['sources_problem']}")
    hours = f"{plan['hours']:,.1f} hours at {plan['mfu']:.0%} MFU" if plan["hours"] else "not known for this device"
    lines += [f"time: {hours}", f"checkpoint: {gib('checkpoint_gib')}", "memory per device, estimated:"]
    parts = plan["gib_by_part"] | {"total": sum(plan["gib_by_part"].values())}
    lines += [f"  {name.replace('_', ' '):<14}{count:8.2f} GiB" for name, count in parts.items()]
    if plan["host_gib_per_device"]:
        lines.append(f"host memory per device: {gib('host_gib_per_device')}, and more during a save")
    need = f"{'the compiler needs' if plan['compiled'] else 'about'} {gib('gib_per_device')} of {gib('gib_limit')}"
    if plan["fits"]:
        is_close = not plan["compiled"] and plan["gib_per_device"] > SAFE_SHARE * plan["gib_limit"]
        lines.append(f"fits: {need}" + ", which is close; check with --compile or `jaxllama benchmark`" * is_close)
    elif plan["suggestion"]:
        flags = " ".join(f"--config.{key}={value}" for key, value in plan["suggestion"].items())
        lines.append(f"does not fit: {need}. By the estimate, this does:\n  {flags}")
    else:
        lines.append(
            f"does not fit: {need}, and no mesh, remat policy or microbatch helps enough; use more devices"
            + ", or a power of two of them, over which the state can be split" * (plan["devices"].bit_count() > 1)
        )
    return "\n".join(lines)
