"""Files that are not read are named: a tool's own format, a list of a split, a list of classes."""

import pytest

from tests.data.formats.forms import FORMS, NAMES
from tests.support.scene import SCENE, draw_all, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

CVAT = '<?xml version="1.0"?>\n<annotations><version>1.1</version><image name="a.jpg"><box/></image></annotations>'


def unfollowed(path):
    return [note.example for _, note in open_dataset(path).notes() if "not followed" in note.what]


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "annotations.xml",
            CVAT,
            'annotations.xml is CVAT\'s own XML, which is not read. In CVAT, export as "COCO 1.0"',
        ),
        ("export.json", [{"annotations": [{"result": [{"from_name": "label"}]}]}], "Label Studio's own JSON"),
        ("default.json", {"categories": {"label": {}}, "items": [{"annotations": []}]}, "Datumaro's JSON"),
        ("boxes.json", [{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}], "Create ML's JSON"),
    ],
    ids=range(4),
)
def test_a_tools_own_format_is_named(tmp_path, name, content, message, as_file):
    draw_all(tmp_path / "images", SCENE)
    file = write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        open_dataset(file if as_file else tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("coco_label_studio", "val.txt", "e.webp\nf.webp\n"),
        ("coco_standard", "classes.txt", "dog\ncat\n"),
        ("coco_standard", "data.yaml", "train: train2017\nnames: [dog]\n"),
        ("coco_label_studio", "splits.json", '{"val": ["e.webp"]}'),
        ("voc_labelimg_two_folders", "val.json", '["e", "f"]'),
        ("voc_devkit", "test.txt", "e\nf\n"),
        ("voc_devkit", "VOCdevkit/VOC2007/ImageSets/Main/val_small.txt", "e\n"),
        ("voc_roboflow", "label_map.pbtxt", "item { id: 1 name: 'dog' }"),
        ("voc_cvat", "label_list.txt", "dog\ncat\n"),
        ("yolo_ultralytics", "labels/classes.txt", "cat\nhound\n"),
        ("yolo_ultralytics", "valid.txt", "images/train/a.jpg\n"),
        ("yolo_darknet", "obj.data", "train = data/mine.txt\n"),
        ("csv_roboflow", "splits/test.csv", "name\ne.jpg\n"),
    ],
)
def test_a_file_that_names_a_split_or_the_classes_is_not_ignored_in_silence(tmp_path, name, file, text):
    path = FORMS[name].write(tmp_path)
    write(tmp_path / file, text)
    assert unfollowed(path) == [str(tmp_path / file)]


def test_a_class_file_that_agrees_needs_no_note(tmp_path):
    write(FORMS["yolo_ultralytics"].write(tmp_path) / "classes.txt", NAMES)
    assert unfollowed(tmp_path) == []


def test_a_key_of_the_yaml_file_is_not_overridden_in_silence(tmp_path):
    file = FORMS["yolo_roboflow"].write(tmp_path) / "data.yaml"
    write(file, file.read_text("utf-8") + "minival: train/images\n")
    assert unfollowed(tmp_path) == [f"'minival' in {file}"]
    assert len(open_dataset(tmp_path).split("val")) == 2
