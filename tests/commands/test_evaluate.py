import json
import shutil
from collections import Counter

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import tiny_network
from tests.support.commands import command, scored
from tests.support.runs import evaluated
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.models import YOLOXHead
from yolox_distill.models.network import Architecture
from yolox_distill.precision.pins import is_float32_island

COCO_WEIGHTS = "weights/yolox_nano_coco.pth"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "data", "flags", "ap", "ap50"),
    [
        (COCO_WEIGHTS, "coco128", "--tsize 416", 33.62, 49.38),
        (COCO_WEIGHTS, "coco50", "--tsize 416 --split train", 26.55, 40.71),
        ("weights/bccd_nano_best_ckpt.pth", "bccd", "--tsize 256", 55.5, 87.6),
    ],
)
def test_the_reference_scores(assets, tmp_path, weights, data, flags, ap, ap50):
    scores = scored(tmp_path, "-c", assets / weights, "--data", assets / "data" / data, *flags.split())
    assert (100 * scores["AP"], 100 * scores["AP50"]) == pytest.approx((ap, ap50), abs=0.1)


@pytest.mark.slow
def test_float16_scores_as_float32_does(assets, tmp_path):
    data = ("--data", assets / "data/coco50", "--split", "train")
    scores = scored(tmp_path, "-c", assets / COCO_WEIGHTS, *data, "--tsize", 416, "--fp16")
    assert scores["precision"] == "float16"
    assert 100 * scores["AP"] == pytest.approx(26.55, abs=0.5)


@pytest.fixture
def people(assets, tmp_path):
    """Six images of coco50 with people, in a dataset whose classes are "unicorn" and "Person"."""
    source = assets / "data" / "coco50"
    document = json.loads(next(source.rglob("instances*.json")).read_text())
    boxes = [box | {"category_id": 2} for box in document["annotations"] if box["category_id"] == 1]
    images = [image for image in document["images"] if image["id"] in {box["image_id"] for box in boxes}][:6]
    boxes = [box for box in boxes if box["image_id"] in {image["id"] for image in images}]
    boxes.append(boxes[0] | {"id": 1, "category_id": 1})
    (tmp_path / "people").mkdir()
    for image in images:
        shutil.copyfile(next(source.rglob(image["file_name"])), tmp_path / "people" / image["file_name"])
    categories = [{"id": 1, "name": "unicorn"}, {"id": 2, "name": "Person"}]
    contents = {"images": images, "annotations": boxes, "categories": categories}
    (tmp_path / "people" / "val.json").write_text(json.dumps(contents))
    return tmp_path / "people"


def test_coco_weights_are_scored_on_the_coco_names_that_the_data_has(assets, people, tmp_path, capsys):
    words = ("-c", assets / COCO_WEIGHTS, "--data", people, "--tsize", 320)
    scores = scored(tmp_path, *words, "--metric", "voc")
    assert scores["metric"] == "voc" and scores["per_class"]["unicorn"]["AP50"] == 0
    assert 2 * scores["AP50"] == pytest.approx(scores["per_class"]["person"]["AP50"]) and scores["AP50"] > 0.15
    assert "lacks them: unicorn" in capsys.readouterr().err
    assert scored(tmp_path, *words, "--legacy")["AP"] < 0.01
    assert "need --legacy" in capsys.readouterr().err


def named_checkpoint(path, classes):
    info = ModelInfo(Architecture(0.33, 0.0625, False, len(classes)), classes, (64, 64), (64, 64))
    save_checkpoint(path, tiny_network(0.0625, len(classes)), info)
    return path


@pytest.mark.parametrize("classes", [("star", "square"), ("triangle", "moon", "star", "square", "circle")])
def test_named_classes_are_matched_in_any_order_and_number(classes, tiny_exp, tmp_path):
    own = tiny_exp.get_data().for_evaluation()
    truth = evaluated(named_checkpoint(tmp_path / "named.pth", classes), exp=tiny_exp).truth

    def objects(table, image):
        rows = table.rows(image)
        named = zip((table.classes[label] for label in table.labels[rows]), table.boxes[rows].tolist(), strict=True)
        return list(named)

    assert truth.classes[: len(classes)] == classes
    assert all(objects(truth, image) == objects(own, image) for image in range(len(own)))


def test_a_respelt_class_stops_with_the_map_that_joins_it(tiny_exp, tmp_path):
    file = named_checkpoint(tmp_path / "named.pth", ("circle", "square", "Stars", "triangle"))
    with pytest.raises(UserError, match=r"class_map .\{'star': 'Stars'\}"):
        evaluated(file, exp=tiny_exp)
    for name, label in (("Stars", 2), ("star", 4)):
        tiny_exp.merge(["class_map", str({"star": name})])
        assert set(evaluated(file, exp=tiny_exp).truth.labels) == {0, 1, 3, label}


def test_classes_that_cannot_be_matched_are_refused(tiny_exp, tiny_data, tmp_path, capsys):
    with pytest.raises(UserError, match="the data has none of them"):
        evaluated(named_checkpoint(tmp_path / "named.pth", ("moon",)), exp=tiny_exp)
    torch.save(tiny_network(0.0625, len(COCO_CLASSES)).state_dict(), tmp_path / "nameless.pth")
    assert command("eval", "-c", tmp_path / "nameless.pth", "--data", tiny_data, "--tsize", 64) == 1
    assert "80 nameless classes" in capsys.readouterr().err


def test_a_standard_checkpoint_keeps_fp32_modules_in_float32_for_eval_and_predict(tiny_data, tmp_path):
    words = ("-c", named_checkpoint(tmp_path / "named.pth", ("star",)), "--bf16", "fp32_modules", "head.stems.0")
    for name, *more in (
        ("eval", "--data", tiny_data),
        ("predict", tiny_data / "val2017/0001.jpg", "--output", tmp_path / "out"),
    ):
        called = []
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda layer, _, called=called: called.append(layer)
        ):
            assert command(name, *more, *words) == 0
        head = [layer for layer in called if isinstance(layer, YOLOXHead)][-1]
        assert [is_float32_island(stem) for stem in head.stems] == [True, False, False]


def test_class_map_holds_in_eval_and_export(tiny_exp, tiny_data, tmp_path):
    class_map = {"circle": "round", "square": "angular", "triangle": "angular", "star": None}
    document = json.loads((tiny_data / "annotations/instances_val2017.json").read_text())
    mapped = {category["id"]: class_map[category["name"]] for category in document["categories"]}
    expected = Counter(mapped[box["category_id"]] for box in document["annotations"])
    assert expected.pop(None) and len(expected) == 2

    tiny_exp.merge(["class_map", str(class_map)])
    for classes in (("round", "angular"), ("angular", "round")):
        file = named_checkpoint(tmp_path / "named.pth", classes)
        truth = evaluated(file, exp=tiny_exp).truth
        assert truth.classes == classes and Counter(classes[label] for label in truth.labels) == expected

    torch.save(tiny_network(0.0625, 2).state_dict(), tmp_path / "nameless.pth")
    keywords = {"data": tiny_data, "class_map": class_map, "test_size": 64}
    assert yd.export(tmp_path / "nameless.pth", tmp_path / "slim.pth", **keywords).classes == ("round", "angular")
