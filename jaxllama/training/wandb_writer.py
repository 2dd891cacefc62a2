"""Sends the lines of `metrics.jsonl` to Weights & Biases."""

import importlib.util
import tempfile
import uuid
from typing import Any

from jaxllama.common import paths
from jaxllama.common.console import log
from jaxllama.common.errors import UserError, require
from jaxllama.training.reporting import Line, tagged_numbers


def check_installed(project: str) -> None:
    require(
        not project or importlib.util.find_spec("wandb"),
        f"log.wandb_project={project} needs the wandb package; run `pip install wandb`",
    )


class WandB:
    def __init__(self, project: str, run_dir: str, config: dict[str, Any]) -> None:
        import wandb

        # The id stays with the run directory, so every launch continues one W&B run.
        if not paths.exists(id_path := f"{run_dir}/wandb.json"):
            paths.write_json(id_path, {"id": uuid.uuid4().hex[:16]})
        try:
            self._run = wandb.init(
                project=project,
                id=paths.read_json(id_path)["id"],
                resume="allow",
                name=run_dir.rpartition("/")[2],
                dir=tempfile.gettempdir() if paths.is_remote(run_dir) else run_dir,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"log.wandb_project={project}: {error}. Run `wandb login`, set WANDB_MODE=offline, or clear the key"
            ) from error
        self._run.config.update(config, allow_val_change=True)
        # W&B's own step cannot go back, and ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: Line) -> None:
        import wandb

        values: dict[str, Any] = tagged_numbers(line)
        if line["kind"] == "sample":
            values[f"sample/{line['name']}"] = wandb.Table(["prompt", "text"], [[line["prompt"], line["text"]]])
        try:
            self._run.log({"step": line["step"], **values})
        except Exception as error:  # metrics.jsonl has it all, so this is no reason to end a run
            log.warning(f"Weights & Biases did not take step {line['step']} ({error})")

    def flush(self) -> None:
        """W&B's own process sends them."""

    def close(self) -> None:
        self._run.finish()
