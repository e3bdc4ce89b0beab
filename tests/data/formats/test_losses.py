"""A dataset that has lost much of its labels or images stops the run, and real backgrounds do not."""

import os
import shutil
from pathlib import Path

import pytest

from tests.data.formats.forms import yolo_roboflow, yolo_ultralytics
from tests.support.scene import SCENE, coco_document, draw_all, label_all, labelme_document, voc_text, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

PICTURES = [SCENE[0]._replace(stem=f"{number:02}") for number in range(32)]


def yolo(root, labelled):
    label_all(root / "labels", labelled)


def yolo_list(root, labelled):
    yolo(root, labelled)
    write(root / "train.txt", "".join(f"images/{picture.stem}.jpg\n" for picture in PICTURES))


def listed(suffix, content):
    def write_files(root, labelled):
        write(root / "ImageSets/Main/train.txt", "".join(f"{picture.stem}\n" for picture in PICTURES))
        for picture in labelled:
            write(root / f"Annotations/{picture.stem}.{suffix}", content(picture))

    return write_files


@pytest.mark.parametrize(
    "label",
    [yolo, yolo_list, listed("xml", voc_text), listed("json", labelme_document), listed("txt", lambda _: "a 1 2 9 9")],
)
def test_few_label_files_stop_the_run_and_a_minority_without_is_background(tmp_path, label):
    draw_all(tmp_path / "images", PICTURES)
    label(tmp_path, PICTURES[:2])
    with pytest.raises(UserError, match=r"30 of the 32 images .* have no label file, the first being .*02.jpg"):
        open_dataset(tmp_path).split("train")
    label(tmp_path, PICTURES[:20])
    table = open_dataset(tmp_path).split("train")
    assert (len(table), len(set(table.owners))) == (32, 20)


@pytest.mark.parametrize("name", ["{}.jpg", "backgrounds/{}.jpg", "Hard negatives/{}.jpg", "bg_{}.jpg"])
def test_any_number_of_backgrounds_may_have_empty_files_or_be_called_so(tmp_path, name):
    draw_all(tmp_path / "images", PICTURES[:2])
    draw_all(tmp_path / "images", PICTURES[2:], name)
    empty = [picture._replace(objects=()) for picture in PICTURES[2:] if name == "{}.jpg"]
    yolo(tmp_path, PICTURES[:2] + empty)
    table = open_dataset(tmp_path).split("train")
    assert (len(table), len(table.boxes)) == (32, 4)


def test_a_word_that_the_labelled_images_share_declares_nothing(tmp_path):
    draw_all(tmp_path / "white background/images", PICTURES)
    yolo(tmp_path / "white background", PICTURES[:2])
    with pytest.raises(UserError, match="30 of the 32 images"):
        open_dataset(tmp_path).split("train")


def test_labels_whose_names_have_come_apart_from_their_images_stop_the_run(tmp_path):
    draw_all(tmp_path / "images", PICTURES)
    yolo(tmp_path, PICTURES[:20] + [picture._replace(stem=f"old {picture.stem}") for picture in PICTURES[20:]])
    with pytest.raises(UserError, match=r"(?s)12 of the 32 images.*label files with no image, skipped: 12"):
        open_dataset(tmp_path).split("train")


@pytest.mark.parametrize(
    ("harm", "message"),
    [(Path.unlink, "6 of the 32 images .* are missing"), (lambda file: write(file, ""), "At least 6 images")],
)
def test_losing_many_images_stops_the_run(tmp_path, harm, message):
    draw_all(tmp_path, PICTURES)
    write(tmp_path / "boxes.json", coco_document(PICTURES))
    for number in range(5):
        harm(tmp_path / f"{number:02}.jpg")
    assert "images" in open_dataset(tmp_path).summary().splitlines()[-1]
    harm(tmp_path / "05.jpg")
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path).split("train")


def test_many_masks_without_a_box_stop_the_run(tmp_path):
    document = coco_document(SCENE)
    for entry in document["annotations"][:6]:
        entry.update(bbox=None, segmentation={"counts": "0", "size": [40, 80]})
    draw_all(tmp_path, SCENE)
    with pytest.raises(UserError, match=r"annotations\[0\]: this object has no box, and 6 such"):
        open_dataset(write(tmp_path / "boxes.json", document)).split("train")


@pytest.mark.parametrize(
    ("folder", "stops"), [("images/train/more", True), ("labels/train", True), ("runs", False), ("lost+found", False)]
)
def test_a_folder_of_the_data_that_cannot_be_listed_stops_the_run(tmp_path, monkeypatch, folder, stops):
    (yolo_ultralytics(tmp_path) / folder).mkdir(exist_ok=True)
    scandir = os.scandir

    def forbidding(path):
        if path == tmp_path / folder:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", forbidding)
    if stops:
        with pytest.raises(UserError, match=f"Cannot list the folder .*{folder}: Permission denied"):
            open_dataset(tmp_path / "pets.yml").split("train")
    else:
        assert len(open_dataset(tmp_path / "pets.yml").split("train")) == 4


def test_half_of_a_declared_split_may_not_be_absent(tmp_path):
    file = yolo_ultralytics(tmp_path) / "pets.yml"
    write(file, file.read_text("utf-8").replace("images/train", "[images/train, images/night]"))
    with pytest.raises(UserError, match="'images/night', named for train, is not in"):
        open_dataset(tmp_path)


def test_a_declared_split_that_lies_elsewhere_is_not_passed_over(tmp_path):
    shutil.move(yolo_roboflow(tmp_path) / "valid", tmp_path / "val")
    with pytest.raises(UserError, match=r"'valid/images', named for val, .* Did you mean .*val/images"):
        open_dataset(tmp_path)
