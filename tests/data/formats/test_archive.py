import zipfile

import pytest

from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

# The least that is recognised as a dataset. No split is read.
DATASET = {"a.jpg": "", "a.txt": "", "classes.txt": "cat"}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("YOLOX_DISTILL_CACHE", str(folder))
    return folder


def pack(path, members):
    with zipfile.ZipFile(path, "w") as packed:
        for name, text in (DATASET | members).items():
            packed.writestr(name, text)
    return path


def unpacked(path):
    return open_dataset(path).root


def test_an_archive_is_unpacked_once_and_again_when_it_changes(tmp_path, cache):
    folder = unpacked(pack(tmp_path / "a.zip", {"README": "one"}))
    assert folder.is_relative_to(cache)
    (folder / "mark").touch()
    assert (unpacked(tmp_path / "a.zip") / "mark").exists()
    assert (unpacked(pack(tmp_path / "a.zip", {"README": "two"})) / "README").read_text() == "two"


def test_backslashes_in_a_name_part_its_folders(tmp_path):
    assert (unpacked(pack(tmp_path / "a.zip", {"docs\\README": ""})) / "docs" / "README").is_file()


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"], ids=["macOS", "Windows"])
def test_a_name_of_no_declared_encoding_is_read_as_its_system_meant_it(tmp_path, encoding):
    letter = "ñ".encode(encoding)
    placeholder = "X" * len(letter)  # ASCII, so that zipfile declares no encoding
    path = pack(tmp_path / "a.zip", {f"se{placeholder}al.md": ""})
    path.write_bytes(path.read_bytes().replace(f"se{placeholder}al".encode(), b"se" + letter + b"al"))
    assert (unpacked(path) / "señal.md").is_file()


@pytest.mark.parametrize("name", ["../out.txt", "a\\..\\..\\out.txt", "C:\\out.txt"])
def test_a_member_that_points_outside_is_refused(tmp_path, cache, name):
    with pytest.raises(UserError, match="points outside the archive"):
        unpacked(pack(tmp_path / "a.zip", {name: ""}))
    assert not list(cache.iterdir())


def test_an_archive_that_claims_a_huge_size_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        packed.writestr("a.txt", "x")
        packed.getinfo("a.txt").file_size = 2**31 - 1
    with pytest.raises(UserError, match="over 200 times its size"):
        unpacked(tmp_path / "a.zip")


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: data.replace(b"content", b"damaged")])
def test_a_damaged_archive_is_refused_and_leaves_nothing(tmp_path, cache, damage):
    path = pack(tmp_path / "a.zip", {"b.txt": "content"})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"Cannot unpack .*a.zip"):
        unpacked(path)
    assert not list(cache.glob("datasets/*"))
