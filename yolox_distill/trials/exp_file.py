"""The starter Exp that a search begins with, and the Exp file that repeats its winner."""

import runpy
import shlex
from importlib.resources import as_file, files
from pathlib import Path

from yolox_distill.data.loading.source import Size
from yolox_distill.exp import Exp
from yolox_distill.release_names import named_release
from yolox_distill.trials.search import Outcome

_LEFT_TO_THE_COMMAND = ("output_dir", "exp_name", "use_sample_data")


def starter_exp() -> Exp:
    with as_file(files("yolox_distill") / "starters" / "student.py.txt") as file:
        exp: Exp = runpy.run_path(str(file))["Exp"]()
    return exp


def training_command(outcome: Outcome, file: Path, flags: list[str]) -> str:
    teacher = ["--teacher", str(outcome.teacher)] if outcome.teacher else []
    return shlex.join(["yolox-distill", "train", "-f", str(file), *teacher, *flags])


def exp_text(outcome: Outcome, command: str, exported_size: Size) -> str:
    """Returns the source of an Exp with every setting that the run did not leave at its default."""
    config = outcome.config
    values = {key: value for key, value in config.values.items() if config.is_set(key)}
    values["data_dir"] = str(Path(config.data_dir or "").expanduser().resolve())
    if config.pretrained and not named_release(config.pretrained):
        values["pretrained"] = str(Path(config.pretrained).expanduser().resolve())
    if config.is_overridden("basic_lr_per_img"):  # In an Exp, it would serve only a start from scratch.
        values["fine_tune_lr_per_img"] = None
    lines = [f"    {key} = {value!r}" for key, value in values.items() if key not in _LEFT_TO_THE_COMMAND]
    about = f"The winner of a search: {outcome.candidate.title}."
    if not outcome.has_one_schedule:
        about += " Its length was changed on the way, so a repeat will differ a little."
    if exported_size != config.input_size:
        about += " To keep to the budget, it was exported with --tsize {},{}.".format(*exported_size)
    # As a literal, since a path may hold quotes or backslashes.
    head = [f'"""{about}"""', "", "from yolox_distill.exp import Exp as BaseExp", "", f"COMMAND = {command!r}"]
    return "\n".join([*head, "", "", "class Exp(BaseExp):", *lines, ""])
