import pytest

from yolox_distill.training.schedule import DistillSchedule, LRScheduler, Schedule, fit_eval_interval, fit_phases


def test_yoloxs_rates():
    rates = LRScheduler("yoloxwarmcos", 0.01, 100, 300, warmup_epochs=5, no_aug_epochs=15, min_lr_ratio=0.05)
    expected = {1: 4e-8, 250: 0.0025, 500: 0.01, 14500: 0.00525, 28500: 0.0005, 30000: 0.0005}
    assert {step: rates.update_lr(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cos", {50: 0.5, 100: 0}), ("warmcos", {10: 0.5, 60: 0.5, 100: 0}), ("multistep", {29: 1, 30: 0.1, 60: 0.01})],
)
def test_the_other_schedulers(name, expected):
    rates = LRScheduler(name, 1.0, 10, 10, warmup_epochs=2, milestones=(3, 6))
    assert {step: rates.update_lr(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("epochs", "phases"), [(300, (5, 15)), (40, (5, 15)), (16, (2, 6)), (2, (0.25, 1)), (1, (0.125, 0))]
)
def test_short_runs_shrink_their_phases(epochs, phases):
    assert fit_phases(epochs, 5, 15) == phases


def test_the_l1_term_joins_when_mosaic_closes():
    schedule = Schedule(10, 5, 2, LRScheduler("cos", 1.0, 10, 5))
    assert (schedule.mosaic_steps, schedule.at(29).use_l1, schedule.at(30).use_l1) == (30, False, True)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (DistillSchedule(), {0: 1, 99: 1}),
        (DistillSchedule(ramp=0.1), {0: 0.1, 4: 0.5, 9: 1, 50: 1}),
        (DistillSchedule(stop=0.8), {79: 1, 80: 0}),
        (DistillSchedule(cosine=True), {0: 1, 50: 0.55}),
    ],
)
def test_distillation_weights(schedule, expected):
    assert {step: schedule.scale(step, 100) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("epochs", "val_images", "interval"), [(300, 100, 10), (60, 100, 6), (8, 100, 1), (8, 400, 3), (60, 5000, 10)]
)
def test_short_runs_are_validated_more_often_where_that_is_cheap(epochs, val_images, interval):
    assert fit_eval_interval(10, epochs, 400, val_images) == interval
