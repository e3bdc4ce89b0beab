"""Writing a starter Exp file."""

import re
import shlex
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from yolox_distill.atomic import check_output, write_whole
from yolox_distill.errors import UserError

# torch comes with these, and is imported only where there is data to read.
if TYPE_CHECKING:
    from yolox_distill.data.table import Annotations
    from yolox_distill.exp.run_config import RunConfig

Sizes = dict[str, tuple[int, int]]


def write_starter(file: Path, role: str, data: Path | None, overwrite: bool) -> str:
    """Writes the Exp of a "student" or a "teacher", and returns what to tell the user."""
    if file.suffix != ".py":
        raise UserError(f"An Exp is a Python file. Name it {file.with_suffix('.py')}.")
    sizes = _sizes_of(data) if data else {}
    text = _starter(role, data, sizes).encode()
    check_output(file, "this starter, unedited", lambda earlier: earlier.read_bytes() == text, overwrite)
    write_whole(file, text)
    command = ["yolox-distill", "train", "-f", str(file)]
    command += [] if data else ["--data", "PATH"]
    command += [] if role == "teacher" else ["--teacher", "TEACHER.pth"]
    chosen = ", with the input size {}x{} that suits the data".format(*sizes["input_size"]) if sizes else ""
    return f"Wrote the {role}'s Exp to {file}{chosen}. Edit it, then run:\n    {shlex.join(command)}"


def starter_config(data: Path) -> "RunConfig":
    """Returns the configuration of the starter student on this dataset, still without `starter_sizes`."""
    from yolox_distill.exp.run_config import RunConfig
    from yolox_distill.trials.exp_file import starter_exp

    return RunConfig.of(starter_exp()).with_overrides({"data_dir": data})


def starter_sizes(train: "Annotations") -> Sizes:
    """Returns the settings that fit a starter to these images: the input size, and the crops' where they pay."""
    from yolox_distill.data.box_sizes import needed_size
    from yolox_distill.data.loading.crops import suitable_crop

    size = needed_size(train)
    crop = suitable_crop(train, size)
    return {"input_size": size} | ({"crop_size": crop} if crop else {})


def _sizes_of(data: Path) -> Sizes:
    from yolox_distill.data.box_sizes import too_small_warning
    from yolox_distill.inputs.datasets import open_data

    try:
        train = next(iter(open_data(starter_config(data), training=True)[0].tables().values()))
    except UserError as error:
        # The remedy may be a setting, for which the user needs this very file.
        logger.warning(f"The input size is the starter's own, since the data cannot be read yet: {error}")
        return {}
    sizes = starter_sizes(train)
    if warning := too_small_warning(train, sizes["input_size"]):
        logger.warning(warning)
    return sizes


def _starter(role: str, data: Path | None, sizes: Sizes) -> str:
    text = (files("yolox_distill") / "starters" / f"{role}.py.txt").read_text(encoding="utf-8")
    # The rest of the docstring is for those who have the repository.
    text = re.sub(r' Copy this file.*?"""', '"""', text, count=1, flags=re.DOTALL)
    if sizes:
        lines = f"self.input_size = {sizes['input_size']}  # height and width, multiples of 32; chosen for the data\n"
        if "crop_size" in sizes:
            lines += f"        self.crop_size = {sizes['crop_size']}  # training sees crops; None for whole images\n"
        text = re.sub(r"self\.input_size = .*\n", lines, text, count=1)
    if data is None:
        return text
    line = f"self.data_dir = {str(data.resolve())!r}  # the classes come from the data\n"
    return re.sub(r"self\.data_dir = .*\n.*use_sample_data.*\n", lambda _: line, text, count=1)
