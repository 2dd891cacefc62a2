import pytest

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
