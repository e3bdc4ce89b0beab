import json
from pathlib import Path

import pytest
from PIL import Image

from tests.data.formats.forms import coco_standard, voc_roboflow
from tests.support.photos import photo
from tests.support.plans import check_dataset
from tests.support.scene import (
    SCENE,
    TRAIN,
    VAL,
    coco_document,
    draw,
    draw_all,
    expected,
    observed,
    voc_text,
    write,
)
from yolox_distill.data import repair
from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.errors import UserError

BOX = [10, 5, 30, 25]


def from_boxes(root, boxes, name="cat"):
    """A dataset of one 80 x 40 image."""
    draw(root / "a.jpg", SCENE[0])
    return Dataset.from_records({"train": [("a.jpg", boxes, [name] * len(boxes))]}, root=root)


def from_names(root, names, label=lambda name: "cat"):
    root.mkdir(exist_ok=True)
    for name in names:
        draw(root / name, SCENE[0])
    return Dataset.from_records({"train": [(name, [BOX], [label(name)]) for name in names]}, root=root)


def file_names(table):
    return {Path(table.paths[image]).name for image in range(len(table))}


def test_the_summary_counts_images_and_boxes(tmp_path):
    rows = [line.split() for line in open_dataset(coco_standard(tmp_path)).summary().splitlines()[1:]]
    assert rows == [
        ["train", "val"],
        ["images", "4", "2"],
        ["without", "boxes", "1", "0"],
        ["boxes", "6", "3"],
        ["cat", "2", "1"],
        ["dog", "2", "1"],
        ["señal", "roja", "2", "1"],
    ]


def test_names_cannot_steer_the_terminal(tmp_path):
    assert "\n  \\x1b[2J{x}\\x08[red] " in from_boxes(tmp_path, [BOX], "\x1b[2J{x}\b[red]").summary()


def test_splits_go_by_their_aliases(tmp_path):
    dataset = open_dataset(coco_standard(tmp_path))
    assert dataset.split("Validation") is dataset.split("val2017") is dataset.for_evaluation()
    with pytest.raises(UserError, match=r"no 'test' split. Its splits are: train, val"):
        dataset.split("test")


def test_without_val_test_is_scored_and_chooses_nothing(tmp_path):
    (voc_roboflow(tmp_path) / "valid").rename(tmp_path / "test")
    dataset = open_dataset(tmp_path)
    train, val = dataset.for_training()
    assert observed(train) | observed(val) == expected(TRAIN) and len(train) + len(val) == len(TRAIN)
    assert observed(dataset.for_evaluation()) == expected(VAL)


def test_an_unlabelled_test_split_does_not_serve(tmp_path):
    draw_all(tmp_path, SCENE)
    write(tmp_path / "train.json", coco_document(TRAIN))
    write(tmp_path / "test.json", coco_document(VAL) | {"annotations": []})
    dataset = open_dataset(tmp_path)
    train, val = dataset.for_training()
    assert observed(train) | observed(val) == expected(TRAIN)
    assert "test: splits that cannot be used" in dataset.summary()


def test_the_held_out_share_is_the_same_wherever_and_however_the_images_are_listed(tmp_path, logged):
    names = [f"{index}.jpg" for index in range(100)]
    train, val = from_names(tmp_path / "here", names).for_training()
    assert (len(train), len(val)) == (85, 15)
    assert file_names(train) | file_names(val) == set(names)
    assert file_names(from_names(tmp_path / "there", names[::-1]).for_evaluation()) == file_names(val)
    assert "15 of its 100 training images are held out" in "".join(logged)


def test_copies_of_one_photo_are_held_out_together(tmp_path):
    names = [f"p{photo}_jpg.rf.{copy}.jpg" for photo in range(10) for copy in range(3)]
    train, val = from_names(tmp_path, names).for_training()
    assert len(val) in (6, 9)
    assert not {name[:2] for name in file_names(train)} & {name[:2] for name in file_names(val)}


def test_training_keeps_a_box_of_every_class(tmp_path):
    names = [f"{index}.jpg" for index in range(20)]
    train, _ = from_names(tmp_path, names, label=lambda name: "cat" if len(name) == 5 else name).for_training()
    assert len(set(train.labels)) == 11


def test_one_image_is_too_few_to_train_on(tmp_path):
    with pytest.raises(UserError, match="too few labelled photos"):
        from_boxes(tmp_path, [BOX]).for_training()


def test_boxes_are_repaired_and_each_repair_is_reported(tmp_path):
    dataset = from_boxes(tmp_path, [[-5, 10, 90, 30], [30, 25, 10, 5], [81, 0, 99, 9], [7, 7, 7, 9]])
    table = dataset.split("train")
    assert table.boxes.tolist() == [[0, 10, 80, 30], BOX, [7, 7, 7, 9]]
    assert table.areas.tolist() == [1600, 400, 0]
    assert {note.what: note.count for _, note in dataset.notes() if note.what.startswith("boxes")} == {
        "boxes wholly outside their image, skipped": 1,
        "boxes partly outside their image, clipped": 1,
        "boxes with swapped corners, put in order": 1,
        "boxes with no area, scored but not trained on": 1,
    }


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([], "has no boxes"),
        ([[0.1, 0.1, 0.5, 0.5]], "seem to be fractions of the image"),
        ([[100, 100, 200, 200]], "record 1: this box, like most, lies outside"),
        ([BOX] * 100_001, "100,001 boxes, and the limit is 100,000"),
        (BOX, "Record 1 of the train split is not"),
    ],
    ids=range(5),
)
def test_hopeless_boxes_are_refused(tmp_path, boxes, message):
    with pytest.raises(UserError, match=message):
        from_boxes(tmp_path, boxes).split("train")


def test_records_of_one_image_are_joined(tmp_path):
    draw_all(tmp_path, SCENE)
    rows = ((tmp_path / f"{p.stem}.jpg", [box], [name]) for p in VAL for name, *box in p.objects)
    assert observed(Dataset.from_records({"valid": rows}).for_evaluation()) == expected(VAL)


@pytest.mark.parametrize(
    ("declared", "stored", "orientation", "frame", "note"),
    [
        ((80, 40), (40, 80), 6, (40, 80), None),
        ((0, 0), (40, 80), 6, (40, 80), "no declared size"),
        ((80, 40), (80, 40), 6, (40, 80), "labelled without their EXIF rotation"),
        ((80, 40), (160, 80), 1, (40, 80), "resized since they were labelled"),
        ((80, 40), (32, 32), 1, (40, 80), "resized since they were labelled"),
        ((40, 80), (80, 40), 1, (40, 80), "declared sides are swapped"),
        ((40, 20), (80, 40), 1, (40, 80), "wrong declared size"),
    ],
)
def test_the_frame_is_the_one_the_boxes_were_drawn_in(tmp_path, declared, stored, orientation, frame, note):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", stored).save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path / "a.xml", voc_text(SCENE[0], size=declared))
    dataset = open_dataset(tmp_path)
    assert dataset.split("train").sizes.tolist() == [list(frame)]
    assert dataset.split("train").boxes.tolist() == [BOX, [40, 10, 80, 40]]
    assert note in dataset.summary() if note else not dataset.notes()


def test_one_wrong_size_among_the_spot_checks_has_every_file_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "SPOT_CHECKS", 2)
    document = coco_document(SCENE)
    for image in document["images"]:
        image.update(width=10, height=10)
    draw_all(tmp_path, SCENE)
    assert observed(open_dataset(write(tmp_path / "boxes.json", document)).split("train")) == expected(SCENE)


def test_a_few_unreadable_images_stay_and_many_stop_the_run(tmp_path):
    write(voc_roboflow(tmp_path) / "train/a.jpg", "not an image")
    dataset = open_dataset(tmp_path)
    assert len(dataset.split("train")) == 4
    assert "train: unreadable images, replaced in training and an error in scoring: 1" in dataset.summary()
    for stem in "bc":
        write(tmp_path / f"train/{stem}.jpg", "not an image")
    with pytest.raises(UserError, match=r"Most images .* are unreadable.*a.jpg"):
        open_dataset(tmp_path).split("train")


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "does not exist"), ("a.jpg", "is not a zip"), (".", "Found no annotations")],
)
def test_a_path_that_is_no_dataset_is_refused(tmp_path, name, message):
    draw_all(tmp_path, SCENE)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / name)


def test_the_check_finds_damaged_and_shared_images(tmp_path):
    coco_standard(tmp_path)
    for name, quality in (("train2017/a.jpg", 90), ("val2017/e.jpg", 50)):
        photo(0, (80, 40)).save(tmp_path / name, quality=quality)
    damaged = tmp_path / "train2017/d.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-60])
    report = check_dataset(open_dataset(tmp_path))
    result = json.loads(json.dumps(report.to_json()))
    assert (result["format"], result["classes"]) == ("coco", ["cat", "dog", "señal roja"])
    assert {name: (s["images"], s["boxes"]) for name, s in result["splits"].items()} == {
        "train": (4, 6),
        "val": (2, 3),
    }
    assert result["unreadable"] == [str(damaged)]
    assert result["duplicates"] == [
        {"train": str(tmp_path / "train2017/a.jpg"), "val": str(tmp_path / "val2017/e.jpg")}
    ]
    assert "Images that cannot be decoded: 1" in report.text()
