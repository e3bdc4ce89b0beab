import pytest

from tests.data.formats.forms import FORMS, coco_standard
from tests.support.scene import CLASSES, SCENE, TRAIN, VAL, coco_document, counted, draw_all, expected, observed, write
from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.data.relabelling import mapped_names
from yolox_distill.errors import UserError

MAP = {"cat": "pet", "Dog": "pet", "señal roja": None}


def pets(pictures):
    boxes = ([("pet", *box) for name, *box in picture.objects if name != "señal roja"] for picture in pictures)
    return expected([picture._replace(objects=own) for picture, own in zip(pictures, boxes, strict=True)])


def records(pictures):
    return [(f"{p.stem}.jpg", [box for _, *box in p.objects], [name for name, *_ in p.objects]) for p in pictures]


def with_marks(root, **marks):
    draw_all(root, SCENE)
    for split, pictures in {"train": TRAIN, "val": VAL}.items():
        document = coco_document(pictures)
        for entry in document["annotations"]:
            entry.update(marks.get(("cat", "dog", "sign")[entry["category_id"] - 1], {}))
        write(root / f"{split}.json", document)
    return open_dataset(root)


@pytest.mark.parametrize("name", ["coco_labelme", "voc_roboflow", "yolo_roboflow", "csv_roboflow"])
def test_a_class_map_holds_alike_in_every_split_and_leaves_the_original(tmp_path, name):
    original = open_dataset(FORMS[name].write(tmp_path))
    original.for_training()
    dataset = original.relabelled(MAP)
    assert dataset.classes == ("pet",)
    assert [observed(table) for table in dataset.for_training()] == [pets(TRAIN), pets(VAL)]
    assert counted(dataset, "boxes dropped or merged by class_map") == 3
    assert observed(original.for_evaluation()) == expected(VAL)


@pytest.mark.parametrize("opened_with", [None, ["extra", "pet"]])
def test_the_given_classes_name_the_mapped_ones(tmp_path, opened_with):
    draw_all(tmp_path, SCENE)
    dataset = Dataset.from_records({"train": records(SCENE)}, root=tmp_path, classes=opened_with)
    train, val = dataset.relabelled(MAP, classes=["extra", "pet"]).for_training()
    assert (train.classes, set(train.labels)) == (("extra", "pet"), {1})
    assert observed(train) | observed(val) == pets(SCENE)


def test_classes_that_are_not_named_stay_and_names_may_be_swapped(tmp_path):
    dataset = open_dataset(coco_standard(tmp_path)).relabelled({"cat": "dog", "dog": "cat"})
    assert dataset.classes == ("dog", "cat", "señal roja")
    assert observed(dataset.split("val"))[220][1] == [("dog", 5, 20, 45, 90)]
    assert mapped_names(["car", "dog", "señal roja"], MAP) == ["car", "pet", None]


def test_an_object_labelled_in_two_merged_classes_counts_once(tmp_path):
    draw_all(tmp_path, SCENE[:1])
    dataset = Dataset.from_records({"train": [("a.jpg", [[1, 2, 9, 9]] * 2, ["cat", "dog"])]}, root=tmp_path)
    assert dataset.relabelled({"cat": "dog"}).split("train").boxes.tolist() == [[1, 2, 9, 9]]


@pytest.mark.parametrize(
    ("class_map", "classes", "message"),
    [
        ({"dogs": None}, None, "class_map names 'dogs', which is not a class of the data. Did you mean 'dog'"),
        (dict.fromkeys(CLASSES), None, "drops every class"),
        ({"cat": ["a"]}, None, "Give it one name, or None"),
        ({"cat": "pet"}, ["pet", "dog"], "boxes of 'señal roja' after class_map, and class_names lacks it"),
    ],
)
def test_a_faulty_class_map_is_refused(tmp_path, class_map, classes, message):
    with pytest.raises(UserError, match=message):
        open_dataset(coco_standard(tmp_path)).relabelled(class_map, classes=classes).for_training()


def test_a_subset_of_the_classes_is_told_of_class_map(tmp_path):
    with pytest.raises(UserError, match=r"the setting class_map, as in \{'señal roja': None\}"):
        open_dataset(coco_standard(tmp_path), classes=["cat", "dog"]).for_training()


def test_crowds_alone_stop_training_until_they_are_used_as_boxes(tmp_path):
    dataset = with_marks(tmp_path, cat={"iscrowd": 1}, dog={"iscrowd": 1}, sign={"ignore": 1})
    for use, outcome in ((dataset.for_training, "learn from"), (dataset.for_evaluation, "score")):
        with pytest.raises(UserError, match=f"nothing to {outcome}.*set use_crowds True"):
            use()
    dataset = dataset.relabelled(None, use_crowds=True)
    for table in dataset.for_training():
        assert table.crowd.tolist() == (table.labels == 2).tolist()  # a region to ignore stays one
    assert (counted(dataset, "crowd regions, used as ordinary"), counted(dataset, "crowd regions, neither")) == (6, 0)


def test_a_class_of_crowds_alone_is_noted_and_regions_to_ignore_are_counted_apart(tmp_path):
    dataset = with_marks(tmp_path, cat={"iscrowd": 1}, dog={"ignore": 1})
    assert "only as crowds, which stops training unless use_crowds is set: 1 (first: cat)" in dataset.summary()
    rows = [line.split() for line in dataset.summary().splitlines()]
    assert ["boxes", "4", "2"] in rows and ["ignore", "regions", "2", "1"] in rows


def test_a_label_that_the_datas_class_file_lacks_can_be_dropped(tmp_path):
    write(FORMS["labelme_with_lists"].write(tmp_path) / "labels.txt", "dog\ncat\n")
    dataset = open_dataset(tmp_path).relabelled(MAP)
    assert [observed(table) for table in dataset.for_training()] == [pets(TRAIN), pets(VAL)]
