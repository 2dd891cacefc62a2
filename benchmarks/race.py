"""Times trainers in alternating rounds on one card, so that its heat and its power limit treat them alike.

A racer is a process. It compiles its jobs while the others compile theirs, and then takes a turn whenever it is asked.
It holds the card's memory only during a turn, since two training states do not fit.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Job = dict[str, Any]
Turn = Callable[[], dict[str, Any]]
WARM_SECONDS, TIMED_SECONDS = 0.8, 2.2  # the card takes a while to settle at the clock speed that its power allows
COMPILE_LIMIT, TURN_LIMIT = 900, 300


def seconds_per_step(ends: Iterator[float]) -> float:
    """`ends` gives the time at which each step ended. Like a training loop, it starts the next before it waits."""
    first = next(ends)  # that step allocates, and loads the kernels
    start = next(end for end in ends if end - first > WARM_SECONDS)
    count, end = next((count, end) for count, end in enumerate(ends, 1) if end - start > TIMED_SECONDS)
    return (end - start) / count


def serve(prepare: Callable[[Job], Turn], threads: int = 1, free: Callable[[], None] = lambda: None) -> None:
    """The racer's side. A job that fails answers with nothing, and the others go on."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print

    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = function(*arguments)
        except Exception:
            result = None
            traceback.print_exc()
        free()  # only now, since an error holds on to the arrays of its frames
        return result

    with ThreadPoolExecutor(threads) as pool:
        turns = list((pool.map if threads > 1 else map)(lambda job: attempt(prepare, job), json.loads(sys.argv[1])))
    print("null", file=answers)
    for turn in (turns[int(line)] for line in sys.stdin):
        print(json.dumps(turn and attempt(turn)), file=answers)


class Racer(NamedTuple):
    script: str
    jobs: dict[str, Job]


def _answer(process: subprocess.Popen[str], limit: float) -> Any:
    assert process.stdout
    (timer := threading.Timer(limit, process.kill)).start()
    line = process.stdout.readline()
    timer.cancel()
    return json.loads(line or "null")


@contextlib.contextmanager
def started(racers: list[Racer]) -> Iterator[Callable[[str], dict[str, Any] | None]]:
    """Gives a function that takes a turn of the job with that name."""

    def turn(name: str) -> dict[str, Any] | None:
        process, number = places[name]
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), f"{number}\n".encode())
        print(name, json.dumps(answer := _answer(process, TURN_LIMIT)), file=sys.stderr, flush=True)
        return answer

    with contextlib.ExitStack() as stack:
        places, processes = {}, []
        for script, jobs in (racer for racer in racers if racer.jobs):
            command = [sys.executable, str(Path(__file__).parent / script), json.dumps([*jobs.values()])]
            processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            stack.callback(stack.enter_context(processes[-1]).kill)
            places |= {name: (processes[-1], number) for number, name in enumerate(jobs)}
        for process in processes:
            _answer(process, COMPILE_LIMIT)
        yield turn
