import errno

import pytest

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.errors import UserError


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
