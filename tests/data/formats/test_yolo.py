import shutil

import pytest

from tests.data.formats.forms import yolo_darknet, yolo_roboflow, yolo_ultralytics
from tests.support.scene import (
    CLASSES,
    SCENE,
    VAL,
    coco_document,
    draw,
    draw_all,
    expected,
    label_all,
    observed,
    write,
)
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

ROW = "1 0.5 0.5 0.25 0.5\n"  # 30, 10, 50, 30 in the 80 x 40 picture


def opened(root, rows=ROW, settings="names: [cat, dog]", **options):
    draw(root / "images/a.jpg", SCENE[0])
    write(root / "labels/a.txt", rows)
    if settings:
        write(root / "data.yaml", f"train: images\n{settings}\n")
    return open_dataset(root, **options)


def test_names_that_look_like_other_yaml_types_stay_text(tmp_path):
    assert opened(tmp_path, settings="names: [no, 007, null, 1.10]").classes == ("no", "007", "null", "1.10")


def test_a_python_tag_is_not_run(tmp_path):
    settings = f"names: [cat, dog]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    assert opened(tmp_path, settings=settings).classes == ("cat", "dog")
    assert not (tmp_path / "ran").exists()


def test_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"k{level + 1}: &k{level + 1} [{f'*k{level}, ' * 9}]\n" for level in range(30))
    assert opened(tmp_path, settings=f"names: &k0 [cat, dog]\n{levels}").classes == ("cat", "dog")
    with pytest.raises(UserError, match="'names' has to be a list of names"):
        opened(tmp_path, settings=f"k0: &k0 [cat]\n{levels}names: *k30")


def test_without_names_classes_are_numbered_or_taken_as_given(tmp_path):
    assert opened(tmp_path, settings=None).classes == ("0", "1")
    assert opened(tmp_path, settings=None, classes=["x", "y", "z"]).split("train").labels.tolist() == [1]
    assert opened(tmp_path, settings="nc: 3").classes == ("0", "1", "2")


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    dataset = opened(tmp_path, ROW.strip() + " 0.1 0.1 2 0.9 0.9 2", "names: [cat, dog]\nkpt_shape: [2, 3]")
    assert dataset.split("train").boxes.tolist() == [[30, 10, 50, 30]]


def test_a_crowded_image_keeps_all_its_boxes_even_one_with_no_area(tmp_path):
    rows = "".join(f"1 {(200 + shift) / 800} 0.5 0.25 0.5\n" for shift in range(300))
    boxes = opened(tmp_path, rows + "0 0.5 0.5 0 0").split("train").boxes
    assert boxes[:300, 0].tolist() == pytest.approx([10 + shift / 10 for shift in range(300)])
    assert boxes[300:].tolist() == [[40, 20, 40, 20]]


def test_what_is_absent_is_reported(tmp_path):
    summary = open_dataset(yolo_ultralytics(tmp_path / "one")).summary()
    assert "images with no label file, used as background: 1" in summary
    assert "label files with no image, skipped: 1" in summary
    assert "absent or empty, skipped: 1 (first: test/images)" in open_dataset(yolo_roboflow(tmp_path / "two")).summary()


def test_roboflow_paths_do_not_reach_a_neighbouring_export(tmp_path):
    draw(tmp_path / "valid/images/other.jpg", SCENE[0])
    draw(tmp_path / "test/images/other.jpg", SCENE[0])
    dataset = open_dataset(yolo_roboflow(tmp_path / "export"))
    assert dataset.split_names == ("train", "val")
    assert observed(dataset.split("val")) == expected(VAL)


def test_an_absent_train_folder_is_named_when_training(tmp_path):
    shutil.rmtree(yolo_roboflow(tmp_path) / "train")
    with pytest.raises(UserError, match=r"(?s)no train split.*train/images"):
        open_dataset(tmp_path).for_training()


def test_a_list_whose_images_are_gone_is_refused(tmp_path):
    for image in yolo_darknet(tmp_path).glob("obj/[abc].jpg"):
        image.unlink()
    with pytest.raises(UserError, match=r"3 of the 4 images .* are missing.*a.jpg in .*train.txt"):
        open_dataset(tmp_path).for_training()


def test_the_yaml_file_wins_over_another_format_which_is_reported(tmp_path):
    write(yolo_ultralytics(tmp_path) / "annotations/instances_val.json", coco_document(VAL))
    dataset = open_dataset(tmp_path)
    assert dataset.format == "yolo"
    assert "annotation files of another format, not read: 1" in dataset.summary()


def test_two_different_yaml_files_are_not_guessed_between(tmp_path):
    write(tmp_path / "other.yaml", "train: images\nnames: [x, y]")
    with pytest.raises(UserError, match=r"Both .*data.yaml and .*other.yaml describe a dataset"):
        opened(tmp_path)


def test_a_link_back_up_the_tree_is_not_followed(tmp_path):
    (yolo_ultralytics(tmp_path) / "images/val/up").symlink_to(tmp_path)
    assert observed(open_dataset(tmp_path).split("val")) == expected(VAL)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.2 0.2", "class 2 is not in the class list"),
        ("0.5 0.5 0.2 0.2 1", "a class is a whole number from 0, not 0.5"),
        ("cat 0.5 0.5 0.2 0.2", "'cat' is not a number"),
        (";;;;", "';;;;' is not a number"),
        ("0 0.5 0.5 0.2", "a row is 'class x y width height'.* 4 fields"),
        ("0,0,5,0,5,0,2,0,2", "YOLO coordinates run from 0 to 1"),
        ("0 40 20 10 10", "YOLO coordinates run from 0 to 1, but 40 is here"),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.txt, line 3: {message}"):
        opened(tmp_path, f"{ROW}\n{row}").split("train")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("nc: 3\nnames: [cat, dog]", "'nc' is 3, but 'names' has 2"),
        ("names: [cat, dog]\n\tval: x", "data.yaml, line 3: this is not valid YAML"),
        ("names:\n  0: cat\n  0: dog\n  1: bird", "line 4: .*the key '0' is repeated"),
        ("names: [[cat]]", "'names' has to be a list of names"),
        ("names: " + "[" * 600, "nests too deeply"),
    ],
    ids=range(5),
)
def test_a_faulty_description_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, settings=settings)


def test_labels_named_like_splits_are_not_taken_for_lists(tmp_path):
    pictures = [picture._replace(stem=f"{picture.split}{index}") for index, picture in enumerate(SCENE)]
    draw_all(tmp_path / "images", pictures)
    label_all(tmp_path / "labels", pictures)
    assert observed(open_dataset(tmp_path, classes=CLASSES).split("train")) == expected(SCENE)


@pytest.mark.parametrize("keypoints", ["0.45 0.3 2 0.5 0.55 2", "0.45 0.3 1 0 0 0 0.5 0.6 2"])
def test_visibility_flags_show_keypoints_without_kpt_shape(tmp_path, keypoints):
    assert opened(tmp_path, f"{ROW.strip()} {keypoints}").split("train").boxes.tolist() == [[30, 10, 50, 30]]


def test_keypoints_without_flags_stop_the_run_until_the_yaml_file_says_what_they_are(tmp_path):
    row = f"{ROW.strip()} 0.6 0.3 0.4 0.7 0.4 0.3 0.6 0.7"
    with pytest.raises(UserError, match=r"a.txt, line 1: .*Add 'kpt_shape: \[4, 2\]'"):
        opened(tmp_path, row).split("train")
    assert opened(tmp_path, row, "names: [cat, dog]\ntask: segment").split("train").boxes.tolist() == [[20, 12, 48, 28]]


def test_a_small_rotated_box_is_not_taken_for_keypoints(tmp_path):
    boxes = opened(tmp_path, "1 0.5 0.4 0.55 0.5 0.5 0.6 0.45 0.5").split("train").boxes
    assert boxes.tolist() == [[36, 16, 44, 24]]


@pytest.mark.parametrize(
    "paths",
    [
        "path: datasets/pets\ntrain: images/train\nval: images/val",
        "path: pets\ntrain: images/train\nval: images/val",
        "train: datasets/pets/images/train\nval: ./datasets/pets/images/val",
    ],
)
def test_paths_may_start_at_the_working_folder(tmp_path, monkeypatch, paths):
    (yolo_ultralytics(tmp_path / "datasets/pets") / "pets.yml").unlink()
    monkeypatch.chdir(tmp_path)
    dataset = open_dataset(write(tmp_path / "configs/pets.yaml", f"{paths}\nnames: {list(CLASSES)}"))
    assert (len(dataset.split("train")), observed(dataset.split("val"))) == (4, expected(VAL))
    assert "paths start at the working folder" in dataset.summary()


def test_the_folder_of_the_yaml_file_goes_before_the_working_folder(tmp_path, monkeypatch):
    draw(tmp_path / "images/val/other.jpg", SCENE[0])
    monkeypatch.chdir(tmp_path)
    file = yolo_ultralytics(tmp_path / "pets") / "pets.yml"
    for path in (".", "/gone"):
        write(file, f"path: {path}\ntrain: images/train\nval: images/val\nnames: {list(CLASSES)}")
        assert observed(open_dataset(file).split("val")) == expected(VAL)


def test_images_of_rare_formats_are_read_or_named(tmp_path):
    label_all(tmp_path, SCENE)
    for picture, suffix in zip(SCENE, ["jp2", "mpo", "jpg", "jpg", "jpg"], strict=False):
        draw(tmp_path / f"{picture.stem}.{suffix}", picture)
    for name in ("e.HEIC", "f.heic"):  # e has a converted copy
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    dataset = open_dataset(tmp_path, classes=CLASSES)
    assert len(dataset.split("train")) == 6
    assert observed(dataset.split("train").select(range(5))) == expected(SCENE[:5])
    assert "f.heic: it is a HEIC file" in dataset.summary()


def test_a_label_list_names_the_classes_where_nothing_else_does(tmp_path):
    write(tmp_path / "label_list.txt", "pallet\ncrate\n")
    assert opened(tmp_path, settings=None).classes == ("pallet", "crate")
