import errno
import signal
from contextlib import contextmanager, nullcontext

import pytest
from PIL import Image

from yolox_distill.atomic import check_output, explaining_failure, new_folder, output_folder, replacing, write_whole
from yolox_distill.errors import UserError
from yolox_distill.inference.drawing import save_picture


@contextmanager
def disk_full_after(size):
    """A write that takes a file past `size` bytes is cut short, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_write_that_is_cut_short_leaves_the_earlier_file(tmp_path):
    write_whole(tmp_path / "a.bin", b"earlier")
    with pytest.raises(UserError, match="could not be written"), disk_full_after(100):
        write_whole(tmp_path / "a.bin", bytes(101))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("name", ["a.jpg", "a.bmp"])
def test_a_picture_that_is_cut_short_is_an_error(name, tmp_path):
    """Pillow's own `save` returns as if it had written these formats whole."""
    with pytest.raises(UserError, match="could not be written"), disk_full_after(100):
        save_picture(Image.new("RGB", (64, 64)), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_new_folder_appears_whole_and_the_first_to_finish_wins(tmp_path):
    with new_folder(tmp_path / "data") as slower:
        (slower / "slower").touch()
        with new_folder(tmp_path / "data") as faster:
            (faster / "faster").touch()
            assert not (tmp_path / "data").exists()
    assert [file.name for file in tmp_path.rglob("*")] == ["data", "faster"]


@pytest.mark.parametrize(
    ("contents", "overwrite", "refused"),
    [("1", False, False), ("", False, False), ("0", False, True), ("no number", False, True), ("0", True, False)],
)
def test_an_output_replaces_only_its_own_kind_or_an_empty_file(contents, overwrite, refused, tmp_path):
    (tmp_path / "a").write_text(contents)
    with pytest.raises(UserError, match="is not a one") if refused else nullcontext():
        check_output(tmp_path / "a", "a one", lambda file: int(file.read_text()) == 1, overwrite)


def test_a_failed_write_leaves_the_earlier_file_and_no_draft(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("earlier")
    with (
        pytest.raises(UserError, match=r"a\.txt could not be written: No space\. Make room\."),
        explaining_failure(file, "Make room."),
        replacing(file) as draft,
    ):
        draft.write_text("half")
        raise OSError(errno.ENOSPC, "No space")
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"


def test_long_names_that_start_alike_do_not_share_a_draft(tmp_path):
    first, second = (tmp_path / f"{'n' * 245}{side}.onnx" for side in (416, 640))
    with replacing(first, keep_suffix=True) as one, replacing(second, keep_suffix=True) as other:
        assert one.suffix == ".onnx"
        one.write_text("416")
        other.write_text("640")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {first: "416", second: "640"}


def test_commands_at_the_same_time_get_folders_of_their_own(tmp_path):
    default = tmp_path / "results" / "a.png"
    with output_folder(None, default, False) as first, output_folder(None, default, False) as second:
        (second / "result").touch()
    assert (first.name, second.name) == ("a.png", "a.png-2")
    assert list(default.parent.iterdir()) == [second]


@pytest.mark.parametrize(("name", "message"), [("file/a", "could not be written"), ("folder", "is a folder")])
def test_a_place_that_can_hold_no_file_is_refused_even_with_overwrite(name, message, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(UserError, match=message):
        check_output(tmp_path / name, "a one", lambda _: True, overwrite=True)
