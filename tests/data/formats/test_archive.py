import zipfile

import pytest

from yolox_distill.data.formats import archive
from yolox_distill.errors import UserError


def pack(path, members):
    with zipfile.ZipFile(path, "w") as packed:
        for name, text in members.items():
            packed.writestr(name, text)
    return path


def test_an_archive_is_unpacked_once_and_again_when_it_changes(tmp_path, cache):
    folder = archive.unpack(pack(tmp_path / "a.zip", {"train\\a.txt": "one"}))
    assert folder.is_relative_to(cache)
    (folder / "mark").touch()
    assert (archive.unpack(tmp_path / "a.zip") / "mark").exists()
    assert (archive.unpack(pack(tmp_path / "a.zip", {"train\\a.txt": "two"})) / "train/a.txt").read_text() == "two"


def test_unflagged_utf8_names_are_read_as_macos_meant_them(tmp_path):
    path = pack(tmp_path / "a.zip", {"seXXal.txt": ""})
    path.write_bytes(path.read_bytes().replace(b"XX", "ñ".encode()))
    assert [file.name for file in archive.unpack(path).iterdir()] == ["señal.txt"]


@pytest.mark.parametrize("name", ["../out.txt", "a\\..\\..\\out.txt", "C:\\out.txt"])
def test_a_member_that_points_outside_is_refused(tmp_path, cache, name):
    with pytest.raises(UserError, match="points outside the archive"):
        archive.unpack(pack(tmp_path / "a.zip", {"fine.txt": "", name: ""}))
    assert not list(cache.iterdir())


def test_an_archive_that_claims_a_huge_size_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        packed.writestr("a.txt", "x")
        packed.getinfo("a.txt").file_size = 2**31 - 1
    with pytest.raises(UserError, match="over 200 times its size"):
        archive.unpack(tmp_path / "a.zip")


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: data.replace(b"content", b"damaged")])
def test_a_damaged_archive_is_refused_and_leaves_nothing(tmp_path, cache, damage):
    path = pack(tmp_path / "a.zip", {"a.txt": "fine", "b.txt": "content"})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"Cannot unpack .*a.zip"):
        archive.unpack(path)
    assert not list(cache.glob("datasets/*"))
