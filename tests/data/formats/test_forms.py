import pickle
import re
import unicodedata

import pytest

from tests.data.formats.forms import FORMS
from tests.support.scene import SCENE, TRAIN, VAL, expected, observed
from yolox_distill.data.dataset import open_dataset

TEXT_SUFFIXES = (".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".csv")
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "upper-case suffixes": lambda text: text.replace(".jpg", ".JPG").encode(),
}


def assert_is_the_scene(path, form):
    dataset = open_dataset(path)
    assert (dataset.format, dataset.classes) == (form.format, form.classes)
    wanted = {"train": TRAIN, "val": VAL} if form.has_splits else {"train": SCENE}
    assert dataset.split_names == tuple(wanted)
    for split, pictures in wanted.items():
        assert observed(dataset.split(split)) == expected(pictures)
    return dataset


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_scene_with_every_file_followed_and_left_untouched(name, tmp_path):
    path = FORMS[name].write(tmp_path / "données [1]")
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    dataset = assert_is_the_scene(path, FORMS[name])
    train, val = pickle.loads(pickle.dumps(dataset.for_training()))
    assert pickle.loads(pickle.dumps(dataset)).summary() == dataset.summary()
    assert observed(train) | observed(val) == expected(SCENE)
    assert re.search(r"\n  señal roja +[23]", dataset.summary())
    assert "not followed" not in dataset.summary()
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("variant", SAVED_AS)
@pytest.mark.parametrize(
    "name",
    [
        "coco_fiftyone",
        "voc_cvat",
        "yolo_ultralytics",
        "yolo_darknet",
        "labelme_with_lists",
        "csv_roboflow",
        "named_kitti",
        "list_roboflow",
    ],
)
def test_files_saved_another_way_give_the_scene(name, variant, tmp_path):
    path = FORMS[name].write(tmp_path)
    for file in tmp_path.rglob("*.*"):
        if file.suffix in TEXT_SUFFIXES:
            file.write_bytes(SAVED_AS[variant](file.read_text("utf-8")))
    assert_is_the_scene(path, FORMS[name])


@pytest.mark.parametrize("name", ["coco_standard", "voc_devkit", "yolo_ultralytics", "yolo_darknet"])
def test_files_and_folders_in_upper_case_give_the_scene(name, tmp_path):
    path = FORMS[name].write(tmp_path)
    for file in sorted(tmp_path.rglob("*"), reverse=True):
        file.rename(file.with_name(file.name.upper()))
    assert_is_the_scene(path, FORMS[name])


@pytest.mark.parametrize("name", ["coco_labelme", "voc_roboflow", "yolo_roboflow"])
def test_given_classes_set_the_order(name, tmp_path):
    classes = ("extra", "señal roja", "dog", "cat")
    table = open_dataset(FORMS[name].write(tmp_path), classes=classes).split("val")
    assert table.classes == classes
    assert observed(table) == expected(VAL)


@pytest.mark.parametrize(
    ("name", "format", "classes", "counts"),
    [
        ("bccd", "voc", 3, {"train": (205, 2805), "val": (87, 1138), "test": (72, 945)}),
        ("coco128", "yolo", 80, {"val": (128, 898)}),
        ("coco50", "coco", 80, {"train": (50, 470)}),
    ],
)
def test_real_datasets_have_their_published_counts(assets, name, format, classes, counts):
    dataset = open_dataset(assets / "data" / name)
    assert (dataset.format, len(dataset.classes)) == (format, classes)
    assert {split: (len(table), len(table.boxes)) for split, table in dataset.tables().items()} == counts
