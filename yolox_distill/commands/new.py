"""Writing a starter Exp file."""

import re
import shlex
from importlib.resources import files
from pathlib import Path

from yolox_distill.atomic import check_output, write_whole
from yolox_distill.errors import UserError


def write_starter(file: Path, role: str, data: Path | None, overwrite: bool) -> str:
    """Writes the Exp of a "student" or a "teacher", and returns what to tell the user."""
    if file.suffix != ".py":
        raise UserError(f"An Exp is a Python file. Name it {file.with_suffix('.py')}.")
    text = _starter(role, data).encode()
    check_output(file, "this starter, unedited", lambda earlier: earlier.read_bytes() == text, overwrite)
    write_whole(file, text)
    command = ["yolox-distill", "train", "-f", str(file)]
    command += [] if data else ["--data", "PATH"]
    command += [] if role == "teacher" else ["--teacher", "TEACHER.pth"]
    return f"Wrote the {role}'s Exp to {file}. Edit it, then run:\n    {shlex.join(command)}"


def _starter(role: str, data: Path | None) -> str:
    text = (files("yolox_distill") / "starters" / f"{role}.py.txt").read_text(encoding="utf-8")
    # The rest of the docstring is for those who have the repository.
    text = re.sub(r' Copy this file.*?"""', '"""', text, count=1, flags=re.DOTALL)
    if data is None:
        return text
    line = f"self.data_dir = {str(data.resolve())!r}  # the classes come from the data\n"
    return re.sub(r"self\.data_dir = .*\n.*use_sample_data.*\n", lambda _: line, text, count=1)
