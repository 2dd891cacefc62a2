"""The result of `plan`, for people."""

from collections.abc import Iterator
from typing import Any

from jaxllama.common.console import size
from jaxllama.parallel.settings import AXES

_GIB = 2**30
_TIME_PARTS = {"bubble": "pipeline bubble", "passes": "between passes"} | {axis: f"{axis} traffic" for axis in AXES}


def _budget_and_data(plan: dict[str, Any]) -> Iterator[str]:
    stages = plan["stages"] if len(plan["stages"]) > 1 else []
    if plan["steps"] is None:
        yield "budget: not known, since train.epochs needs the size of the data"
    else:
        yield f"budget: {plan['steps']:,} steps, {plan['tokens']:,} tokens"
    for source in plan["sources"]:
        trained = f", {source['trained_tokens']:,} tokens trained on" * bool(stages)
        yield f"train: {source['source']}: {source['tokens']:,} tokens, {source['epochs']:.3g} epochs{trained}"
    for index, stage in enumerate(stages):
        length = "" if stage["steps"] is None else f": {stage['steps']:,} steps, {stage['tokens']:,} tokens"
        yield f"stage after step {stage['after_step']:,}{length}"
        yield from (f"  {x['shares'][index]:6.1%} {x['source']}" for x in plan["sources"] if x["shares"][index])
    if plan["sources_problem"]:
        yield f"epochs: not known: {plan['sources_problem']}"


def as_text(plan: dict[str, Any], assumptions: str) -> str:
    def gib(key: str) -> str:
        return "an unknown amount" if plan[key] is None else size(plan[key] * _GIB)

    lines = list(_budget_and_data(plan))
    if plan["hours"]:
        lines.append(f"time: {plan['hours']:,.1f} hours, assuming {assumptions}")
        hours = {_TIME_PARTS.get(name, name): hours for name, hours in plan["hours_by_part"].items() if hours}
        lines += [f"  {name:<17}{count:10,.1f} hours" for name, count in hours.items()]
    else:
        lines.append("time: not known " + ("without the budget" if plan["steps"] is None else "for this device"))
    tokens = "for the tokens" if plan["sources"] else "for the budget's tokens, or more if the sources hold more"
    offloaded = f"; {gib('host_gib_per_device')} of it holds what is offloaded" * bool(plan["host_gib_per_device"])
    lines += [
        f"disk: {gib('checkpoints_disk_gib')} for the checkpoints, at {gib('checkpoint_gib')} each; "
        f"{gib('tokens_disk_gib')} {tokens}",
        f"host memory: {gib('save_host_gib_per_device')} for each of a host's devices, during a save{offloaded}",
        "memory per device, estimated:",
    ]
    parts = plan["gib_by_part"] | {"total": sum(plan["gib_by_part"].values())}
    return "\n".join(lines + [f"  {name.replace('_', ' '):<17}{count:10.2f} GiB" for name, count in parts.items()])
