"""An oversized file is refused by its size or a count, before its contents are parsed."""

import pytest

from tests.support.scene import SCENE, draw, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

ROW = "0 0.5 0.5 0.2 0.2\n"


# Each has a fault at its start, which would be reported instead if the file were parsed first.
@pytest.mark.parametrize(
    ("name", "start", "part", "count", "end", "message"),
    [
        ("a.txt", "0 x\n", ROW, 1_000_000, "", "over 16 MB"),
        ("a.txt", "0 x\n", ROW, 100_000, "", "100,001 boxes, and the limit is 100,000"),
        ("a.txt", "0 x", "\n", 1_000_001, "", "over 1,000,000 lines"),
        ("a.txt", "0 x", " 0.5", 500_000, "", "line 1 has over 2,000,000 characters"),
        ("classes.txt", "\n", "a\n", 100_001, "", "over 100,000 classes"),
        ("data.yaml", "names: ]\ntrain: [", "a,", 300_000, "", "over 300,000 lines and entries"),
        ("a.xml", "</b>", "<a/>", 3_000_000, "", "over 3,000,000 tags"),
        ("a.json", '{"imagePath": "a.jpg", "shapes": [', "1,", 100_000, "1]}", "100,001 boxes"),
    ],
    ids=range(8),
)
def test_an_oversized_file_is_refused_unparsed(tmp_path, name, start, part, count, end, message):
    draw(tmp_path / "a.jpg", SCENE[0])
    if name == "classes.txt":
        write(tmp_path / "a.txt", ROW)
    write(tmp_path / name, start + part * count + end)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path).split("train")
