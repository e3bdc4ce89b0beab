"""Megvii's release files, downloaded once into the torch hub cache."""

import os
import socket
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch.hub
from filelock import FileLock
from loguru import logger

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.checkpoint.files import read_file
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.models.network import Architecture
from yolox_distill.progress import room_for_a_bar
from yolox_distill.release_names import named_release, remedy_for_missing

RELEASES_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
MIRROR_VARIABLE = "YOLOX_DISTILL_RELEASES_URL"
_SILENCE_SECONDS = 30

# From the smallest to the largest.
ARCHITECTURES = {
    "yolox-nano": Architecture(0.33, 0.25, True, len(COCO_CLASSES)),
    "yolox-tiny": Architecture(0.33, 0.375, False, len(COCO_CLASSES)),
    "yolox-s": Architecture(0.33, 0.5, False, len(COCO_CLASSES)),
    "yolox-m": Architecture(0.67, 0.75, False, len(COCO_CLASSES)),
    "yolox-l": Architecture(1.0, 1.0, False, len(COCO_CLASSES)),
    "yolox-x": Architecture(1.33, 1.25, False, len(COCO_CLASSES)),
    "yolox-darknet": Architecture.darknet53(len(COCO_CLASSES)),
}
# Each is the value on which several independent projects that download the file agree. None is known for Darknet53.
SHA256 = {
    "yolox-nano": "cd28f55fbbc1829f99d9ac9b38a16d259a22889739c8728ea877610201feff7b",
    "yolox-tiny": "9de513de589ac98bb92d3bca53b5af7b9acfa9b0bacb831f7999d0f7afaee8f0",
    "yolox-s": "f55ded7181e1b0c13285c56e7790b8f0e8f8db590fe4edb37f0b7f345c913a30",
    "yolox-m": "60076992b32da82951c90cfa7bd6ab70eba9eda243e08b940a396f60ac2d19b6",
    "yolox-l": "1e6b7fa6240375370b2a8a8eab9066b3cdd43fd1d0bfa8d2027fd3a51def2917",
    "yolox-x": "5652330b6ae860043f091b8f550a60c10e1129f416edfdb65c259be6caf355cf",
}


def local_weights(path: str | Path) -> Path:
    """Returns `path` if it is a file; for a release's name, that release's file, downloaded first if need be."""
    release = named_release(path)
    if release is None:
        file = Path(path).expanduser()
        if not file.is_file():
            raise UserError(f"There is no checkpoint file at {file}. {remedy_for_missing(file)}")
        return file

    file = Path(torch.hub.get_dir()) / "checkpoints" / f"{release.replace('-', '_')}.pth"
    if not file.is_file():
        with explaining_failure(file, "Make room there, or set TORCH_HOME to a folder that can be written."):
            file.parent.mkdir(parents=True, exist_ok=True)
            # One rank downloads, and the others then find the file. The lock dies with its process.
            with FileLock(file.with_name(f".{file.name}.lock")):
                if not file.is_file():
                    _download(release, file)
    return file


def has_architecture_of(release: str, weights: Mapping[str, Any]) -> bool:
    """Returns whether `weights` has just the tensors of that release's network, in their shapes."""

    def shapes(tensors: Mapping[str, Any]) -> dict[str, Any]:
        kept = (name for name in tensors if not str(name).endswith(".num_batches_tracked"))
        return {name: getattr(tensors[name], "shape", None) for name in kept}

    with torch.device("meta"):
        return shapes(weights) == shapes(ARCHITECTURES[release].build().state_dict())


def _download(release: str, file: Path) -> None:
    url = f"{(os.environ.get(MIRROR_VARIABLE) or RELEASES_URL).rstrip('/')}/{file.name}"
    logger.info(f"Downloading {url} to {file}")

    def failure(reason: object) -> UserError:
        return UserError(
            f"{release} could not be downloaded: {reason}. Try again, or fetch {url} some other way and put "
            f"it at {file}"
        )

    timeout = socket.getdefaulttimeout()
    with replacing(file) as draft:
        try:
            socket.setdefaulttimeout(_SILENCE_SECONDS)  # torch sets none, and a firewall may drop without refusing.
            with room_for_a_bar() as shows_bar:
                torch.hub.download_url_to_file(url, str(draft), hash_prefix=SHA256.get(release), progress=shows_bar)
            contents = read_file(draft)  # Without a hash, torch keeps half a file or a proxy's web page.
        except (OSError, HTTPException, ValueError) as error:
            raise failure(error) from error
        except UserError as error:
            raise failure("what arrived is not a whole checkpoint") from error
        except RuntimeError as error:
            raise failure(f"what arrived is not Megvii's file, having an {error}") from error
        finally:
            socket.setdefaulttimeout(timeout)
        weights = contents.get("model") if isinstance(contents, Mapping) else None
        if not (isinstance(weights, Mapping) and has_architecture_of(release, weights)):
            raise failure("what arrived holds another network")
