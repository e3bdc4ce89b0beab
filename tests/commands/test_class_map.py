"""The settings `class_map` and `use_crowds`, in training, in a teacher's classes and in scoring."""

import json
import shutil

import pytest
import torch

import yolox_distill as yd
from tests.support import light
from tests.support.builders import numbered_teacher
from tests.support.plans import built, planned
from tests.support.runs import evaluated
from yolox_distill.errors import UserError

SHAPES = ("circle", "square", "star", "triangle")
MAP = "{'square': 'angular', 'triangle': 'angular', 'star': None}"


@pytest.mark.parametrize(
    ("classes", "named", "logits"),
    [
        (SHAPES, True, [0, 3]),
        (SHAPES, False, [0, 3]),
        (SHAPES[::-1], True, [3, 2]),
        (("angular", "circle"), True, [1, 0]),
    ],
)
def test_a_teachers_classes_are_mapped_with_the_datas(tiny_exp, tmp_path, classes, named, logits):
    plan = built(tiny_exp, "class_map", MAP, teacher=numbered_teacher(tmp_path / "t.pth", classes, named))
    assert plan.classes == ("circle", "angular")
    assert plan.teacher.predict(torch.zeros(1, 3, 64, 64)).classes[0, 0].tolist() == logits


def test_merged_classes_score_alike_in_the_teachers_check_and_in_eval(assets, few_cells, tiny_exp):
    teacher, class_map = assets / "weights/bccd_nano_best_ckpt.pth", {"Platelets": "other", "WBC": "other"}
    plain, merged = (yd.evaluate(teacher, data=few_cells, test_size=256, class_map=one) for one in (None, class_map))
    assert merged.per_class["RBC"] == plain.per_class["RBC"] and merged.per_class["other"]["AP"] > 0.4
    overrides = ("data_dir", few_cells, "test_size", 256, "teacher_check_images", 6, "class_map", class_map)
    assert planned(tiny_exp, *overrides, teacher=teacher).teacher_ap == pytest.approx(merged.ap, abs=1e-4)


@pytest.mark.slow
def test_eval_maps_as_the_checkpoint_was_trained(light_exp, tiny_data):
    light_exp.merge(["class_map", MAP, "max_epoch", "1"])
    truth = evaluated(yd.train(light_exp).best_checkpoint, exp=light.Exp, data=tiny_data).truth
    document = json.loads((tiny_data / "annotations/instances_val2017.json").read_text())
    names = {category["id"]: category["name"] for category in document["categories"]}
    angular = sum(names[box["category_id"]] in ("square", "triangle") for box in document["annotations"])
    assert (truth.classes, int(truth.labels.sum())) == (("circle", "angular"), angular)


def test_a_dataset_of_crowds_stops_unless_they_are_used(tiny_exp, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    for file in data.glob("annotations/*.json"):
        document = json.loads(file.read_text())
        file.write_text(
            json.dumps(document | {"annotations": [box | {"iscrowd": 1} for box in document["annotations"]]})
        )
    with pytest.raises(UserError, match="use_crowds True"):
        built(tiny_exp, "data_dir", data)
    assert built(tiny_exp, "use_crowds", True).loader.trial_batch().targets.valid.any()
