"""Runs `train` once, as one of a job's processes, and exits with a status that says whether to run it again.

example: python -m launch.attempt --config=7b --config.run_dir=gs://bucket/7b
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxllama.common import command
from jaxllama.common.console import log
from jaxllama.common.outages import is_outage
from jaxllama.common.signals import Signals
from jaxllama.config import loading
from launch import outcome
from launch.outcome import Outcome

Result = TypeVar("Result")

STORAGE_PAUSES_SECONDS = (1, 5, 20)


def _patiently(read: Callable[[], Result]) -> Result:
    """Every host reads, so one dropped request in hundreds would otherwise end the job."""
    for pause in STORAGE_PAUSES_SECONDS:
        try:
            return read()
        except OSError as error:
            log.warning(f"cannot read the run's status ({error}); trying again in {pause} s")
            time.sleep(pause)
    return read()


def _train(flags: Sequence[str], signals: Signals) -> int:
    """A child and not a call: after a failure JAX may end its process without returning."""
    child = subprocess.Popen([sys.executable, "-m", "jaxllama.train", *flags])
    while child.poll() is None and not signals.received:
        time.sleep(0.1)
    child.terminate()
    code = child.wait()
    # Dying of the signal means that it came before the handler was in place, which is a stop like any other.
    return 0 if code == -signal.SIGTERM and signals.received else code


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.parser("attempt", __doc__)
    parser.prog = "python -m launch.attempt"
    loading.add_flag(parser)
    arguments, overrides = parser.parse_known_args(argv)
    result = Outcome.FAILED

    def action() -> None:
        nonlocal result
        with Signals().catching() as signals:
            config = loading.load_with_data(arguments.config, overrides)
            try:
                # No process writes before all have joined, so every host reads the same here.
                before = _patiently(lambda: outcome.read_status(config))
                code = _train([f"--config={arguments.config}", *overrides], signals)
                if code == 0 and os.environ.get("SLURM_PROCID", "0") != "0":
                    # srun reports the highest status, and NFS may show this node an old status.json. Task 0 wrote it.
                    result = Outcome.DONE
                    return
                result = _patiently(lambda: outcome.judge(config, before, outcome.read_status(config), code))
            except OSError as error:
                if not is_outage(error):
                    raise
                log.error(f"the run's storage is down ({error}); the same command resumes")
                result = Outcome.CRASHED_IN_VAIN

    return command.run(action) or result


if __name__ == "__main__":
    sys.exit(main())
