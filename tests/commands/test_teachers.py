import ast
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import numbered_teacher
from tests.support.commands import exp_file
from tests.support.photos import photos
from tests.support.plans import built, planned
from tests.support.runs import on_two_ranks, watched_scoring
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.distill.prediction_losses import divergence
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp
from yolox_distill.models.network import Architecture

IMAGES = 6
BCCD = ("Platelets", "RBC", "WBC")  # in the order of the real teacher
SHAPES = ("circle", "square", "star", "triangle")


def loaded(path, classes, teacher_classes=None, **options):
    """The teacher of a run on data with these classes."""

    class Student(Exp):
        depth, width, input_size, multiscale_range, batch_size, teacher_check_images = 0.33, 1 / 64, (64, 64), 0, 2, 0

        def get_data(self):
            boxes = [[4, 4, 40, 30]] * len(classes)
            train, val = ([(file, boxes, classes)] for file in photos(Path(folder), ["a.png", "b.png"]))
            return Dataset.from_records({"train": train, "val": val}, classes=classes)

    exp = Student()
    exp.teacher_classes = teacher_classes
    with tempfile.TemporaryDirectory() as folder:
        return built(exp, teacher=path, **options).teacher


def rows_taught(teacher):
    return teacher(torch.zeros(1, 3, 64, 64)).predictions.classes[0, 0].tolist()


@pytest.mark.parametrize(("student", "rows"), [("abc", [0, 1, 2]), ("cab", [2, 0, 1]), ("ca", [2, 0]), ("B", [1])])
def test_named_classes_line_up(student, rows, tmp_path):
    assert rows_taught(loaded(numbered_teacher(tmp_path / "t.pth", "abc"), tuple(student))) == rows


def test_nameless_classes_are_named_by_the_setting_or_the_teachers_exp(tmp_path):
    assert rows_taught(loaded(numbered_teacher(tmp_path / "80.pth", range(80), False), ("dog", "car"), ("coco",))) == [
        16,
        2,
    ]
    path = numbered_teacher(tmp_path / "t.pth", "abc", named=False)
    file = exp_file(tmp_path / "exp.py", "depth, width, class_names = 0.33, 0.0625, ['x', 'y', 'z']")
    assert rows_taught(loaded(path, ("z", "x"), teacher_exp=file)) == [2, 0]
    with pytest.raises(UserError, match="names 2 classes"):
        loaded(path, ("z", "x"), ("z", "x"))


@pytest.mark.parametrize(("classes", "named"), [(("circle", "moon"), True), ("abcde", False)])
def test_with_other_classes_only_features_are_distilled(classes, named, tmp_path, tiny_exp, logged):
    run = built(tiny_exp, teacher=numbered_teacher(tmp_path / "t.pth", classes, named))
    assert list(run.losses) == ["backbone"]
    assert "Only features can be distilled" in "".join(logged)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("teachers", [1, 2])
def test_a_class_without_boxes_needs_no_teacher_and_is_taught_as_absent(named, teachers, tiny_exp, tmp_path):
    teacher = numbered_teacher(tmp_path / "t.pth", SHAPES, named)
    run = built(tiny_exp, "class_names", ",".join(["shapes", *SHAPES]), teacher=[teacher] * teachers)
    assert "objectness" in run.losses and run.model.teacher_assigns
    absent, *known = rows_taught(run.teacher)
    assert known == pytest.approx([0, 1, 2, 3], abs=1e-4) and -30 < absent < -12
    # As the labels would: the cross-entropy of even odds with a target of 0.
    assert divergence(torch.tensor(0.0), torch.tensor(absent)).item() == pytest.approx(0.6931, abs=1e-4)


def test_knowing_only_a_class_without_boxes_teaches_nothing(tiny_exp, tmp_path):
    teachers = [numbered_teacher(tmp_path / "t.pth", SHAPES), numbered_teacher(tmp_path / "idle.pth", ["shapes"])]
    with pytest.raises(UserError, match=r"No method would learn from .*idle"):
        built(tiny_exp, "class_names", ",".join(["shapes", *SHAPES]), "distill", "objectness", teacher=teachers)


def test_eighty_nameless_classes_are_cocos_where_the_data_has_cocos_names(tiny_exp, tmp_path):
    tiny_exp.merge(["class_map", str(dict(zip(SHAPES, ("dog", "car", "person", "bus"), strict=True)))])
    run = built(tiny_exp, teacher=numbered_teacher(tmp_path / "80.pth", range(80), named=False))
    assert rows_taught(run.teacher) == [16, 2, 0, 5]


def test_the_reader_of_an_own_validation_set_is_not_given_training_images(tiny_overrides, tiny_teacher, tmp_path):
    head = """import numpy as np
from tests.support.photos import photo
from yolox.data import Dataset
class Own(Dataset):
    class_names = ("circle", "square", "star", "triangle")
    def __len__(self):
        return 2
    def pull_item(self, index):
        return np.array(photo(index)), np.array([[4.0, 4, 40, 30, index]]), (96, 128), index
"""
    exp = get_exp(exp_file(tmp_path / "exp.py", "def get_eval_dataset(self):\n    return Own((64, 64))", head))
    with watched_scoring() as passes:
        val = planned(exp, *tiny_overrides, teacher=tiny_teacher).val
    assert passes and all(set(one.truth.paths) <= set(val.paths) for one in passes)


@pytest.fixture(scope="module")
def export(assets, tmp_path_factory):
    """Some of BCCD as Roboflow exports it, with a category 0 that has no boxes."""
    whole, root = open_dataset(assets / "data/bccd").split("val"), tmp_path_factory.mktemp("export")
    for split, chosen in (("valid", range(IMAGES)), ("train", range(IMAGES, 2 * IMAGES))):
        (root / split).mkdir()
        boxes = []
        for image in chosen:
            (root / split / f"{image}.jpg").symlink_to(whole.paths[image])
            rows = (column[whole.rows(image)].tolist() for column in (whole.boxes, whole.labels))
            for (x1, y1, x2, y2), label in zip(*rows, strict=True):
                box = [x1, y1, x2 - x1, y2 - y1]
                boxes.append({"id": len(boxes), "image_id": image, "category_id": label + 1, "bbox": box})
        document = {
            "images": [{"id": image, "file_name": f"{image}.jpg"} for image in chosen],
            "annotations": boxes,
            "categories": [{"id": number, "name": name} for number, name in enumerate(("cells", *BCCD))],
        }
        (root / split / "_annotations.coco.json").write_text(json.dumps(document))
    return root


@pytest.fixture
def exp(tiny_exp, export):
    tiny_exp.merge(["data_dir", str(export), "test_size", "256"])
    return tiny_exp


@pytest.fixture
def rearranged(assets, tmp_path):
    """The real teacher with its class outputs in another order; None is a class that it never saw."""

    def save(*rows, names=None):
        weights = load_checkpoint(assets / "weights" / "bccd_nano_best_ckpt.pth").weights
        for name in [name for name in weights if "cls_preds" in name]:
            unused = torch.zeros_like(weights[name][0]) - 9 * name.endswith("bias")
            weights[name] = torch.stack([unused if row is None else weights[name][row] for row in rows])
        if names:
            architecture = Architecture(0.33, 0.25, True, len(rows))
            (network := architecture.build()).load_state_dict(weights)
            save_checkpoint(tmp_path / "teacher.pth", network, ModelInfo(architecture, names))
        else:
            torch.save({"model": weights}, tmp_path / "teacher.pth")
        return tmp_path / "teacher.pth"

    return save


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ((None, 0, 1, 2), [0, 1, 2, 3]),
        ((0, 1, 2), [1, 2, 3]),
        ((2, 0, 1), [3, 1, 2]),
        ((None, 2, 1, 0), [-1, 3, 2, 1]),
        ((1, None, None, 0, 2), [2, -1, -1, 1, 3]),
    ],
)
def test_a_nameless_teacher_teaches_in_the_order_that_the_data_shows(exp, rearranged, rows, labels):
    exp.merge(["teacher_check_images", str(IMAGES)])
    plan = planned(exp, teacher=rearranged(*rows))
    assert plan.teacher_labels == [labels] and plan.teacher_ap > 0.45 and "objectness" in plan.methods


@pytest.mark.parametrize("flag", ["checkpoint", "pretrained"])
def test_a_nameless_start_is_loaded_in_that_order(exp, rearranged, assets, flag):
    path = rearranged(2, 0, 1)
    given = ("pretrained", path) * (flag == "pretrained")
    run = built(exp, "width", 0.25, "depthwise", True, *given, checkpoint=None if given else path)
    original = load_checkpoint(assets / "weights/bccd_nano_best_ckpt.pth").weights["head.cls_preds.0.weight"]
    assert torch.equal(run.student.head.cls_preds[0].weight[1:], original)


@pytest.mark.slow
def test_the_order_holds_unscored_for_a_pruned_start_on_resuming_and_on_other_ranks(exp, rearranged, assets):
    exp.merge(["max_epoch", "1", "pretrained", str(assets / "weights/yolox_nano_coco.pth"), "depthwise", "True"])
    options = {"teacher": rearranged(2, 0, 1)}
    first, second = on_two_ranks(lambda world: planned(exp, **options, world=world))
    assert (first.start.name, first.start.classes) == (str(options["teacher"]), ("WBC", "Platelets", "RBC"))
    assert second.teacher_labels == [[3, 1, 2]]
    exp.merge(["pretrained", "None"])
    yd.train(exp, **options)
    assert planned(exp, **options, resume=True).teacher_labels == [[3, 1, 2]]


def test_names_that_contradict_the_data_stop_the_run_and_the_remedy_works(exp, rearranged):
    options = {"teacher": rearranged(2, 1, 0, names=BCCD)}
    with pytest.raises(UserError, match="its 'Platelets' finds the data's 'WBC'") as caught:
        built(exp, **options)
    exp.teacher_classes = ast.literal_eval(re.search(r"teacher_classes = (.*)", str(caught.value))[1])
    assert exp.teacher_classes == BCCD[::-1] and planned(exp, **options).teacher_labels == [[3, 2, 1]]


def test_an_order_that_the_data_shows_only_in_part_stops_the_run(exp, rearranged):
    with pytest.raises(UserError, match="does not show which output is Platelets"):
        built(exp, teacher=rearranged(2, None, None, 1))


def test_a_teacher_that_finds_nothing_stops_the_run_even_beside_a_good_one(exp, rearranged, tmp_path):
    exp.merge(["teacher_check_images", str(IMAGES)])
    with pytest.raises(UserError, match=r"scores only.*--legacy"):
        built(exp, teacher=rearranged(0, 1, 2), legacy=True)
    with pytest.raises(UserError, match=r"blind\.pth scores only"):
        built(exp, teacher=[rearranged(0, 1, 2), numbered_teacher(tmp_path / "blind.pth", BCCD)])
