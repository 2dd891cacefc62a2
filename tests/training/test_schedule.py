import collections
import random

import pytest

from jaxllama.common.errors import UserError
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.training.schedule import Position, Schedule
from jaxllama.training.settings import TrainSettings

RATES = {"learning_rate": 1e-3, "min_learning_rate": 1e-4}


@pytest.mark.parametrize(("unit", "per_step"), [("steps", 1), ("samples", 4), ("tokens", 40)])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # From Megatron's own scheduler.
        ("linear", [0, 5e-4, 1e-3, 7.75e-4, 5.5e-4, 1e-4, 1e-4]),
        ("cosine", [0, 5e-4, 1e-3, 8.681981e-4, 5.5e-4, 1e-4, 1e-4]),
        ("constant", [0, 5e-4, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3]),
    ],
)
def test_learning_rates_match_megatron(name, expected, unit, per_step):
    optimizer = OptimizerSettings(
        **RATES, schedule=name, schedule_unit=unit, warmup=100 * per_step, decay_end=1100 * per_step
    )
    schedule = Schedule(TrainSettings(steps=2000, batch_size=4), optimizer, 10)
    assert [schedule.learning_rate(done + 1) for done in (0, 50, 100, 350, 600, 1100, 1200)] == pytest.approx(expected)


def test_wsd_holds_the_peak_until_the_cooldown_before_the_budget():
    schedule = Schedule(
        TrainSettings(steps=100), OptimizerSettings(**RATES, schedule="wsd", warmup=10, cooldown=20), 10
    )
    assert [schedule.learning_rate(done + 1) for done in (5, 50, 80, 90)] == pytest.approx([5e-4, 1e-3, 1e-3, 5.5e-4])


@pytest.mark.parametrize(
    ("budget", "last_step"),
    [({"steps": 7}, 7), ({"samples": 30}, 7), ({"tokens": 281}, 8), ({"tokens": 280, "steps": 9, "samples": 99}, 7)],
)
def test_the_first_budget_reached_ends_the_run(budget, last_step):
    schedule = Schedule(TrainSettings(batch_size=4, **budget), OptimizerSettings(), 10)
    assert [step.number for step in schedule.steps_after(2)] == list(range(3, last_step + 1))


def test_counts_stay_exact_far_beyond_int32():
    schedule = Schedule(TrainSettings(tokens=15 * 10**12, batch_size=512), OptimizerSettings(), 8192)
    assert schedule.step(schedule.last_step).after.tokens == 3_576_279 * 2**22


def test_a_fork_counts_on_from_its_origin_with_its_own_batch_size():
    schedule = Schedule(TrainSettings(samples=100, batch_size=10), OptimizerSettings(), 3, Position(5, 20, 200, 24))
    step = schedule.step(7)
    assert (step.first_row, step.after, schedule.last_step) == (34, Position(7, 40, 260, 44), 13)


def steps_of(seq_len=128, optimizer=None, **train):
    return list(
        Schedule(TrainSettings(**{"batch_size": 16, **train}), optimizer or OptimizerSettings(), seq_len).steps_after(0)
    )


@pytest.mark.parametrize(
    ("rampup", "samples", "runs", "used"),
    [
        # From Megatron's own calculator, except that a budget inside the ramp is not overshot.
        ("2 2 300", 300, {2: 22, 4: 11, 6: 7, 8: 6, 10: 4, 12: 4, 14: 2}, 294),
        ("2 2 200", 200, {2: 15, 4: 7, 6: 5, 8: 4, 10: 3, 12: 2, 14: 1}, 188),
        ("2 2 300", 1000, {2: 22, 4: 11, 6: 7, 8: 6, 10: 4, 12: 4, 14: 3, 16: 43}, 996),
        ("2 2 300", 100, {2: 22, 4: 11, 6: 2}, 100),
        ("16 2 300", 40, {16: 2}, 32),
        ("2 2 0", 40, {16: 2}, 32),
    ],
)
def test_the_batch_ramp_matches_megatron(rampup, samples, runs, used):
    steps = steps_of(rampup=rampup, samples=samples)
    assert (collections.Counter(step.batch_size for step in steps), steps[-1].after.samples) == (runs, used)


def test_the_curriculum_matches_megatron():
    steps = steps_of(curriculum="8 128 30 4", samples=600, tokens=38_400)
    assert [step.seq_len for step in steps] == [min(128, 8 + 4 * k) for k in range(1, 34)]
    assert [steps[k - 1].after.tokens for k in (1, 2, 3, 20, 30, 33)] == [192, 448, 768, 16_000, 33_600, 39_744]
    assert steps_of(curriculum="8 128 30 4", samples=600)[-1].after == Position(37, 592, 47_936, 592)
    long = steps_of(1024, curriculum="64 1024 1000 8", steps=1000)
    assert [long[k - 1].seq_len for k in (1, 8, 9, 500, 999, 1000)] == [64, 64, 72, 544, 1016, 1024]


def test_a_warm_up_in_samples_hands_over_to_a_decay_in_tokens():
    def rates(warmup, decay_end, **run):
        units = {"schedule": "linear", "warmup_unit": "samples", "schedule_unit": "tokens"}
        optimizer = OptimizerSettings(learning_rate=1, warmup=warmup, decay_end=decay_end, **units)
        return [step.learning_rate for step in steps_of(optimizer=optimizer, **run)]

    assert rates(5, 768, curriculum="8 128 30 4", steps=4) == pytest.approx([0, 1, 0.55556, 0], abs=1e-5)
    assert rates(8, 240, seq_len=10, batch_size=4, steps=7) == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.25, 0])


def test_open_llamas_learning_rates():
    schedule = Schedule(TrainSettings(steps=500_000), OptimizerSettings(learning_rate=2e-4, warmup=2000), 8)
    rates = [schedule.learning_rate(done + 1) for done in (1000, 2000, 126_500, 251_000)]
    assert rates == pytest.approx([1e-4, 2e-4, 1.7071068e-4, 1e-4])


def test_skips_move_only_the_data():
    steps = steps_of(batch_size=2, steps=9, skip_steps="4-7 2-2")
    assert [step.first_row for step in steps[:5]] == [0, 4, 6, 16, 18]
    assert (len(steps), steps[-1].after.samples) == (9, 18)
    assert TrainSettings(skip_steps="1-5 2-6 7-8").skips == [range(1, 7), range(7, 9)]


def test_any_mix_of_features_matches_counting_step_by_step_in_few_programs():
    rng = random.Random(0)
    for _ in range(200):
        start, increment, levels, ramp = (rng.randint(1, limit) for limit in (5, 4, 6, 300))
        multiple, duration, skip = rng.randint(1, 8), rng.randint(1, 60), rng.randint(1, 50)
        first = multiple * rng.randint(1, 4)
        last, final = first + rng.randint(0, 3000), start + increment * levels
        train = {"rampup": f"{start} {increment} {ramp}", "curriculum": f"{first} {last} {duration} {multiple}"}
        steps = steps_of(last + rng.randint(0, 2), batch_size=final, steps=70, skip_steps=f"{skip}-{skip + 2}", **train)
        samples = tokens = row = 0
        for k, step in enumerate(steps, 1):
            size = min(final, start + increment * (samples * levels // ramp))
            length = min(last, (first + (last - first) * k // duration) // multiple * multiple)
            samples, tokens, row = samples + size, tokens + size * length, row + size * (4 if k == skip else 1)
            assert (step.batch_size, step.seq_len, step.after) == (size, length, Position(k, samples, tokens, row))
            assert step.padded_len >= length
        assert len({(step.padded_len, step.batch_size == final) for step in steps}) <= 8


def test_the_decay_ends_at_the_stated_budget_and_must_leave_room():
    train = TrainSettings(samples=300, batch_size=16, rampup="2 2 300")
    assert Schedule(train, OptimizerSettings(schedule_unit="samples"), 8).decay_end == 300
    for changes, key in [({"decay_end": 1000}, "decay_end"), ({"schedule": "wsd", "cooldown": 10**9}, "cooldown")]:
        optimizer = OptimizerSettings(warmup=100, warmup_unit="steps", schedule_unit="tokens", **changes)
        with pytest.raises(UserError, match=f"warm-up ends at 12,800 tokens .*optimizer.{key}"):
            Schedule(TrainSettings(steps=1000), optimizer, 16).check_decay()
