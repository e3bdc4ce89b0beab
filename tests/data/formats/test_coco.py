import pytest

from tests.data.formats.forms import coco_roboflow, coco_standard
from tests.support.scene import (
    CLASSES,
    SCENE,
    TRAIN,
    VAL,
    coco_document,
    draw_all,
    expected,
    observed,
    write,
)
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError


def opened(root, document, **options):
    draw_all(root, SCENE)
    return open_dataset(write(root / "boxes.json", document), **options)


def test_crowds_and_areas_are_kept_as_given(tmp_path):
    document = coco_document(SCENE)
    document["annotations"][0].update(iscrowd=True, area=12.5)  # the last image's only box
    table = opened(tmp_path, document).split("train")
    assert table.crowd.tolist() == [False] * 8 + [True]
    assert table.areas[-1] == 12.5


def test_a_parent_category_named_like_its_child_keeps_its_place(tmp_path):
    document = coco_document(SCENE)
    document["categories"].append({"id": 0, "name": "cat", "supercategory": "none"})
    dataset = opened(tmp_path, document)
    assert dataset.classes == ("cat (0)", *CLASSES)
    assert observed(dataset.split("train")) == expected(SCENE)


def test_a_class_that_only_val_has_comes_last_and_is_reported(tmp_path):
    draw_all(tmp_path, SCENE)
    write(tmp_path / "train.json", coco_document(TRAIN[:1], {"dog": 5, "cat": 6}))
    write(tmp_path / "val.json", coco_document(VAL, {"señal roja": 0, "cat": 1, "dog": 2}))
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("dog", "cat", "señal roja")
    assert "classes with boxes in val but none in train: 1 (first: señal roja)" in dataset.summary()


def test_evaluation_takes_only_the_categories_from_the_train_file(tmp_path):
    file = coco_standard(tmp_path) / "annotations/instances_train2017.json"
    file.write_bytes(file.read_bytes().replace(b'"bbox"', b"bbox"))
    dataset = open_dataset(tmp_path)
    assert observed(dataset.for_evaluation()) == expected(VAL)
    with pytest.raises(UserError, match=r"instances_train2017.json, line \d+, column \d+: this is not valid JSON"):
        dataset.for_training()


def test_named_files_find_their_images_in_the_2017_folders(tmp_path):
    for split, name, pictures in [("train", "first.json", TRAIN), ("val", "second.json", VAL)]:
        frames = [picture._replace(stem=str(index)) for index, picture in enumerate(pictures)]
        write(tmp_path / "annotations" / name, coco_document(frames))
        draw_all(tmp_path / f"{split}2017", frames)
    with pytest.raises(UserError, match=r"Both .*first.json and .*second.json could be the train split"):
        open_dataset(tmp_path)
    files = {"train": "first.json", "val": str(tmp_path / "annotations/second.json")}
    train, val = open_dataset(tmp_path, annotation_files=files).for_training()
    assert (observed(train), observed(val)) == (expected(TRAIN), expected(VAL))
    with pytest.raises(UserError, match=r"train_ann is 'frist.json'.*Did you mean 'first.json'"):
        open_dataset(tmp_path, annotation_files={"train": "frist.json"})


def test_the_train_file_named_for_val_too_can_be_scored_but_not_trained_on(tmp_path):
    dataset = open_dataset(coco_standard(tmp_path), annotation_files={"val": "instances_train2017.json"})
    assert observed(dataset.for_evaluation()) == expected(TRAIN)
    with pytest.raises(UserError, match="Every training image is also a val image"):
        dataset.for_training()


@pytest.mark.parametrize("path", ["valid", "valid/_annotations.coco.json"])
def test_one_split_of_an_export_is_evaluated_whole(tmp_path, path):
    dataset = open_dataset(coco_roboflow(tmp_path) / path)
    assert dataset.split_names == ("val",)
    assert observed(dataset.for_evaluation()) == expected(VAL)


def test_a_folder_that_is_merely_called_test_can_be_trained_on(tmp_path):
    assert opened(tmp_path / "test", coco_document(SCENE)).split_names == ("train",)


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    coco_standard(tmp_path)
    (tmp_path / "train2017/a.jpg").rename(tmp_path / "val2017/a.jpg")
    dataset = open_dataset(tmp_path)
    assert observed(dataset.split("train")) == expected(TRAIN[1:])
    assert "train: missing images, skipped: 1 (first: a.jpg)" in dataset.summary()
    assert "train: boxes of missing images, skipped: 2" in dataset.summary()


def test_two_candidates_for_an_image_are_not_guessed_between(tmp_path):
    write(tmp_path / "boxes.json", coco_document(SCENE))
    draw_all(tmp_path / "monday", SCENE)
    draw_all(tmp_path / "tuesday", SCENE[:1])
    with pytest.raises(UserError, match=r"'a.jpg' could be .*monday.* or .*tuesday"):
        open_dataset(tmp_path).split("train")


def test_an_emptied_val_file_is_reported_not_passed_over(tmp_path):
    draw_all(tmp_path, SCENE)
    write(tmp_path / "train.json", coco_document(TRAIN))
    write(tmp_path / "val.json", "")
    with pytest.raises(UserError, match=r"val.json, line 1.*not valid JSON"):
        open_dataset(tmp_path)


def test_stray_annotations_are_counted(tmp_path):
    document = coco_document(SCENE)
    document["annotations"] += [{"image_id": 77, "bbox": [1, 1, 2, 2]}, {"image_id": 0, "bbox": []}]
    dataset = opened(tmp_path, document)
    assert observed(dataset.split("train")) == expected(SCENE)
    assert "annotations of images that are not listed, skipped: 1" in dataset.summary()
    assert f"no box, skipped: 1 (first: {tmp_path / 'boxes.json'}, annotations[10])" in dataset.summary()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"category_id": 9}, r"annotations\[1\]: the category_id 9 is not among"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\]: 'bbox' has to be"),
        ("annotations", {"bbox": [1, 2, None, 4]}, r"annotations\[1\]: a box needs four finite numbers"),
        ("annotations", {"bbox": [1, 2, "wide", 4]}, r"annotations\[1\]: 'wide' is not a number"),
        ("annotations", {"iscrowd": "maybe"}, r"annotations\[1\]: 'maybe' is neither 0 nor 1"),
        ("images", {"id": 0}, r"images\[1\]: 'b.jpg' has the id of an earlier image"),
        ("images", {"file_name": None}, r"images\[1\]: an image needs"),
        ("images", {"width": 10**6, "height": 10**6}, r"b.jpg more than 150,000,000 pixels"),
        ("categories", {"id": 1}, r"categories\[1\]: 'dog' has the id of 'cat'"),
    ],
)
def test_a_fault_is_refused_with_its_place(tmp_path, key, change, message):
    document = coco_document(SCENE)
    document[key][1].update(change)
    with pytest.raises(UserError, match=message):
        opened(tmp_path, document).split("train")


def test_endless_nesting_is_refused(tmp_path):
    with pytest.raises(UserError, match="nests too deeply"):
        opened(tmp_path, '{"images": ' + "[" * 200_000)


def test_a_file_without_a_split_means_the_images_beside_it_and_not_their_namesakes_in_train(tmp_path):
    draw_all(tmp_path / "train", SCENE)
    paths = opened(tmp_path, coco_document(SCENE)).split("train").paths
    assert not [paths[image] for image in range(len(paths)) if paths[image].startswith(str(tmp_path / "train"))]


def test_model_labels_are_named_as_such(tmp_path):
    assert "model-labelled" in opened(tmp_path, coco_document(SCENE) | {"info": {"model_labelled": True}}).summary()


def test_a_stock_file_name_on_a_roboflow_export_gets_the_file_of_its_split_and_a_remedy(tmp_path):
    with pytest.raises(UserError, match=r"valid/_annotations.coco.json.* Remove train_ann, val_ann") as caught:
        open_dataset(coco_roboflow(tmp_path), annotation_files={"val": "instances_val2017.json"})
    assert str(caught.value).count("_annotations.coco.json") == 1
    dataset = open_dataset(tmp_path, annotation_files=dict.fromkeys(["train", "val"], "_annotations.coco.json"))
    assert [observed(table) for table in dataset.for_training()] == [expected(TRAIN), expected(VAL)]
