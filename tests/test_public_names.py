"""The imports, hooks and presets that the manual shows."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import yolox_distill as yd
from tests.support.commands import exp_file
from tests.support.plans import SETTING_NAMES
from yolox_distill.exp import get_exp

DOCS = Path(__file__).parents[1] / "docs"
OUR_NAMES = {
    "": "train compare evaluate export Detector Detections Exp UserError TrainResult Comparison Scores ExportResult",
    ".exp": "Exp get_exp YoloxNano YoloxTiny YoloxS YoloxM YoloxL YoloxX",
    ".models": "YOLOX YOLOXHead YOLOPAFPN CSPDarknet BaseConv DWConv Bottleneck CSPLayer",
    ".distill": "DistillLoss FeatureTeacher",
    ".losses": "detection_loss simota",
    ".structures": "Predictions Targets",
    ".precision": "float32_function",
    ".errors": "UserError Interrupted",
}
# By the module of YOLOX that an Exp file imports them from.
YOLOX_NAMES = {
    "data": "COCODataset VOCDetection CacheDataset Dataset TrainTransform ValTransform MosaicDetection InfiniteSampler "
    "YoloBatchSampler DataLoader worker_init_reset_seed get_yolox_datadir cache_read_img COCO_CLASSES",
    "data.datasets": "COCODataset VOCDetection",
    "data.data_augment": "TrainTransform ValTransform",
    "evaluators": "COCOEvaluator VOCEvaluator",
    "exp": "Exp get_exp",
    "exp.yolox_base": "Exp",
    **{f"exp.default.yolox_{size}": "Exp" for size in ("nano", "tiny", "s", "m", "l", "x")},
    "models": "YOLOX YOLOXHead YOLOPAFPN YOLOFPN CSPDarknet Darknet",
    "models.network_blocks": "BaseConv DWConv Bottleneck ResLayer SPPBottleneck CSPLayer Focus SiLU get_activation",
    "utils": "LRScheduler freeze_module get_local_rank get_rank get_world_size is_main_process wait_for_the_master "
    "bboxes_iou matrix_iou filter_box adjust_box_anns xyxy2xywh xyxy2cxcywh cxcywh2xyxy postprocess",
}
SMALL = {"input_size": (416, 416), "test_size": (416, 416), "random_size": (10, 20), "mosaic_scale": (0.5, 1.5)}
PRESETS = {
    "nano": SMALL | {"depth": 0.33, "width": 0.25, "enable_mixup": False, "depthwise": True, "mosaic_prob": 0.5},
    "tiny": SMALL | {"depth": 0.33, "width": 0.375, "enable_mixup": False},
    "s": {"depth": 0.33, "width": 0.5},
    "m": {"depth": 0.67, "width": 0.75},
    "l": {},
    "x": {"depth": 1.33, "width": 1.25},
}


@pytest.mark.parametrize("package", OUR_NAMES)
def test_a_package_offers_its_names(package):
    module = import_module(f"yolox_distill{package}")
    assert set(OUR_NAMES[package].split()) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


def test_an_exp_file_finds_yoloxs_names(tmp_path):
    modules = {f"yolox.{module}": names.split() for module, names in YOLOX_NAMES.items()}
    head = "".join(f"import {module}\n" for module in modules)
    body = f"def modules(self): return {', '.join(modules)}"
    found = get_exp(exp_file(tmp_path / "exp.py", body, head)).modules()
    for (name, wanted), module in zip(modules.items(), found, strict=True):
        # Any other name can be imported too, and is refused when it is used.
        assert set(wanted) <= set(module.__all__), name


def test_the_hooks_take_the_arguments_that_the_manual_gives():
    hooks = re.findall(r"^\| `(get_\w+)\((.*?)\)` \|", (DOCS / "python-api.md").read_text(), re.M)
    assert len(hooks) >= 6
    for name, arguments in hooks:
        assert list(inspect.signature(getattr(yd.Exp(), name)).parameters) == re.findall(r"\w+", arguments)


@pytest.mark.parametrize("size", PRESETS)
def test_a_preset_differs_from_a_plain_exp_as_yoloxs_does(size):
    preset, plain = type(get_exp(exp_name=f"yolox-{size}")), yd.Exp
    changed = {key: getattr(preset, key) for key in SETTING_NAMES if getattr(preset, key) != getattr(plain, key)}
    assert changed == PRESETS[size]
