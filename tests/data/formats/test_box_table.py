import pytest

from tests.data.formats.forms import csv_roboflow
from tests.support.scene import SCENE, TRAIN, VAL, counted, csv_text, draw_all, expected, observed, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError


def opened(root, text):
    draw_all(root, SCENE)
    write(root / "boxes.csv", text)
    return open_dataset(root)


def test_joined_files_are_read_as_one(tmp_path):
    assert observed(opened(tmp_path, csv_text(TRAIN) + "\ufeff" + csv_text(VAL)).split("train")) == expected(SCENE)


def test_names_stay_text(tmp_path):
    text = csv_text(SCENE).replace("cat", "007").replace("dog", '"a ""b"", c"').replace("señal roja", "NA")
    assert opened(tmp_path, text).classes == ("007", 'a "b", c', "NA")


@pytest.mark.parametrize("spelling", ["cat.", "ｃａｔ", "CAT"])
def test_a_class_that_is_typed_another_way_is_noted(tmp_path, spelling):
    assert counted(opened(tmp_path, csv_text(SCENE).replace("cat", spelling, 1)), "class names that differ only") == 2


def test_a_file_of_all_splits_beside_theirs_is_not_read_as_well(tmp_path):
    write(csv_roboflow(tmp_path) / "all.csv", csv_text(SCENE))
    dataset = open_dataset(tmp_path)
    assert observed(dataset.split("train")) == expected(TRAIN)
    assert counted(dataset, "rows that belong to no split") == 10


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.jpg,80,40,cat,10,5,5,30,25", "line 12: this row has more cells than the header"),
        ("a.jpg,80,40,cat,10,5,30", "line 12, ymax: '' is not a number"),
        ("a.jpg,80,40,,10,5,30,25", "line 12: this box has no class"),
        (",80,40,cat,10,5,30,25", "line 12: this row has no filename"),
        ('a.jpg,80,40,"cat,10,5,30,25', "line 12: this is not valid CSV"),
        ("a.jpg,80,40,cat,10,5,1.030,25", "line 12: the point in '1.030' could mark decimals or thousands"),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, csv_text(SCENE) + row)


def test_a_file_without_the_header_is_told_the_columns(tmp_path):
    with pytest.raises(UserError, match=r"boxes.csv has no header with the columns filename, class, xmin"):
        opened(tmp_path, csv_text(SCENE).partition("\n")[2])
