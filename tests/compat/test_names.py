"""The box helpers of `yolox.utils`, a transform that is called, and the names that we lack."""

import colorsys

import numpy as np
import pytest
import torch

from tests.support.commands import exp_file
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp

LACKING = """import yolox.core.trainer
from yolox.core.trainer import Trainer
from yolox.data.datasets.voc_classes import VOC_CLASSES
from yolox.models.losses import IOUloss
from yolox.utils import ModelEMA
from yolox.utils.visualize import *
"""


@pytest.fixture(scope="module")
def yolox(tmp_path_factory):
    """The package as an Exp file sees it."""
    return get_exp(exp_file(tmp_path_factory.mktemp("names") / "exp.py", "package = yolox", "import yolox\n")).package


@pytest.fixture(scope="module")
def utils(yolox):
    return yolox.utils.boxes


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("name", "wanted"),
    [("xyxy2xywh", [10, 20, 20, 40]), ("xyxy2cxcywh", [20, 40, 20, 40]), ("cxcywh2xyxy", [-5, -10, 25, 50])],
)
def test_converters_work_in_place_and_leave_further_columns(utils, kind, name, wanted):
    rows = kind([[10.0, 20, 30, 60, 7]])
    assert getattr(utils, name)(rows) is rows
    assert rows.tolist() == [[*wanted, 7]]


def test_overlaps_filtering_and_shifting(utils):
    rows = torch.tensor([[0.0, 0, 4, 4], [2, 0, 6, 4], [10, 10, 11, 11]])
    assert utils.bboxes_iou(rows[:1], rows)[0].tolist() == pytest.approx([1, 8 / 24, 0])
    assert utils.bboxes_iou(rows[:1], rows[1:2], xyxy=False).item() == pytest.approx(12 / 28)
    assert utils.matrix_iou(rows[:1].numpy(), rows.numpy())[0] == pytest.approx([1, 8 / 24, 0])
    assert utils.filter_box(rows, (0.5, 4)).tolist() == [[10, 10, 11, 11]]
    assert utils.adjust_box_anns(rows[1:2].numpy(), 2, -5, 1, 100, 8).tolist() == [[0, 1, 7, 8]]


def test_postprocess_suppresses_within_or_across_classes(utils):
    anchors = [
        [5, 5, 10, 10, 1, 0.75, 0],
        [6, 5, 10, 10, 1, 0.5, 0],
        [5, 5, 10, 10, 0.5, 0, 1],
        [50, 5, 2, 2, 0.1, 1, 0],
    ]
    batch = torch.tensor([anchors, [[0] * 7] * 4])
    found, nothing = utils.postprocess(batch.clone(), 2, conf_thre=0.3)
    assert (found.tolist(), nothing) == ([[0, 0, 10, 10, 1, 0.75, 0], [0, 0, 10, 10, 0.5, 1, 1]], None)
    assert utils.postprocess(batch, 2, 0.3, class_agnostic=True)[0].tolist() == [[0, 0, 10, 10, 1, 0.75, 0]]


def test_a_called_train_transform_shifts_colours_within_yolox_limits(yolox):
    image = np.full((32, 32, 3), (60, 120, 180), np.uint8)  # hue 15, saturation 170 and value 180 in OpenCV's units
    transform = yolox.data.TrainTransform(flip_prob=0)
    np.random.seed(0)
    pixels = [transform(image, np.array([[4, 4, 20, 20, 0]]), (32, 32))[0][::-1, 0, 0] / 255 for _ in range(40)]
    shifts = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels]) * (180, 255, 255) - (15, 170, 180)
    largest = np.abs(shifts).max(axis=0)
    assert (largest > (2, 15, 15)).all() and (largest < (6, 32, 32)).all()


def test_a_name_that_we_lack_can_be_imported(tmp_path):
    assert get_exp(exp_file(tmp_path / "exp.py", "width = 0.25", LACKING)).width == 0.25


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("loss = IOUloss()", "yolox.models.losses.IOUloss is not supported. The detection loss is fixed"),
        ("class Mine(Trainer): pass", "yolox.core.trainer.Trainer is not supported. The training loop"),
        ("yolox.core.trainer.Trainer.after_epoch = None", "The training loop cannot"),
        ("num_classes = len(VOC_CLASSES)", "set class_names"),
        ("names = list(VOC_CLASSES)", "set class_names"),
        ("averaged = isinstance(None, ModelEMA)", "yolox.utils.ModelEMA is not supported"),
        ("yolox.models.YOLOXHeat(3)", "Did you mean YOLOXHead"),
    ],
)
def test_its_use_fails_with_the_line_and_the_remedy(use, message, tmp_path):
    with pytest.raises(UserError, match=f"line 9: .*{message}"):
        get_exp(exp_file(tmp_path / "exp.py", use, LACKING))


def test_as_a_setting_it_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="VOC_CLASSES is not supported"):
        get_exp(exp_file(tmp_path / "exp.py", "class_names = VOC_CLASSES", LACKING)).checked_settings()


@pytest.mark.parametrize(
    ("statement", "width"),
    [("from yolox.layers import Fast", 0.25), ("import yolox.layers", 0.25), ("from yolox.models import Focus", 0.5)],
)
def test_a_files_own_fallback_for_a_missing_name_is_taken(statement, width, tmp_path):
    head = f"try:\n    {statement}\n    WIDTH = 0.5\nexcept ImportError:\n    WIDTH = 0.25\n"
    assert get_exp(exp_file(tmp_path / "exp.py", "width = WIDTH", head)).width == width
