import ast
import json
import re

import pytest
import torch

from tests.support.builders import numbered_teacher
from tests.support.commands import CPU, assembled, exp_file
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.teacher_check import check_teacher
from yolox_distill.assembly.teachers import build_teacher, open_teachers
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.exp import Exp

IMAGES = 8


def loaded(path, classes, teacher_classes=None, **options):
    exp = Exp()
    exp.input_size, exp.teacher_classes = (64, 64), teacher_classes
    return build_teacher(open_teachers(exp, TrainOptions(teacher=path, **options)), exp, classes, CPU.device)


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
    run = assembled(tiny_exp, teacher=numbered_teacher(tmp_path / "t.pth", classes, named))
    assert list(run.model.losses) == ["backbone"]
    assert "Only features are distilled" in "".join(logged)


@pytest.fixture(scope="module")
def bccd(assets):
    return Evaluator(open_dataset(assets / "data" / "bccd").split("val"), (256, 256))


@pytest.fixture
def rearranged(assets, tmp_path):
    """The real teacher with its class outputs in another order; None is a class that it never saw."""

    def save(*rows):
        weights = load_checkpoint(assets / "weights" / "bccd_nano_best_ckpt.pth").weights
        for name in [name for name in weights if "cls_preds" in name]:
            unused = torch.zeros_like(weights[name][0]) - 5 * name.endswith("bias")
            weights[name] = torch.stack([unused if row is None else weights[name][row] for row in rows])
        torch.save({"model": weights}, tmp_path / "teacher.pth")
        return tmp_path / "teacher.pth"

    return save


def test_another_order_is_noticed_and_its_remedy_works(bccd, rearranged, logged):
    classes, path = bccd.annotations.classes, rearranged(2, 0, 1)
    assert check_teacher(loaded(path, classes), bccd, CPU, IMAGES) < 0.05
    remedy = ast.literal_eval(re.search(r"teacher_classes = (.*)", logged[-1])[1])
    assert remedy == ("WBC", "Platelets", "RBC")
    logged.clear()
    assert check_teacher(loaded(path, classes, remedy), bccd, CPU, IMAGES) > 0.45
    assert "WARNING" not in "".join(logged)


def test_a_teacher_that_finds_nothing_gets_a_loud_warning(bccd, rearranged, logged):
    assert check_teacher(loaded(rearranged(0, 1, 2), bccd.annotations.classes, legacy=True), bccd, CPU, IMAGES) < 0.05
    assert re.search(r"WARNING.*!!!.*scores only.*--legacy", logged[-1], re.S)


def test_a_teacher_from_a_roboflow_export_lines_up_with_that_export(bccd, rearranged, tmp_path):
    truth, folder = bccd.annotations.select(range(IMAGES)), tmp_path / "export" / "valid"
    images, boxes = [], []
    folder.mkdir(parents=True)
    for image in range(IMAGES):
        (folder / f"{image}.jpg").symlink_to(truth.paths[image])
        images.append({"id": image, "file_name": f"{image}.jpg"})
        for (x1, y1, x2, y2), label in zip(
            *(column[truth.rows(image)].tolist() for column in (truth.boxes, truth.labels)), strict=True
        ):
            boxes.append(
                {"id": len(boxes), "image_id": image, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(("cells", *truth.classes))]
    document = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "_annotations.coco.json").write_text(json.dumps(document))
    export = Evaluator(open_dataset(folder.parent).for_evaluation(), (256, 256))
    teacher = loaded(rearranged(None, 0, 1, 2), export.annotations.classes)
    assert teacher.knows_every_class and check_teacher(teacher, export, CPU, IMAGES) > 0.45


def test_on_data_without_the_unused_category_it_gets_the_remedy(bccd, rearranged, logged):
    classes, path = bccd.annotations.classes, rearranged(None, 0, 1, 2)
    assert check_teacher(loaded(path, classes), bccd, CPU, IMAGES) is None
    remedy = ast.literal_eval(re.search(r"teacher_classes = (.*)", logged[-1])[1])
    assert loaded(path, classes, remedy).labels == [-1, 0, 1, 2]
