"""The folder beside a file for Rockchip's NPUs: calibration images, and the script that builds the .rknn file."""

from importlib.resources import files
from pathlib import Path

import cv2
from torch import Tensor

from yolox_distill.atomic import check_output, explaining_failure, write_whole
from yolox_distill.errors import UserError

_IMAGES = "calibration_[0-9][0-9].png"


def script_path(model: Path) -> Path:
    return model.with_name(f"{model.stem}_rknn") / "build.py"


def check_build_folder(model: Path, overwrite: bool) -> None:
    """Stops unless the folder is new, or holds the script of an earlier export, unedited."""
    script = script_path(model)
    folder = script.parent
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, so the folder for RKNN cannot take that name. Choose another --output.")
    check_output(script, "an export's script, unedited", lambda file: file.read_bytes() == _script(model), overwrite)
    if not script.exists():
        for image in folder.glob(_IMAGES):
            check_output(image, "an export's image", lambda _: False, overwrite)


def write_build_folder(model: Path, images: Tensor) -> None:
    """Writes the script, and the letterboxed uint8 BGR `images` in place of any earlier ones."""
    script = script_path(model)
    folder = script.parent
    with explaining_failure(folder, "Make room, or choose another folder."):
        folder.mkdir(exist_ok=True)
        write_whole(script, _script(model))
        names = [folder / f"calibration_{index:02}.png" for index in range(len(images))]
        for name, image in zip(names, images.numpy(), strict=True):
            write_whole(name, cv2.imencode(".png", image)[1].tobytes(), sync=False)
        for earlier in set(folder.glob(_IMAGES)).difference(names):
            earlier.unlink()


def _script(model: Path) -> bytes:
    text = (files("yolox_distill") / "starters" / "build_rknn.py.txt").read_text(encoding="utf-8")
    return text.replace("MODEL_NAME", repr(model.name)).encode()
