"""No file takes an image, or labels, that belong to another."""

import shutil

import pytest

from tests.data.formats.forms import FORMS, coco_standard
from tests.support.scene import (
    CLASSES,
    SCENE,
    TRAIN,
    VAL,
    coco_document,
    counted,
    csv_text,
    draw,
    draw_all,
    expected,
    label_all,
    labelme_document,
    observed,
    voc_text,
    write,
)
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.errors import UserError

PLACES = {"a": "day1/0001", "b": "day1/0002", "e": "day2/0001", "d": "day2/0003"}
DAYS = [picture._replace(stem=PLACES[picture.stem]) for picture in SCENE if picture.stem in PLACES]
KEPT = [picture for picture in DAYS if picture.stem != "day2/0001"]


def bare(picture):
    return picture._replace(stem=picture.stem.partition("/")[2])


def each(root, pattern, content):
    for picture in DAYS:
        write(root / pattern.format(picture.stem), content(bare(picture)))


def csv_in_each_folder(root):
    for day in ("day1", "day2"):
        write(root / day / "_annotations.csv", csv_text([bare(p) for p in DAYS if p.stem.startswith(day)]))


def yolo_list(root):
    label_all(root, DAYS)
    write(root / "train.txt", "".join(f"{picture.stem}.jpg\n" for picture in DAYS))


WRITERS = {
    "voc": lambda root: each(root, "{}.xml", voc_text),
    "voc apart": lambda root: each(root, "Annotations/{}.xml", voc_text),
    "labelme": lambda root: each(root, "{}.json", labelme_document),
    "coco": lambda root: write(root / "boxes.json", coco_document(DAYS)),
    "coco with a stale prefix": lambda root: write(root / "boxes.json", coco_document(DAYS, name="D:\\old\\{}.jpg")),
    "csv": lambda root: write(root / "boxes.csv", csv_text(DAYS)),
    "csv in each folder": csv_in_each_folder,
    "yolo": lambda root: label_all(root, DAYS),
    "yolo list": yolo_list,
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_annotation_that_lost_its_image_does_not_take_a_namesake(name, tmp_path):
    WRITERS[name](tmp_path)
    draw_all(tmp_path, KEPT)
    dataset = open_dataset(tmp_path, classes=CLASSES)
    assert observed(dataset.split("train")) == expected(KEPT)
    assert counted(dataset, ("missing images", "label files with no image")) == 1


def test_nor_one_that_nobody_has_labelled(tmp_path):
    WRITERS["voc"](tmp_path)
    draw_all(tmp_path, KEPT)
    (tmp_path / "day1/0001.xml").unlink()
    assert observed(open_dataset(tmp_path).split("train")) == expected(KEPT[1:])


def test_an_image_that_lost_its_labels_does_not_take_a_namesake(tmp_path):
    draw_all(tmp_path / "photos", DAYS)
    label_all(tmp_path / "boxes", KEPT)
    wanted = [picture if picture in KEPT else picture._replace(objects=()) for picture in DAYS]
    assert observed(open_dataset(tmp_path, classes=CLASSES).split("train")) == expected(wanted)


def test_a_listed_background_image_does_not_take_the_xml_file_of_another_folder(tmp_path):
    each(tmp_path, "Annotations/{}.xml", voc_text)
    draw_all(tmp_path / "JPEGImages", DAYS)
    (tmp_path / "Annotations/day2/0001.xml").unlink()
    for split, day in (("train", "day1"), ("val", "day2")):
        write(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(p.stem for p in DAYS if p.stem.startswith(day)))
    assert observed(open_dataset(tmp_path).split("val")) == expected([DAYS[2], DAYS[3]._replace(objects=())])


def test_a_missing_image_does_not_take_the_one_with_another_suffix_that_has_its_own_entry(tmp_path):
    document = coco_document(SCENE)
    document["images"][1]["file_name"] = "a.png"
    draw_all(tmp_path, SCENE)
    table = open_dataset(write(tmp_path / "boxes.json", document)).split("train")
    assert observed(table) == expected([SCENE[0], *SCENE[2:]])


def test_a_split_whose_folder_is_gone_does_not_take_the_frames_of_another(tmp_path):
    shutil.rmtree(FORMS["coco_cvat_subsets_that_share_file_names"].write(tmp_path) / "images/Validation")
    with pytest.raises(UserError, match=r"Both frame_0.jpg of .*Validation.json and .*Train.json lead to"):
        open_dataset(tmp_path).for_evaluation()


def test_a_split_may_keep_its_own_images_in_the_folder_of_another(tmp_path):
    for image in coco_standard(tmp_path).glob("val2017/*"):
        image.rename(tmp_path / "train2017" / image.name)
    assert [observed(table) for table in open_dataset(tmp_path).for_training()] == [expected(TRAIN), expected(VAL)]


@pytest.mark.parametrize("images", [("images/a.jpg", "images/a.png"), ("train/a.jpg", "val/a.jpg")])
def test_one_label_file_does_not_serve_two_images(tmp_path, images):
    label_all(tmp_path / "labels", SCENE[:1])
    for image in images:
        draw(tmp_path / image, SCENE[0])
    with pytest.raises(UserError, match=r"lead to .*a.txt, which can belong to only one"):
        open_dataset(tmp_path, classes=CLASSES).split("train")


def test_two_lost_entries_do_not_share_one_image(tmp_path):
    write(tmp_path / "boxes.json", coco_document(DAYS))
    draw_all(tmp_path / "flat", map(bare, KEPT))
    with pytest.raises(UserError, match=r"Both day1/0001.jpg and day2/0001.jpg lead to"):
        open_dataset(tmp_path).split("train")


def test_two_copies_of_an_xml_file_make_one_image(tmp_path):
    for picture in SCENE:
        for folder in ("annotations", "images"):
            write(tmp_path / folder / f"{picture.stem}.xml", voc_text(picture))
    draw_all(tmp_path / "images", SCENE)
    dataset = open_dataset(tmp_path)
    assert observed(dataset.split("train")) == expected(SCENE)
    assert counted(dataset, "images listed more than once") == 6


def test_the_work_of_finding_frames_grows_with_their_number_and_not_its_square(tmp_path, monkeypatch):
    looks, split = [], Finder._split_into_folders
    monkeypatch.setattr(
        "yolox_distill.data.formats.pairing.folder_of", lambda p: looks.append(p) or p.rpartition("/")[0]
    )
    monkeypatch.setattr(Finder, "_split_into_folders", lambda *args: looks.append(args) or split(*args))
    frame, counts = draw(tmp_path / "frame.jpg", SCENE[0]), []
    for clips in (20, 200):
        for clip in range(clips):
            write(tmp_path / f"{clips}/Annotations/clip{clip}/a.xml", voc_text(SCENE[0]))
            (tmp_path / f"{clips}/Data/clip{clip}").mkdir(parents=True)
            shutil.copy(frame, tmp_path / f"{clips}/Data/clip{clip}/a.jpg")
        looks.clear()
        assert len(open_dataset(tmp_path / str(clips)).split("train")) == clips
        counts.append(len(looks))
    assert 9 * counts[0] < counts[1] < 11 * counts[0]


def test_labels_whose_whole_folder_of_images_is_gone_are_noted(tmp_path):
    label_all(tmp_path / "labels", DAYS)
    draw_all(tmp_path / "images", DAYS[:2])
    dataset = open_dataset(tmp_path, classes=CLASSES)
    assert observed(dataset.split("train")) == expected(DAYS[:2])
    assert counted(dataset, "label files with no image") == 2


def test_training_on_images_from_a_val_folder_is_noted(tmp_path):
    for picture in SCENE:
        write(tmp_path / f"annotations/{picture.stem}.xml", voc_text(picture))
        draw_all(tmp_path / picture.split, [picture])
    assert "found by name in the folder of another split: 2" in open_dataset(tmp_path).summary()
