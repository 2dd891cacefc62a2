"""The arithmetic behind the published speeds."""

import importlib
import itertools

import pytest

from tests import support


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "benchmarks")
    return importlib.import_module("speed")


def test_the_first_steps_are_not_timed(speed):
    ends = itertools.accumulate(itertools.chain([30, 0.5, 0.5], itertools.repeat(0.25)))
    assert speed.race.seconds_per_step(ends) == 0.25


def test_ratios_are_of_turns_in_one_round_and_the_fastest_peer_comes_first(speed):
    seconds = {"1b-x8": [2, 4, 1], "tuned": [3, 5, 2], "liger-tuned": [2.9, 4, 1.1]}
    seconds |= {"liger-chunked": [None], "liger": [4], "titan": [None]}
    asked = []

    def turn(name):
        asked.append(short := name.split()[-1])
        return (taken := seconds[short].pop(0)) and {"seconds": taken, "mfu": 0.5, "gib": 1}

    rows = [row.split(" | ") for row in speed.table_rows("1b-x8", *speed.turns_of("1b-x8", turn, 3))]
    assert asked == [*seconds, *["1b-x8", "tuned", "liger-tuned"] * 2]
    assert [(row[2], row[5], *row[8:]) for row in rows] == [
        ("65,536", "`liger-tuned`", "1.100", "1.000 to 1.450 |"),
        ("65,536", "`tuned`", "1.500", "1.250 to 2.000 |"),
        ("65,536", "`liger`", "2.000", "one round |"),
    ]


def test_variants_are_compared_seed_by_seed_and_a_failed_run_keeps_its_place(speed, capsys):
    ends = {"fused": [2, 4, None, 1], "fp8": [2.02, 4.12, 3, None], "plain": [None, 3.96, None, None]}
    curves = {(name, seed): {9: x, 1: 7} if x else {} for name in ends for seed, x in enumerate(ends[name])}
    importlib.import_module("convergence").compare(curves)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "| `fused` | 2.0000, 4.0000, failed, 1.0000 |  |  |",
        "| `fp8` | 2.0200, 4.1200, 3.0000, failed | +2.00% | 1.00% |",
        "| `plain` | failed, 3.9600, failed, failed | -1.00% |  |",
    ]
