import pytest

from yolox_distill.data.unlabeled import image_files
from yolox_distill.errors import UserError


def test_images_are_listed_in_order_without_litter(tmp_path):
    images = ["a.PNG", "z.jpg", "sub/a.jpg", "sub/deeper/b.webp"]
    for name in [*reversed(images), "._z.jpg", ".cache/c.jpg", "__MACOSX/z.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert image_files(tmp_path) == [tmp_path / name for name in images]


@pytest.mark.parametrize(("name", "message"), [("", "holds no images"), ("x", "no folder"), ("a.txt", "not a folder")])
def test_a_folder_without_images_is_refused(tmp_path, name, message):
    (tmp_path / "a.txt").touch()
    with pytest.raises(UserError, match=message):
        image_files(tmp_path / name)


def test_images_that_cannot_be_decoded_are_listed_unless_they_have_a_converted_copy(tmp_path):
    for name in ("a.heic", "b.CR2", "b.jpg", "c.jp2"):
        (tmp_path / name).touch()
    assert [file.name for file in image_files(tmp_path)] == ["a.heic", "b.jpg", "c.jp2"]
