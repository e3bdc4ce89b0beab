import pytest

from tests.data.formats.forms import labelme_side_by_side
from tests.support.scene import SCENE, counted, draw, labelme_document, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError


def opened(root, *shapes):
    draw(root / "a.jpg", SCENE[0])
    write(root / "a.json", labelme_document(SCENE[0]) | {"shapes": [{"label": "cat"} | shape for shape in shapes]})
    return open_dataset(root)


@pytest.mark.parametrize(
    ("kind", "points"),
    [
        ("rectangle", [[30, 25], [20, 15]]),
        ("mask", [[20, 15], [30, 25]]),
        ("circle", [[25, 20], [28, 24]]),
        ("polygon", [[20, 18], [30, 15], ["24,5", "25"]]),
        ("rotation", [[25, 15], [30, 20], [25, 25], [20, 20]]),
        (None, [[20, 15], [30, 15], [30, 25]]),
    ],
)
def test_every_shape_with_an_area_gives_its_box(tmp_path, kind, points):
    assert opened(tmp_path, {"shape_type": kind, "points": points}).split("train").boxes.tolist() == [[20, 15, 30, 25]]


def test_the_polygons_of_a_group_are_one_object_and_its_points_are_skipped(tmp_path):
    parts = [{"points": [[x, 5], [x + 5, 5], [x, 9]], "group_id": group} for x, group in [(0, 0), (20, 0), (40, 1)]]
    dataset = opened(tmp_path, *parts, {"label": "nose", "shape_type": "point", "points": [[2, 6]], "group_id": 0})
    assert dataset.classes == ("cat",)
    assert dataset.split("train").boxes.tolist() == [[0, 5, 25, 9], [40, 5, 45, 9]]
    assert (counted(dataset, "polygons joined"), counted(dataset, "points, lines")) == (1, 1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"label": " "}, "a shape needs a 'label'"),
        ({"points": [1, 2, 3, 4]}, "'points' has to be a list"),
        ({"points": [[1, 2], [3, None]]}, "'None' is not a number"),
        ({"shape_type": "ellipse"}, "the shape_type 'ellipse' is not known"),
    ],
)
def test_a_faulty_shape_is_refused_with_its_number(tmp_path, shape, message):
    good = {"shape_type": "rectangle", "points": [[1, 1], [9, 9]]}
    with pytest.raises(UserError, match=f"a.json, shape 2: {message}"):
        opened(tmp_path, good, good | shape)


def test_an_emptied_file_is_reported_and_not_passed_over(tmp_path):
    write(labelme_side_by_side(tmp_path) / "b.json", "")
    with pytest.raises(UserError, match=r"b.json, line 1.*not valid JSON"):
        open_dataset(tmp_path)
