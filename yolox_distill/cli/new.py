"""The `new` command."""

import argparse
import re
import shlex
from importlib.resources import files
from pathlib import Path

from yolox_distill.cli import arguments
from yolox_distill.errors import UserError
from yolox_distill.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=arguments.output_file, metavar="FILE", help="the Exp file to write, such as my_exp.py")
    add("--teacher", action="store_true", help="a YOLOX-s teacher (default: a YOLOX-Nano student)")
    add("--data", type=arguments.existing_path, metavar="PATH", help="the dataset to name in it")


def run(args: argparse.Namespace) -> None:
    file, role = args.file, "teacher" if args.teacher else "student"
    if file.suffix != ".py":
        raise UserError(f"An Exp is a Python file. Name it {file.with_suffix('.py')}.")
    _write_new(file, _starter(role, args.data))
    command = ["yolox-distill", "train", "-f", str(file)]
    command += [] if args.data else ["--data", "PATH"]
    command += ["-c", "yolox-s"] if args.teacher else ["--teacher", "TEACHER.pth"]
    print(printable(f"Wrote the {role}'s Exp to {file}. Edit it, then run:\n    {shlex.join(command)}"))


def _starter(role: str, data: Path | None) -> str:
    text = (files("yolox_distill") / "starters" / f"{role}.py.txt").read_text(encoding="utf-8")
    # The rest of the docstring is for those who have the repository.
    text = re.sub(r' Copy this file.*?"""', '"""', text, count=1, flags=re.DOTALL)
    if data is None:
        return text
    line = f"self.data_dir = {str(data.resolve())!r}  # the classes come from the data\n"
    return re.sub(r"self\.data_dir = .*\n.*use_sample_data.*\n", lambda _: line, text, count=1)


def _write_new(file: Path, text: str) -> None:
    try:
        output = file.open("x", encoding="utf-8")
    except FileExistsError:
        raise UserError(f"{file} exists, and was left as it is. Choose another name.") from None
    try:
        with output:
            output.write(text)
    except OSError as error:
        file.unlink()
        raise UserError(
            f"{file} could not be written: {error.strerror}. Make room, or choose another folder."
        ) from error
