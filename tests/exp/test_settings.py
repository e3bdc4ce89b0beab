import ast
import re
import runpy
from pathlib import Path

import pytest

import yolox_distill as yd
from tests.support.plans import SETTING_NAMES, built, planned, requested
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp


def merged(*overrides, exp_class=Exp):
    exp = exp_class()
    exp.merge(overrides)
    return requested(yd.train, exp).settings


def schedule_of(steps_per_epoch, data, *overrides):
    class OwnLoader(Exp):
        depth, width = 0.33, 1 / 64

        def get_data_loader(self, batch_size, is_distributed):
            return [None] * steps_per_epoch

    return built(OwnLoader(), "data_dir", data, "input_size", 64, *overrides).schedule


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("ema", "False", False),
        ("ema", "0", False),
        ("width", "1", 1.0),
        ("basic_lr_per_img", "1e-3", 0.001),
        ("seed", "7", 7),
        ("max_grad_norm", "None", None),
        ("exp_name", "123", "123"),
        ("input_size", "320", (320, 320)),
        ("input_size", "320,640", (320, 640)),
        ("input_size", "(320, 640)", (320, 640)),
        ("degrees", "-5,10", (-5.0, 10.0)),
        ("class_names", "cat,big dog", ("cat", "big dog")),
        ("teacher_classes", "coco", ("coco",)),
        ("distill", "{'cwd': 2}", {"cwd": 2.0}),
    ],
)
def test_an_override_has_the_settings_type(key, text, value):
    assert repr(getattr(merged(key, text), key)) == repr(value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["max_epochs", "3"], "Did you mean 'max_epoch'"),
        (["max_epoch"], "has no value"),
        (["max_epoch", "2.5"], "whole number"),
        (["ema", "maybe"], "True or False"),
        (["input_size", "100"], "multiples of 32"),
        (["flip_prob", "2"], "from 0 to 1"),
        (["width", "nan"], "width must be"),
        (["metric", "map"], "one of coco, voc07, voc"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        merged(*overrides)


def test_a_users_own_attributes_can_be_overridden():
    class Mine(Exp):
        augment_more, sides = True, (1, 2)

    exp = merged("augment_more", "False", "sides", "3,4", exp_class=Mine)
    assert ([key for key in vars(exp) if key not in SETTING_NAMES], exp.augment_more, exp.sides) == (
        ["augment_more", "sides"],
        False,
        (3, 4),
    )


def test_an_attribute_that_a_target_now_decides_is_refused():
    class Mine(Exp):
        int8_symmetric = True

    with pytest.raises(UserError, match="--target tensorrt"):
        merged(exp_class=Mine)


def test_a_new_exp_has_neither_model_nor_optimizer():
    assert not hasattr(Exp(), "model") and not hasattr(Exp(), "optimizer")


def test_the_default_schedule_is_yoloxs(tiny_data):
    schedule = schedule_of(100, tiny_data)
    rates = [schedule.rates.update_lr(step) for step in (1, 250, 500, 14_500, 28_500)]
    assert rates == pytest.approx([4e-8, 0.0025, 0.01, 0.00525, 0.0005])
    assert schedule.mosaic_steps == 28_500


@pytest.mark.parametrize("epochs", [1, 2, 3, 10, 15, 20])
def test_a_short_run_has_mosaic_and_reaches_its_peak_rate_early(epochs, tiny_data, logged):
    schedule = schedule_of(40, tiny_data, "max_epoch", epochs)
    rates = [schedule.at(step).rate for step in range(schedule.steps)]
    assert schedule.mosaic_steps >= schedule.steps / 2
    assert (schedule.closing_epochs > 0) == (epochs > 1)
    assert max(rates) == pytest.approx(0.01) and rates.index(max(rates)) < schedule.steps / 4
    assert rates[-1] == pytest.approx(0.0005)
    assert "shrinks" in "".join(logged)


@pytest.mark.parametrize(
    ("overrides", "smallest", "largest"),
    [
        ([], (480, 480), (800, 800)),
        (["random_size", "10,20"], (320, 320), (640, 640)),
        (["input_size", "320,640", "multiscale_range", "1"], (288, 576), (352, 704)),
        (["input_size", "96"], (64, 64), (128, 128)),
    ],
)
def test_training_sizes(overrides, smallest, largest, tiny_data):
    sizes = planned(Exp(), "data_dir", tiny_data, "depth", 0.33, "width", 1 / 64, *overrides).training_sizes
    assert (sizes[0], sizes[-1]) == (smallest, largest)


def test_the_manual_lists_every_setting_as_it_is_declared():
    writer = runpy.run_path(str(Path(__file__).parents[2] / "docs/settings_page.py"))
    manual = writer["PAGE"].read_text("utf-8")
    assert writer["with_current_tables"](manual) == manual, "run: make docs"
    listed = {key: ast.literal_eval(text) for key, text in re.findall(r"^\| `(\w+)`[^|]* \| `(.+?)` \|", manual, re.M)}
    assert listed == {key: getattr(Exp, key) for key in SETTING_NAMES}
