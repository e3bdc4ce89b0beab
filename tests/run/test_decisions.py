"""Decisions, tested on plain values."""

from dataclasses import FrozenInstanceError, replace

import pytest

from yolox_distill.exp import YoloxNano
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.run.plan import Methods, Plan, Start
from yolox_distill.run.planning import with_learning_rate


class Mine(YoloxNano):
    max_epoch, fine_tune_lr_per_img = 300, 0.002


def config_of(*overrides, exp_class=Mine):
    exp = exp_class()
    exp.merge(overrides)
    return RunConfig.of(exp)


def plan_of(*overrides, **fields):
    plain = {"accumulate": 1, "precision": "float32", "ranks": 1, "train_data": "a", "val_data": "b", "teacher": None}
    off = dict.fromkeys(["normalises_filters", "legacy_teacher", "stops_when_overtaken", "released_split"], False)
    return Plan(settings=config_of(*overrides).values, start=Start(), methods=Methods(), **plain | off | fields)


def test_a_configuration_cannot_be_changed_and_leaves_its_exp_alone():
    exp = Mine()
    config = RunConfig.of(exp)
    with pytest.raises(FrozenInstanceError):
        config.max_epoch = 1
    assert config.with_values(max_epoch=1).exp().max_epoch == 1
    assert (config.max_epoch, config.exp().max_epoch, vars(exp)) == (300, 300, {})


def test_only_the_user_sets_a_value_even_with_the_default():
    config = config_of("gamma", "0.1")
    keys = ("momentum", "width", "max_epoch", "gamma")  # a default, the preset's, the Exp's, an override
    assert [config.is_set(key) for key in keys] == [False, False, True, True]
    assert [config.is_overridden(key) for key in keys] == [False, False, False, True]


def test_a_higher_layer_wins_in_whichever_order_they_come():
    config = config_of("gamma", "0.5").with_values(Layer.SAVED, gamma=0.2, momentum=0.2)
    config = config.with_values(gamma=0.3, momentum=0.3, max_epoch=3)
    assert (config.gamma, config.momentum, config.max_epoch) == (0.5, 0.2, 3)


def test_hooks_of_one_run_share_an_exp_and_what_they_change_counts():
    config = config_of().sharing_one_exp()
    config.exp().left_behind, config.exp().max_epoch = [1], 7
    changed = config.after_hooks()
    assert (config.max_epoch, changed.max_epoch, changed.exp().left_behind) == (300, 7, [1])


@pytest.mark.parametrize(
    ("kind", "overrides", "rate"),
    [
        ("scratch", (), 0.01 / 64),
        ("trained", (), 0.002),
        ("pruned", (), 0.002),
        ("trained", ("basic_lr_per_img", "0.5"), 0.5),
        ("trained", ("fine_tune_lr_per_img", "None"), 0.01 / 64),
    ],
)
def test_the_learning_rate_follows_the_start(kind, overrides, rate):
    assert with_learning_rate(config_of(*overrides), Start(kind)).basic_lr_per_img == rate


def test_a_plan_names_only_the_changes_that_make_it_another_run():
    now = plan_of("max_epoch", "9", "print_interval", "3", "distill", "pkd", "int8_max_loss", "0.5", "gamma", "0.5")
    assert now.changes_since(plan_of()) == {"gamma": "gamma was 0.1, is 0.5"}
    assert replace(now, int8=True).changes_since(plan_of(int8=True)).keys() == {"gamma", "int8_max_loss"}
