"""Rows that start with a class's name, and lists with an image and its boxes on each line."""

import pytest

from tests.data.formats.forms import named_kitti
from tests.support.scene import SCENE, draw, draw_all, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

BOXES = [[10, 5, 30, 25], [40, 10, 70, 35]]


def read(root, name, text):
    draw(root / "a.jpg", SCENE[0])
    write(root / name, text)
    table = open_dataset(root).split("train")
    return table, [table.classes[label] for label in table.labels]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "red fox 10 5 30 25\n7up 40 10 70 35"),
        ("a.txt", "red fox,10,5,30,25\n7up, 40, 10, 70, 35"),
        ("a.txt", '"red fox"\t10,0\t5,0\t30,0\t25,0\n7up;40;10;70;35'),
        ("boxes.txt", "a.jpg 10,5,30,25,red fox 40,10,70,35,7up"),
        ("boxes.txt", "a.jpg 10 5 30 25 red fox 40 10 70 35 7up"),
        ("boxes.txt", "a.jpg\t10, 5, 30, 25, red fox;40, 10, 70, 35, 7up"),
        ("boxes.csv", '"a.jpg","red fox",1e1,5,30,25\n,,,,,\na.jpg,7up,40,10,70,35'),
    ],
)
def test_names_and_corners_are_read_however_they_are_parted(tmp_path, name, text):
    table, names = read(tmp_path, name, text)
    assert (table.boxes.tolist(), names) == (BOXES, ["red fox", "7up"])


def test_a_list_of_one_class_may_leave_it_out(tmp_path):
    table, names = read(tmp_path, "boxes.txt", "a.jpg 10,5,30,25 40,10,70,35")
    assert (table.boxes.tolist(), names) == (BOXES, ["0", "0"])


def test_a_row_may_be_marked_difficult(tmp_path):
    table, _ = read(tmp_path, "a.txt", "cat 10 5 30 25\ncat 40 10 70 35 difficult")
    assert (table.boxes.tolist(), table.difficult.tolist()) == (BOXES, [False, True])


def test_dont_care_is_a_region_to_ignore_for_every_class(tmp_path):
    rows = [("Van", "10 5 30 25"), ("DontCare", "1 2 9 8"), ("Car", "40 10 70 35")]
    table, names = read(tmp_path, "a.txt", "".join(f"{name} -1 -1 -10 {box}{' -1' * 7}\n" for name, box in rows))
    assert (table.classes, names) == (("Car", "Van"), ["Van", "Car", "Van", "Car"])
    assert table.boxes.tolist() == [*BOXES, [1, 2, 9, 8], [1, 2, 9, 8]]
    assert table.ignore_regions.tolist() == [False, False, True, True]


def test_the_test_images_of_kitti_do_not_take_the_labels_of_their_namesakes(tmp_path):
    draw_all(named_kitti(tmp_path) / "testing/image_2", SCENE, "{}.png")
    write(tmp_path / "ImageSets/test.txt", "a\nb\n")
    assert {split: len(table) for split, table in open_dataset(tmp_path).tables().items()} == {"train": 4, "val": 2}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "cat 0.9 10 5 30 25", "a.txt, line 1: .* ends in 5 numbers"),
        ("a.txt", "cat 10 5 30 25\n0 10 5 30 25", "a.txt, line 2: .* has no name"),
        ("a.txt", "cat 0.5 0.5 0.2 0.2", "seem to be fractions"),
        ("boxes.txt", "a.jpg 10,5,30,25,0 40,10,70,35", "line 1: .*'40,10,70,35' is no box"),
        ("boxes.txt", "a.jpg 10,5,30,25,0\n40,10,70,35,0", "line 2: .* names no image"),
        ("boxes.txt", "a.jpg 0,10,5,30,25 1,40,10,70,35", "the class seems to come first"),
        ("boxes.csv", "a.jpg,10,5,30,25,0\na.jpg,n/a,10,70,35,1", "line 2, xmin: 'n/a' is not a number"),
        ("boxes.csv", "a.jpg,n/a,5,30,25,0\na.jpg,40,10,70,35,cat", "line 2, ymax: 'cat' is not a number"),
    ],
)
def test_an_unclear_row_is_refused_with_its_line(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)
